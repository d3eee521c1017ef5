"""The steps into which the planner turns a collective."""

import numpy as np

from fnmesh_graph import ops
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.registry import Array, Xp, kernel

_MERGES = {"Add": "add", "Mul": "multiply", "Min": "minimum", "Max": "maximum"}


@kernel(ops.CHUNKS)
def chunks(xp: Xp, x: Array, *, N: int) -> list[Array]:
    flat = x.reshape(-1)
    return [flat[flat.size * index // N : flat.size * (index + 1) // N] for index in range(N)]


@kernel(ops.MERGE)
def merge(xp: Xp, x: Array, other: Array, *, merge_op: str) -> Array:
    _require_same_size(x.size, other.size)
    return getattr(xp, _MERGES[merge_op])(other, x)


@kernel(ops.JOIN)
def join(xp: Xp, x: Array, parts: list[Array]) -> Array:
    """Returns the chunks in the shape of `x`."""
    _require_same_size(x.size, sum(part.size for part in parts))
    return xp.concatenate(parts).reshape(x.shape)


def _require_same_size(mine: int, theirs: int) -> None:
    require(mine == theirs, "the members disagree on the shape of a tensor to reduce; give them all the same")


@kernel(ops.AGREE)
def agree(xp: Xp, parts: list[Array], *, what: str) -> Array:
    def message() -> str:
        # A value that is still being traced has only its shape to show.
        shown = (
            str(part.tolist() if isinstance(part, np.ndarray) else f"{part.size} numbers") for part in parts
        )
        return f"the members disagree on {what} ({', '.join(shown)}); give them all the same"

    for part in parts[1:]:
        require(part.shape == parts[0].shape and part == parts[0], message)
    return parts[0]
