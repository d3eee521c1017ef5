"""Runs traced functions on the executor in this process, where a test can look at what it compiled."""

from unittest import mock

import jax
import numpy as np
import pytest
import tensorflow as tf

from fnmesh_graph.attrs import Callee
from fnmesh_graph.graph import Variation
from fnmesh_graph.passes.inline import inline
from fnmesh_graph.passes.prune import prune
from fnmesh_graph.passes.resources import resolve
from fnmesh_graph.passes.varying import has_open_shapes, mark_varying
from fnmesh_protos.errors import Error
from fnmesh_protos.tf.graph_pb2 import FunctionDefLibrary
from fnmesh_worker import denormals, devices
from fnmesh_worker.devices import DEVICE, Device
from fnmesh_worker.execution.loop import Loop
from fnmesh_worker.execution.onnx_piece import OnnxPiece
from fnmesh_worker.execution.program import Program
from fnmesh_worker.execution.routine import CONTROL, Control, Routine, on_host
from fnmesh_worker.execution.xla.padding import with_padding
from fnmesh_worker.execution.xla.piece import XlaPiece
from fnmesh_worker.kernels import load_all
from fnmesh_worker.kernels.random import sequences
from fnmesh_worker.kernels.registry import KERNELS, shape_rule
from tests.traced import assert_close, library_of

load_all()
RULES = {op: shape_rule(op) for op in KERNELS}


def _array(tensor):
    return np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)


class Direct:
    """A function whose variables, if it has any, keep the values that they had when it was traced."""

    def __init__(self, function, *specs, budgeted=False, engine=None, on_gpu=False):
        """`engine` may be "xla", which takes all shapes for fixed ones, "onnx" or "numpy".

        With `on_gpu`, the engines are chosen and batches padded as for a GPU, although the CPU computes.
        """
        self.concrete = tf.function(function).get_concrete_function(*specs)
        library = FunctionDefLibrary.FromString(library_of(self.concrete).SerializeToString())
        by_name = {definition.signature.name: definition for definition in library.function}
        self.inlined = prune(inline(Callee(library.function[-1].signature.name, {}), by_name.__getitem__))
        resolved = resolve(self.inlined, {}, {op: kernel.writes for op, kernel in KERNELS.items()})
        variables = {id(variable.handle): variable for variable in self.concrete.variables}
        captured = self.concrete.captured_inputs
        self._captured = [_array(tensor) for tensor in captured if id(tensor) not in variables]
        first = len(self.inlined.args) - len(captured)
        self._captured += [
            _array(variables[id(captured[r.key.position - first])]) for r in resolved.resources
        ]
        variation = Variation.ARGUMENTS if has_open_shapes(resolved.graph.args) else Variation.NONE
        variation = Variation.ARGUMENTS if engine == "onnx" else variation
        graph = resolved.graph if engine == "xla" else mark_varying(resolved.graph, RULES, variation)
        sequences.attach(graph)
        self.graph = graph
        self._device = Device(is_gpu=on_gpu)
        program = Program(graph, budgeted=budgeted, for_host=range(len(self.inlined.results)))
        self._program = Routine(graph, on_host) if engine == "numpy" else program
        self._run = with_padding(graph, self._device, self._program) if on_gpu else self._program

    def __call__(self, *args, control=None):
        CONTROL.set(control or Control())
        token = DEVICE.set(self._device)
        gpus = set(jax.devices()[:1]) if self._device.is_gpu else set()
        try:
            with np.errstate(all="ignore"), denormals.flushed(), mock.patch.object(devices, "_gpus", gpus):
                results = self._run([*(_array(tf.constant(arg)) for arg in args), *self._captured])
        finally:
            DEVICE.reset(token)
        return [np.asarray(result) for result in results[: len(self.inlined.results)]]

    def check(self, *args):
        """Results or error codes must be TensorFlow's."""
        try:
            wanted = tf.nest.flatten(self.concrete(*map(tf.constant, args)), expand_composites=True)
        except tf.errors.OpError as error:
            with pytest.raises(Error) as raised:
                self(*args)
            assert raised.value.code.value[0] == error.error_code, raised.value
            return
        for got, want in zip(self(*args), wanted, strict=True):
            assert_close(got, want)

    def _steps(self, kind):
        pending = [self._program._routine]
        for routine in pending:
            for _, step, *_ in routine._steps:
                if isinstance(step, Routine):
                    pending.append(step)
                elif isinstance(step, kind):
                    yield step

    @property
    def pieces(self):
        return list(self._steps(XlaPiece))

    @property
    def onnx_pieces(self):
        return list(self._steps(OnnxPiece))

    @property
    def loops(self):
        """For each outermost loop: whether compiled code took all of its steps so far."""
        return [
            len(loop._compiled_for) > 0 and loop._on_host.cache_info().currsize == 0
            for loop in self._steps(Loop)
        ]


def checked(function, *args):
    """Traces for the shapes of the arguments, and compares one call with TensorFlow's."""
    direct = Direct(function, *(tf.TensorSpec.from_tensor(tf.constant(arg)) for arg in args))
    direct.check(*args)
    return direct
