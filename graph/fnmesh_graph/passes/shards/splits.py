"""Describes a value whose rows are split among devices."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from grpc import StatusCode

from fnmesh_graph.graph import Ref
from fnmesh_protos.errors import Error

# Cures that several refusals share.
SHARD_ALIKE = "give them the same shards with `beside`"
CONSTANT_AXES = "give the axes as Python numbers"


class ShardLayout(NamedTuple):
    shape: tuple[int, ...]  # of the whole variable
    bounds: tuple[int, ...]  # the first row of each shard, and then the number of rows
    homes: tuple[str, ...]

    def spans(self) -> Iterator[dict[str, int]]:
        """Yields the attributes that tell an op of each shard."""
        for start, stop in itertools.pairwise(self.bounds):
            yield {"start": start, "stop": stop, "rows": self.bounds[-1]}

    def with_rank(self, rank: int) -> "ShardLayout":
        """Returns the layout of a value that has the same rows, and other sizes that are unknown."""
        return self._replace(shape=(self.shape[0], *[-1] * (rank - 1)))


class Split(NamedTuple):
    """A value as an edge for each shard."""

    layout: ShardLayout
    refs: tuple[Ref, ...]
    is_computed: bool = False  # then only its rank and its rows are known to be those of the layout
    order: tuple[int, ...] = ()  # if it stands for a transpose of what its edges hold, the order of the axes
    may_join: bool = False  # whether it is a slice, a product or the like, and so may be put together

    @property
    def rank(self) -> int:
        return len(self.layout.shape)

    @property
    def axes(self) -> tuple[int, ...]:
        """For each of its axes, the axis of its edges. Their axis 0 has the rows."""
        return self.order or tuple(range(self.rank))

    def in_outline(self) -> "Split":
        """Returns it with nothing known but its rows and its axes."""
        return self._replace(layout=self.layout.with_rank(self.rank), is_computed=True, may_join=False)

    def transposed(self, order: list[int]) -> "Split":
        axes = [self.axes[axis] for axis in order]
        return self._replace(order=() if axes == sorted(axes) else tuple(axes))


class AssemblyError(Error):
    """A node needs all of a sharded value in one place."""


def assembled(what: str, cure: str = "take the rows that it needs with a gather or a slice") -> Error:
    """Returns the refusal of a use. `what` names the op, and the reason why it cannot run on the shards."""
    return AssemblyError(
        StatusCode.INVALID_ARGUMENT,
        f"{what} would assemble a sharded variable whole; {cure}, or write `variable[:]` where it is read "
        "if one worker has room for all of it",
    )
