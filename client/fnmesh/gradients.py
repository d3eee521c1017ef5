"""A function's results and its gradients, in one call."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fnmesh.steps import Steps, run, waits
from fnmesh.transport.arguments import Remote
from fnmesh_graph.gradients import gradient_outputs
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.v1.mesh_pb2 import DifferentiateRequest

# An argument's position or name, or a variable that the call passes, or that variable's name.
Choice: TypeAlias = int | np.integer[Any] | str | Remote


class Rows(NamedTuple):
    """The gradient of a variable that is only gathered from. The rows of an id that repeats add up."""

    ids: Tensor
    values: Tensor


class ValueAndGradient:
    """Takes the function's arguments, and returns a list of its results and a list of gradients."""

    def __init__(self, function: Any, wrt: Sequence[Choice]) -> None:
        self._function, self._wrt = function, wrt
        self._names = [arg.name for arg in function.signature.input_arg]
        self._derived: dict[tuple[int, ...], Any] = {}
        self.is_async: bool = function.is_async

    @waits
    def __call__(self, *args: Any, **options: Any) -> Steps[tuple[list[Tensor], list[Tensor | Rows]]]:
        derived = yield self.derived(*args)
        results = yield derived(*args, **options)
        slots = gradient_outputs([arg.name for arg in derived.signature.output_arg]).values()
        gradients = [results[own[0]] if len(own) == 1 else Rows(*(results[i] for i in own)) for own in slots]
        return results[: len(results) - sum(map(len, slots))], gradients

    @waits
    def derived(self, *args: Any) -> Steps[Any]:
        """Returns the registered function behind a call. The arguments matter if `wrt` names variables."""
        positions = tuple(self._position(choice, args) for choice in self._wrt)
        if positions not in self._derived:
            self._derived[positions] = yield from self._function._differentiate(
                DifferentiateRequest.VALUE_AND_GRADIENT, positions
            )
        return self._derived[positions]

    def _position(self, choice: Choice, args: Sequence[Any]) -> int:
        if isinstance(choice, int | np.integer):
            count = len(self._names)
            if not -count <= choice < count:
                raise invalid(f"`wrt` names argument {choice}, but {self._function.name!r} has only {count}")
            return int(choice) % count
        if isinstance(choice, str) and choice in self._names:
            return self._names.index(choice)
        found = [
            i
            for i, arg in enumerate(args)
            if isinstance(arg, Remote) and arg.is_variable and choice in (arg, getattr(arg, "name", None))
        ]
        if len(found) > 1:
            raise invalid(f"{choice!r} is passed as arguments {found}; choose among them by position")
        if not found:
            raise invalid(
                f"`wrt` names {choice!r}, which is neither a variable of this call nor an argument of "
                f"{self._function.name!r}; its arguments are {', '.join(self._names)}"
            )
        return found[0]


def value_and_grad(function: Any, wrt: Choice | Sequence[Choice] | None = None) -> Any:
    """Differentiates the first result's sum: by default in the float variables, or else the float tensors."""
    choices = [wrt] if isinstance(wrt, int | np.integer | str | Remote) else wrt
    if choices is not None and not choices:
        raise invalid("`wrt` is empty; name an argument, or leave it out for the default")
    made = ValueAndGradient(function, list(choices or ()))

    def derive_now() -> Steps[ValueAndGradient]:
        # A variable's position is known only from a call. Any other error should show at once.
        if all(isinstance(choice, int | np.integer) or choice in made._names for choice in choices or ()):
            yield made.derived()
        return made

    return run(function, derive_now())
