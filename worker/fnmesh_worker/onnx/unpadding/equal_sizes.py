"""Classes of sizes that are taken to be equal, although their symbols differ.

Adding a mask to scores gives new symbols, since either might be broadcast from a size of 1.
"""

from collections.abc import Sequence

from fnmesh_worker.onnx.values import Dim, Size, require_equal


class EqualSizes:
    def __init__(self) -> None:
        self._earlier: dict[Dim, Dim] = {}  # a member of the same class that is known sooner

    def join(self, ours: Sequence[Dim], theirs: Sequence[Dim]) -> None:
        for pair in zip(self.earliest(ours), self.earliest(theirs)):
            first, second = sorted(pair, key=known_after)
            if first != second:
                self._earlier[second] = first

    def earliest(self, sizes: Sequence[Dim]) -> tuple[Dim, ...]:
        """Returns for each size the member of its class that is known soonest."""
        return tuple(map(self._earliest, sizes))

    def require(self) -> None:
        """Has the run fail unless they are equal."""
        require_equal([*self._earlier], self.earliest([*self._earlier]))

    def _earliest(self, dim: Dim) -> Dim:
        # What was asked for counts, since a tensor that is unpacked has the sizes of its packing.
        first = (dim.stated or dim) if isinstance(dim, Size) else dim
        members = []
        while first in self._earlier:
            members.append(first)
            first = self._earlier[first]
        self._earlier.update(dict.fromkeys(members, first))
        return first


def known_after(dim: Dim) -> int:
    """Returns the serial number of the node that gives a size, or -1 if it needs none."""
    return dim.value.node.serial if isinstance(dim, Size) and dim.value.node is not None else -1
