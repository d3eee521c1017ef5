"""The calls that run a model's signatures."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fnmesh_graph import devices
from fnmesh_protos import dtypes
from fnmesh_protos.errors import data_loss, invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_server import arguments, sources
from fnmesh_server.arguments import Argument, Handle
from fnmesh_server.calls import Call, Reply
from fnmesh_server.catalog import Variable
from fnmesh_server.models.model import Model, Signature
from fnmesh_server.planner import Program


@dataclass(eq=False, kw_only=True)
class SignatureCall(Call):
    """Keeps its model alive until it ends, whatever takes the model's name meanwhile."""

    model: Model
    signature: Signature

    def __post_init__(self) -> None:
        super().__post_init__()
        self.scope = self.model.scope
        source = sources.function(self.model.library, self.signature.function, {})
        self.function = source._replace(
            is_model=True, reads_constants=self.model.only_reads, packs=self.signature.packs
        )
        self.model.hold()

    def fit(self, program: Program, explaining: bool) -> list[Tensor]:
        """`call_signature` has fitted the arguments, by the signature's own names and rules."""
        return [argument for argument in self.arguments if isinstance(argument, np.ndarray)]

    def let_go(self) -> None:
        self.model.let_go()

    def check_not_lost(self) -> None:
        for variable in self.variables:
            if variable.info is not None and variable.info.lost:
                raise data_loss(
                    f"the model {self.model.name!r} lost its variable {variable.name!r} with a worker; "
                    "load it again with replace=True, and run the mesh with --state to prevent this"
                ).at(worker=devices.worker_of(variable.device))

    def conclude(self) -> Reply:
        return super().conclude()._replace(response=self.signature.response)


@dataclass(eq=False, kw_only=True)
class PreparingCall(SignatureCall):
    """Has the workers build what a signature needs, so that its first request is an ordinary one."""

    only_prepares = True

    home: str = ""  # of the variables that do not exist yet

    def new_home(self, variable: Variable, request: str) -> str:
        return self.home or request

    def is_lasting(self) -> bool:
        return False


def preparing_call(model: Model, signature: Signature, home: str = "") -> PreparingCall:
    unknown: list[Argument] = [None] * len(signature.inputs)
    return PreparingCall(
        model=model, signature=signature, arguments=unknown, namespace=model.scope, home=home
    )


def call_signature(
    model: Model,
    key: str,
    names: Sequence[str],
    given: Sequence[Argument],
    any_shape: bool = False,
    **common: Any,
) -> SignatureCall:
    signature = model.signature(key)
    by_name = dict(zip(names, given))
    if not len(names) == len(by_name) == len(given):
        raise invalid(f"the call has {len(given)} arguments; give each a name of its own in `inputs`")
    by_name = {**signature.defaults, **by_name}
    if by_name.keys() != signature.inputs.keys():
        problems = [f"has no input {name!r}" for name in by_name if name not in signature.inputs]
        problems += [f"needs the input {name!r}" for name in signature.inputs if name not in by_name]
        wanted = ", ".join(f"{name}: {dtypes.name(arg.dtype)}" for name, arg in signature.inputs.items())
        raise invalid(
            f"the signature {signature.key!r} of {model.name!r} {', and '.join(problems)}; "
            f"give {wanted or 'no inputs'}"
        )
    ordered = [by_name[name] for name in signature.inputs]
    if any(isinstance(item, Handle) for item in ordered):
        raise invalid("a signature takes tensors, not variables or remote tensors; read them first")
    args = [replace(arg, shape=None) if any_shape else arg for arg in signature.inputs.values()]
    # Fitted here, so that errors use the signature's names. One with no value is only being explained.
    fitted = iter(arguments.fit(ordered, args, explaining=True))
    values: list[Argument] = [None if item is None else next(fitted) for item in ordered]
    return SignatureCall(model=model, signature=signature, arguments=values, **common)
