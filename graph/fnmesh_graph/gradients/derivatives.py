"""The passes from a function to its derivatives. Each runs the function once, writes included."""

import re
from collections.abc import Sequence

import numpy as np

from fnmesh_graph.attrs import Callee
from fnmesh_graph.building.names import argument_name
from fnmesh_graph.gradients import rows
from fnmesh_graph.gradients.activity import is_continuous
from fnmesh_graph.gradients.body import Body, Value
from fnmesh_graph.gradients.functions import Functions
from fnmesh_graph.gradients.registry import filled
from fnmesh_graph.gradients.rows import Rows
from fnmesh_graph.gradients.sweeps import pull_back, push_forward
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import RESOURCE, VARIANT, DType
from fnmesh_protos.errors import invalid

_FLOAT32 = np.dtype(np.float32)
_GRADIENT_OUTPUT = re.compile(r"(gradient|ids|rows)_(\d+)")


class _Function:
    """A body that starts by computing the function."""

    def __init__(self, functions: Functions, callee: Callee) -> None:
        self.body = Body()
        self.args = [
            self.body.arg(arg.dtype, arg.name.replace(":", "_"), arg.shape)
            for arg in functions.read(callee).args
        ]
        self.variables = functions.variable_dtypes(callee)
        self.differentiable = [
            i
            for i, arg in enumerate(self.args)
            if is_continuous(self.variables.get(i, arg.dtype)) or arg.dtype == VARIANT
        ]

    def derivative_dtype(self, position: int) -> DType:
        dtype = self.args[position].dtype
        return self.variables.get(position, _FLOAT32) if dtype == RESOURCE else dtype

    def zeros(self, position: int) -> Value:
        arg, dtype = self.args[position], self.derivative_dtype(position)
        if arg.dtype != RESOURCE or (position in self.variables and dtypes.is_numeric(dtype)):
            return arg.zeros(dtype)
        if position in self.variables:
            return arg.apply("ReadVariableOp", dtype=dtype).zeros()
        return self.body.constant(0, dtype)  # nothing says that it is a variable, so it has no shape


def _shaped(derivative: Value, of: Value) -> Value:
    """Returns a derivative from the caller, which the rules may then trust to have the right shape."""
    if not is_continuous(derivative.dtype):
        return derivative
    with of.body.beside(of.body.producer(of.ref)):
        return derivative.apply("BroadcastTo", of.shape())


def vjp(functions: Functions, callee: Callee) -> Callee:
    """Derives a function from the N inputs and the gradients of the M outputs to the N gradients."""
    function = _Function(functions, callee)
    body, args = function.body, function.args
    results = functions.call(body, callee, args)
    seeds = [body.arg(result.dtype, f"output_gradient_{i}") for i, result in enumerate(results)]
    pairs = [(result, _shaped(seed, result)) for result, seed in zip(results, seeds)]
    wrt = function.differentiable
    found = dict(zip(wrt, pull_back(functions, body, pairs, [args[i] for i in wrt])))
    gradients = [
        rows.dense(g, arg) if (g := found.get(i)) else function.zeros(i) for i, arg in enumerate(args)
    ]
    names = [f"gradient_{i}" for i in range(len(args))]
    return functions.define(body.graph([*args, *seeds], gradients), callee.name, "vjp", names)


def jvp(functions: Functions, callee: Callee) -> Callee:
    """Derives a function from the N inputs and their N tangents to the M outputs and their M tangents."""
    function = _Function(functions, callee)
    body, args = function.body, function.args
    seeds = [
        body.arg(function.derivative_dtype(i), f"{argument_name(arg.ref.name)}_tangent")
        for i, arg in enumerate(args)
    ]
    pairs = [(args[i], _shaped(seeds[i], args[i])) for i in function.differentiable]
    results = functions.call(body, callee, args)
    tangents = filled(push_forward(functions, body, pairs, results), results)
    names = [f"{kind}_{i}" for kind in ("output", "tangent") for i in range(len(results))]
    return functions.define(body.graph([*args, *seeds], [*results, *tangents]), callee.name, "jvp", names)


def value_and_gradient(functions: Functions, callee: Callee, wrt: Sequence[int] = ()) -> Callee:
    """Derives a function from the N inputs to the M outputs and the gradients of the sum of the first.

    The gradient of argument `i` is the output `gradient_i`, or the two outputs `ids_i` and `rows_i`.
    With no `wrt`, it is taken in the variables that can have one, or if there are none in the tensors.
    """
    function = _Function(functions, callee)
    body, args = function.body, function.args
    results = functions.call(body, callee, args)
    if not results or not is_continuous(results[0].dtype):
        raise invalid(
            f"the first output of {callee.name!r} must be a float to have a gradient; return the loss first"
        )
    wrt = wrt or [i for i in function.differentiable if i in function.variables] or function.differentiable
    _check_choice(function, wrt, callee.name)
    with body.beside(body.producer(results[0].ref)):
        seed = results[0].apply("OnesLike")
    outputs = {f"output_{i}": result for i, result in enumerate(results)}
    for i, found in zip(wrt, pull_back(functions, body, [(results[0], seed)], [args[i] for i in wrt])):
        if isinstance(found, Rows) and i in function.variables:
            outputs |= {f"ids_{i}": found.ids, f"rows_{i}": found.values}
        else:
            outputs[f"gradient_{i}"] = rows.dense(found, args[i]) if found else function.zeros(i)
    return functions.define(
        body.graph(args, list(outputs.values())), callee.name, "value_and_grad", list(outputs)
    )


def _check_choice(function: _Function, wrt: Sequence[int], name: str) -> None:
    if len(set(wrt)) < len(wrt):
        raise invalid(f"`wrt` names an argument of {name!r} twice; name each once")
    for i in wrt:
        if not 0 <= i < len(function.args):
            raise invalid(f"`wrt` names argument {i}, but {name!r} has only {len(function.args)}")
        if not is_continuous(dtype := function.derivative_dtype(i)):
            raise invalid(
                f"argument {i} of {name!r} is {dtypes.name(dtype)}, and only floats and complex numbers "
                "have gradients; leave it out of `wrt`"
            )


def gradient_outputs(names: Sequence[str]) -> dict[int, list[int]]:
    """Returns the positions of each argument's gradient among the outputs of a `value_and_gradient`."""
    positions: dict[int, list[int]] = {}
    for position, name in enumerate(names):
        if match := _GRADIENT_OUTPUT.fullmatch(name):
            positions.setdefault(int(match[2]), []).append(position)
    return positions
