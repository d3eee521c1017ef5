"""Checks kernels against TensorFlow, from tables of cases. A family's test module reads:

    CASES = [case("Sum", normal(2, 3), [0], keep_dims=True), ...]
    test_matches_tensorflow = against_tensorflow(CASES)

TensorFlow runs each case eagerly. Each backend of the kernel must give the same values, dtypes and
shapes, or the same error code. An ONNX form must give the same values, or leave the case to the kernel, and
must never accept what TensorFlow refuses. The first case of an op also runs with empty, scalar and invalid
inputs.
"""

import dataclasses
import functools
import importlib
import inspect
import itertools
import os
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

from fnmesh_graph import attrs as attr_values
from fnmesh_graph import signatures
from fnmesh_graph.graph import Arg, Graph, Node, Ref
from fnmesh_graph.passes.inline import inline
from fnmesh_graph.xla import computations
from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary
from fnmesh_worker import denormals
from fnmesh_worker.execution.compiled import QUICK_COMPILATION
from fnmesh_worker.execution.lowering.boundary import TensorOutline
from fnmesh_worker.execution.lowering.sessions import BoundSession, Lowered
from fnmesh_worker.execution.routine import CONTROL, Control
from fnmesh_worker.failures import as_error
from fnmesh_worker.kernels import checks, load_all
from fnmesh_worker.kernels.registry import FORMS, KERNELS, Backend, BoundKernel, static_slots, variable_value
from fnmesh_worker.onnx import runtime
from tests.kernels.empty_exceptions import NEVER_EMPTY, WITHOUT_ORACLE
from tests.traced import library_of

load_all()

# A worker gives tensors as small as these to XLA's older emitters. The long tests check those for large ones.
_EMITTERS = None if os.environ.get("FNMESH_LONG_TESTS") else QUICK_COMPILATION


def _rng(shape, seed):
    return np.random.default_rng(zlib.crc32(repr((shape, seed)).encode()))


def normal(*shape, dtype=np.float32, seed=0):
    """Equal arguments give equal arrays: vary `seed` for another."""
    rng = _rng(shape, seed)
    imaginary = 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else 0
    return np.asarray(rng.standard_normal(shape) + imaginary).astype(dtype)


def uniform(*shape, low=0.0, high=1.0, dtype=np.float32, seed=0):
    return np.asarray(_rng(shape, seed).uniform(low, high, shape)).astype(dtype)


def integers(high, *shape, low=0, dtype=np.int32, seed=0):
    return np.asarray(_rng(shape, seed).integers(low, high, shape)).astype(dtype)


def quantized(*shape, dtype=tf.quint8, seed=0):
    """Plain integers for the kernels, with a note that makes them quantized for TensorFlow."""
    plain = np.dtype(dtype.name[1:], metadata={"quantized": dtype})
    return integers(np.iinfo(plain).max + 1, *shape, low=np.iinfo(plain).min, dtype=plain, seed=seed).view(
        plain
    )


@dataclasses.dataclass
class Var:
    """A resource input. Its final value is compared too."""

    value: Any


@dataclasses.dataclass
class Case:
    op: str
    inputs: list
    attrs: dict
    tolerance: float | None
    skip: dict
    view: Any
    label: str = ""
    compiled: bool = False


def case(op, *inputs, tolerance=None, skip=None, view=None, compiled=False, **attrs):
    """Inputs are in the op's order. Python values become float32, int32 or strings, as in TensorFlow.

    `skip` maps "empty", "scalar" or "invalid" to the reason why TensorFlow is no oracle for that variant.
    `view` maps the list of outputs to the arrays to compare, for results that are not unique.
    If it is `compiled`, TensorFlow runs the case with XLA. An attribute may be a concrete function.
    """
    args = signatures.signature(op).input_arg
    assert len(inputs) == len(args), f"{op} takes {[arg.name for arg in args]}"
    arrays = [
        [_array(item, arg) for item in value] if signatures.is_list(arg) else _array(value, arg)
        for arg, value in zip(args, inputs)
    ]
    return Case(op, arrays, attrs, tolerance, skip or {}, view, compiled=compiled)


def _array(value, arg):
    if isinstance(value, Var):
        return Var(_array(value.value, None))
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "SUO":
        return np.asarray(value)
    return _numpy(tf.constant(value, tf.as_dtype(arg.type) if arg and arg.type else None))


def _numpy(tensor):
    return np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)


def _flat(inputs):
    return [item for value in inputs for item in (value if isinstance(value, list) else [value])]


def _plain(value):
    return value.value if isinstance(value, Var) else value


def _changed(case, label, change):
    position = itertools.count()

    def visit(value):
        if isinstance(value, list):
            return [visit(item) for item in value]
        array = change(next(position), _plain(value))
        return Var(array) if isinstance(value, Var) else array

    return dataclasses.replace(case, inputs=[visit(value) for value in case.inputs], label=label)


def _variants(case):
    arrays = [_plain(value) for value in _flat(case.inputs)]
    if not arrays:
        return []
    shape = next((array.shape for array in arrays if array.ndim), ())
    changes = {
        "empty": lambda i, a: (a[:0] if a.shape[:1] == shape[:1] else a) if shape else a.reshape(1)[:0],
        "scalar": lambda i, a: a.reshape(-1)[:1].reshape(()) if a.shape == shape and a.size else a,
        "invalid": lambda i, a: np.stack([a] * 7, -1).astype(a.dtype) if i == len(arrays) - 1 else a,
    }
    return [_changed(case, label, change) for label, change in changes.items() if label not in case.skip]


def _other_empties(case):
    """Yields the case with no rows in its first input, with none in some others, and with no columns."""
    arrays = [_plain(value) for value in _flat(case.inputs)]
    if "empty" in case.skip or case.op in WITHOUT_ORACLE or not arrays or not arrays[0].ndim:
        return
    yield _changed(case, "empty", lambda i, a: a if i else a[:0])
    for leading in {array.shape[:1] for array in arrays[1:] if array.ndim}:
        yield _changed(case, "empty", lambda i, a: a[:0] if i and a.shape[:1] == leading else a)  # noqa: B023
    yield _changed(case, "empty", lambda i, a: a[..., :0] if a.shape[-1:] == arrays[0].shape[-1:] else a)


def raw_op(name):
    return getattr(tf.raw_ops, name, None) or getattr(gen_xla_ops, name)


def _run_tensorflow(case):
    variables = []

    def convert(value):
        if isinstance(value, list):
            return [convert(item) for item in value]
        tensor = tf.constant(_plain(value), tf.string if _plain(value).dtype == object else None)
        if _plain(value).dtype.metadata:
            tensor = tf.bitcast(tensor, _plain(value).dtype.metadata["quantized"])
        if not isinstance(value, Var):
            return tensor
        variables.append(tf.Variable(tensor))
        if tensor.dtype == tf.int64:
            # StatefulRandomBinomial loses its update while anything else still holds the variable's buffer.
            # An update in place gives the variable a buffer of its own.
            tf.raw_ops.AssignAddVariableOp(resource=variables[-1].handle, value=tf.zeros_like(tensor))
        return variables[-1].handle

    op = raw_op(case.op)
    inputs = dict(zip(inspect.signature(op).parameters, map(convert, case.inputs)))

    def run():
        outputs = op(**inputs, **case.attrs)
        return None if isinstance(outputs, tf.Operation) else outputs

    try:
        outputs = tf.function(run, jit_compile=True, autograph=False)() if case.compiled else run()
    except tf.errors.OpError as error:
        return error
    return [_numpy(t) for t in [*tf.nest.flatten(outputs), *variables] if t is not None]


def _node_attrs(case):
    signature = signatures.signature(case.op)
    given = {}
    for arg, value in zip(signature.input_arg, case.inputs):
        items = [_plain(item) for item in _flat([value])]
        if arg.type_attr and items:
            given.setdefault(arg.type_attr, items[0].dtype)
        given[arg.number_attr] = len(items)
        given[arg.type_list_attr] = [item.dtype for item in items]
    encoded = {}
    for attr in signature.attr:
        if attr.name in (values := given | case.attrs):
            value = values[attr.name]
            if attr.type == "type":
                value = _dtype(value)
            elif attr.type == "list(type)":
                value = [_dtype(item) for item in value]
            elif attr.type == "func":
                value = _computation(value)
            encoded[attr.name] = attr_values.encode(value, attr.type)
    return signatures.resolve_attrs(signature, encoded)


@functools.cache
def _computation(concrete):
    library = FunctionDefLibrary.FromString(library_of(concrete).SerializeToString())
    by_name = {definition.signature.name: definition for definition in library.function}
    callee = attr_values.Callee(library.function[-1].signature.name)
    return computations.with_graph(callee, inline(callee, by_name.__getitem__))


def _dtype(value):
    return dtypes.from_enum(tf.as_dtype(value).as_datatype_enum)


def _run_on_host(kernel, inputs):
    with np.errstate(all="ignore"), denormals.flushed():
        return kernel(np, list(inputs))


def _run_compiled(kernel, inputs, built=None):
    """`built` keeps the code, for later inputs that differ only in values that decide no shape."""

    def traced(dynamic, entropy):
        with checks.tracing(entropy) as trace:
            return kernel(jnp, [dynamic.get(i, value) for i, value in enumerate(inputs)]), trace.passed()

    dynamic = {i: value for i, value in enumerate(inputs) if i not in kernel.static}
    compiled = jax.jit(traced, compiler_options=_EMITTERS)
    compiled = compiled if built is None else built.setdefault("xla", compiled)
    outputs, passed = compiled(dynamic, checks.new_entropy())
    if passed:
        return outputs
    _run_on_host(kernel, inputs)
    pytest.fail("a check failed in compiled code and passed on the host")


class NotCoveredError(Exception):
    """The form leaves the case to the kernel."""


def _run_form(node, inputs, open_sizes, known_statics):
    """The sizes of the inputs may be open, and so may the values that decide shapes."""
    static = static_slots(node.op, node.attrs)
    args = [Arg(f"arg{i}", value.dtype) for i, value in enumerate(inputs)]
    node = dataclasses.replace(node, inputs=tuple(Ref(arg.name) for arg in args))
    outlines = [
        TensorOutline(
            x.dtype, (-1,) * x.ndim if open_sizes and i not in static and i not in _filter(node) else x.shape
        )
        if runtime.has_type(x.dtype)
        else None
        for i, x in enumerate(inputs)
    ]
    built_in = {i: x for i, x in enumerate(inputs) if x.dtype == object or (known_statics and i in static)}
    CONTROL.set(Control())
    with np.errstate(all="ignore"):
        lowered = Lowered(Graph(tuple(args), (node,), node.outputs), outlines, built_in)
    if lowered.refusals:
        raise NotCoveredError
    try:
        session = BoundSession(lowered, {}, threads=1)
    except runtime.RunError as error:
        raise ValueError(error) from None  # which is right only if TensorFlow refuses the case too
    try:
        with denormals.flushed():
            return session(inputs)
    except runtime.RunError:
        raise NotCoveredError from None


def _filter(node):
    """A convolution's form needs the shape of its filter, which in a model is that of a variable."""
    return [1] if "Conv" in node.op and "Filter" not in node.op else []


def _forms(case):
    def run(kernel, inputs, **options):
        node = Node("node", case.op, dtypes=tuple(kernel.dtypes), attrs=_node_attrs(case))
        return _run_form(node, inputs, **options)

    settings = [(True, True), (False, True), (True, False)] if case.op in FORMS else []
    return [functools.partial(run, open_sizes=a, known_statics=b) for a, b in settings]


def _run_kernel(case, run):
    try:
        kernel = BoundKernel(case.op, _node_attrs(case))
        outputs = run(kernel, [_plain(value) for value in _flat(case.inputs)])
    except NotCoveredError:
        return None
    except Exception as exception:
        error = as_error(exception)
        error.__cause__ = None if error is exception else exception
        return error
    writes = KERNELS[case.op].writes
    own = len(outputs) - len(writes)
    written = dict(zip(writes, outputs[own:]))
    args = signatures.signature(case.op).input_arg
    finals = [
        variable_value(written.get(arg.name, value.value))
        for arg, value in zip(args, case.inputs)
        if isinstance(value, Var)
    ]
    return [np.asarray(value) for value in [*outputs[:own], *finals]]


def assert_same(got, want, tolerance=None):
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if not dtypes.is_float(want.dtype) and want.dtype.kind != "c":
        np.testing.assert_array_equal(got, want)
        return
    default = {"float16": 1e-2, "bfloat16": 3e-2, "float32": 2e-5, "complex64": 2e-5}.get(
        want.dtype.name, 1e-10
    )
    bound = default if tolerance is None else tolerance
    wide = np.complex128 if want.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(got.astype(wide), want.astype(wide), rtol=bound, atol=bound)


def _backends(case):
    backend = KERNELS[case.op].backend
    try:
        results = signatures.flat_dtypes(signatures.signature(case.op).output_arg, _node_attrs(case))
    except Error:
        results = ()
    types = [*results, *(_plain(value).dtype for value in _flat(case.inputs))]
    if backend is Backend.HOST or dtypes.STRING in types:
        return [_run_on_host]
    return [_run_compiled] if backend is Backend.XLA else [_run_on_host, _run_compiled]


def check(case):
    """Returns whether the kernel computed the case, and whether the op's ONNX form did."""
    want = _run_tensorflow(case)
    backends, answers = _backends(case), 0
    for run in [*backends, *_forms(case)]:
        if (got := _run_kernel(case, run)) is None:
            continue
        answers += not isinstance(got, Error)
        if isinstance(want, Exception):
            assert isinstance(got, Error), f"{run} succeeded, but TensorFlow says: {want.message}"
            assert got.code.value[0] == want.error_code, (
                f"{run}: {got!r}; TensorFlow: {want!r} {want.message}"
            )
        elif isinstance(got, Error):
            raise got
        else:
            view = case.view or list
            for ours, theirs in zip(view(got), view(want), strict=True):
                assert_same(ours, theirs, case.tolerance)
    return answers > 0, answers > len(backends)


def family_modules():
    paths = sorted(Path(__file__).parent.glob("*/test_*.py"))
    return [importlib.import_module(f"tests.kernels.{path.parent.name}.{path.stem}") for path in paths]


def against_tensorflow(cases):
    """A test function for a table of cases, with one test for each op."""
    by_op = {}
    for case in cases:
        by_op.setdefault(case.op, []).append(case)

    @pytest.mark.parametrize("op", by_op)
    def test(op):
        computed, form_has_run = set(), False
        first = by_op[op][0]
        # If both sides refuse the usual empty variant, it has computed nothing, and others are tried.
        others = itertools.takewhile(lambda _: "empty" not in computed, _other_empties(first))
        for number, case in enumerate(itertools.chain(by_op[op], _variants(first), others)):
            try:
                by_kernel, by_form = check(case)
            except BaseException as failure:
                failure.add_note(f"in {op} case {case.label or number}: {case.inputs} {case.attrs}")
                raise
            computed |= {case.label} if by_kernel else set()
            form_has_run |= by_form
        assert "" in computed, "every case of the op is refused"
        has_own = any(not _plain(x).size for case in by_op[op] for x in _flat(case.inputs))
        assert "empty" in computed or has_own or op in NEVER_EMPTY, (
            "every empty variant is refused; add a case"
        )
        assert form_has_run or op not in FORMS, "no case of the op reaches its ONNX form"

    return test
