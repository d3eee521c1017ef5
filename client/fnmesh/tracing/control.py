"""Branches, loops and nested calls. Each traces its Python callables into functions of their own."""

from collections.abc import Callable, Sequence
from typing import Any

from fnmesh.tracing import scope, structures
from fnmesh.tracing.scope import Access, Scope
from fnmesh.tracing.symbols import Operand, Symbol, as_output
from fnmesh_graph.building import Output, constants
from fnmesh_graph.building.slots import same_type, type_name
from fnmesh_protos.errors import invalid


def cond(predicate: Any, if_true: Callable[[], Any], if_false: Callable[[], Any] = lambda: None) -> Any:
    """Runs one of two callables, which must return the same structure and dtypes."""
    outer = scope.current("fnmesh.cond")
    test = as_output(predicate, outer)
    then, otherwise = Scope(outer), Scope(outer)
    first, second = _run(then, if_true), _run(otherwise, if_false)
    _check_structure("the false branch of cond", second, "the true branch returns", first)
    # A Python number takes the dtype of its twin in the other branch.
    hints = [b.dtype if isinstance(b, Operand) else constants.own_dtype(b) for b in structures.leaves(second)]
    results = [as_output(leaf, then, hint) for leaf, hint in zip(structures.leaves(first), hints)]
    other_results = _results_like(results, second, otherwise, "the false branch of cond", "the true branch")
    captured = _captured(then, otherwise)
    access = max(then.access, otherwise.access)
    attrs = {
        "then_branch": then.finish("if_true", results, captured),
        "else_branch": otherwise.finish("if_false", other_results, captured),
        "Tout": [result.dtype for result in results],
    }
    node = outer.add("If" if access else "StatelessIf", [test, captured], attrs, access)
    return structures.refill(first, map(Symbol, node.outputs))


def while_loop(condition: Callable[..., Any], body: Callable[..., Any], initial: Any = ()) -> Any:
    """Replaces the state with `body(*state)` while `condition(*state)` holds, and returns the last state.

    A state that is not a tuple or list is passed as one argument.
    """
    outer = scope.current("fnmesh.while_loop")
    start = [as_output(leaf, outer) for leaf in structures.leaves(initial)]
    testing, stepping = Scope(outer), Scope(outer)

    def run(inner: Scope, function: Callable[..., Any]) -> Any:
        state = structures.refill(initial, (Symbol(inner.argument("state", s.dtype)) for s in start))
        return _run(inner, lambda: function(*state) if isinstance(state, list | tuple) else function(state))

    verdict = run(testing, condition)
    if verdict is None or isinstance(verdict, list | tuple | dict):
        raise invalid(f"the condition of while_loop returns {structures.outline(verdict)}; return one scalar")
    test = as_output(verdict, testing)
    stepped = run(stepping, body)
    if isinstance(initial, list | tuple) and len(initial) == 1 and not isinstance(stepped, list | tuple):
        stepped = (stepped,)
    if start or structures.leaves(stepped):
        _check_structure("the body of while_loop", stepped, "the initial state is", initial)
    results = _results_like(start, stepped, stepping, "the body of while_loop", "the initial state")
    # While has no captures, so they go round the loop unchanged.
    captured = _captured(testing, stepping)
    access = max(testing.access, stepping.access)
    attrs = {
        "cond": testing.finish("while_condition", [test], captured),
        "body": stepping.finish("while_body", [*results, *map(stepping.localize, captured)], captured),
        # Otherwise TensorFlow would assume that the state keeps its first shapes.
        "output_shapes": [None] * (len(start) + len(captured)),
    }
    node = outer.add("While" if access else "StatelessWhile", [[*start, *captured]], attrs, access)
    return structures.refill(initial, map(Symbol, node.outputs))


def nested_call(name: str, function: Callable[[], Any]) -> Any:
    """Traces a call from one traced function to another. The callee captures whatever tensors it uses."""
    outer = scope.current(name)
    inner = Scope(outer)
    returned = _run(inner, function)
    results = [as_output(leaf, inner) for leaf in structures.leaves(returned)]
    captured = _captured(inner)
    attrs = {"f": inner.finish(name, results, captured), "Tout": [result.dtype for result in results]}
    op = "PartitionedCall" if inner.access is Access.NONE else "StatefulPartitionedCall"
    return structures.refill(returned, map(Symbol, outer.add(op, [captured], attrs, inner.access).outputs))


def _run(inner: Scope, function: Callable[[], Any]) -> Any:
    if not callable(function):
        raise invalid(f"a branch must be a callable, not {function!r}; write `lambda: ...`")
    with inner.entered():
        return function()


def _captured(*scopes: Scope) -> list[Output]:
    return list(dict.fromkeys(tensor for inner in scopes for tensor in inner.captures))


def _check_structure(what: str, returned: Any, other: str, wanted: Any) -> None:
    found, expected = structures.outline(returned), structures.outline(wanted)
    if _with_lists(found) != _with_lists(expected):
        raise invalid(f"{what} returns {found}, but {other} {expected}; make them match")


def _with_lists(outline: Any) -> Any:
    if isinstance(outline, dict):
        return {key: _with_lists(item) for key, item in outline.items()}
    return list(map(_with_lists, outline)) if isinstance(outline, list | tuple) else outline


def _results_like(
    wanted: Sequence[Output], returned: Any, inner: Scope, what: str, other: str
) -> list[Output]:
    results = []
    for position, (leaf, model) in enumerate(zip(structures.leaves(returned), wanted)):
        results.append(as_output(leaf, inner, constants.as_dtype(model.dtype)))
        if not same_type(results[-1].dtype, model.dtype):
            raise invalid(
                f"result {position} of {what} is {type_name(results[-1].dtype)}, but "
                f"{type_name(model.dtype)} in {other}; convert one with astype"
            )
    return results
