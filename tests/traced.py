"""Puts functions that TensorFlow traced on a mesh, and compares their results with TensorFlow's."""

import contextlib
import contextvars
import json
import tempfile
import uuid

import numpy as np
import pytest
import tensorflow as tf

import fnmesh

_placing = contextvars.ContextVar("placing", default=False)


def on(task):
    """A device scope in the trace for the mesh, and nothing in the one that TensorFlow runs."""
    return tf.device(f"/job:worker/task:{task}") if _placing.get() else contextlib.nullcontext()


def trace(function, *specs):
    token = _placing.set(True)
    try:
        return tf.function(function).get_concrete_function(*specs)
    finally:
        _placing.reset(token)


def library_of(concrete):
    library = concrete.graph.as_graph_def().library
    library.function.append(concrete.function_def)
    return library


def register(mesh, function, *specs):
    """Returns the registered function, the arguments that it captured, and its variables in pairs.

    A `tf.Variable` goes to the worker in its attribute `task`, or else to each worker in turn.
    """
    concrete = trace(function, *specs)
    by_handle = {id(variable.handle): variable for variable in concrete.variables}
    captured, pairs = [], []
    for tensor in concrete.captured_inputs:
        if (variable := by_handle.get(id(tensor))) is None:
            captured.append(tensor.numpy())
            continue
        device = f"/task:{getattr(variable, 'task', len(pairs) % 2)}"
        captured.append(mesh.variable(uuid.uuid4().hex, np.asarray(variable), device=device))
        pairs.append((captured[-1], variable))
    return mesh.register(library_of(concrete)), captured, pairs


def assert_close(got, want, tolerance=1e-4):
    want = np.asarray(want, object if getattr(want, "dtype", None) == tf.string else None)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind in "fc":
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale + 1e-6)
    else:
        np.testing.assert_array_equal(got, want)


def assert_matches_tensorflow(mesh, function, *calls, tolerance=1e-4):
    """Each call is a tuple of arguments. Results, error codes and the variables' last values must agree."""
    calls = [[tf.constant(arg) for arg in args] for args in calls]
    specs = [
        tf.TensorSpec(
            [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(t.shape for t in same))],
            same[0].dtype,
        )
        for same in zip(*calls)
    ]
    ours, captured, pairs = register(mesh, function, *specs)
    theirs = tf.function(function).get_concrete_function(*specs)
    for args in calls:
        try:
            wanted = tf.nest.flatten(theirs(*args), expand_composites=True)
        except tf.errors.OpError as error:
            with pytest.raises(fnmesh.Error) as raised:
                ours(*args, *captured)
            assert raised.value.code.value[0] == error.error_code, raised.value
            continue
        for got, want in zip(ours(*args, *captured), [t for t in wanted if t is not None], strict=True):
            assert_close(got, want, tolerance)
    for remote, local in pairs:
        assert_close(remote.read(), local.read_value(), tolerance)


@contextlib.contextmanager
def building_nothing(mesh):
    """The calls within the block must run with no compilation and no new session."""
    with tempfile.NamedTemporaryFile() as file:
        with mesh.profile(file.name):
            yield
        events = json.load(file)["traceEvents"]
    assert any(event.get("cat") == "run" for event in events)
    assert [event["name"] for event in events if event.get("cat") == "compile"] == []
