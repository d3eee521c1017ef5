"""What travels between processes: a tensor, or a composite such as a tensor list or a table."""

from dataclasses import dataclass
from typing import TypeAlias

from fnmesh_protos.tensors import Tensor


@dataclass(frozen=True, slots=True)
class Composite:
    """A value made of other values. Only workers know what each kind means."""

    kind: str
    parts: tuple["Portable", ...] = ()


Portable: TypeAlias = Tensor | Composite
