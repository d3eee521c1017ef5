"""Looks keys up in a double-array trie, in the layout of the darts-clone library.

A node is an index into an array of 32-bit units. A unit holds the byte that leads to its node, whether a key
ends there, and a mask that turns the node's index into that of its children.
"""

from collections.abc import Sequence

from fnmesh_worker.kernels.tokenizers.flat_models import Fields, MalformedError

ROOT = 0
# No model has a longer key, and a longer walk could be going round a cycle.
_LONGEST_KEY = 8192
_LABEL = 0x800000FF  # the top bit marks a unit that holds a value, so no byte matches it
_ENDS_KEY = 0x100
_HAS_WIDE_MASK = 0x200
_VALUE = 0x7FFFFFFF


class Trie:
    def __init__(self, units: Sequence[int]) -> None:
        self._units = units

    @classmethod
    def in_table(cls, table: Fields | None) -> "Trie":
        """Returns the trie whose units are the only field of a table."""
        return cls(table.numbers(0, "I") if table else ())

    def follow(self, node: int, key: bytes) -> int | None:
        """Returns the node to which some bytes lead from another, if there is one."""
        units = self._units
        unit = units[node]
        for byte in key:
            node ^= (unit >> 10 << ((unit & _HAS_WIDE_MASK) >> 6)) ^ byte
            unit = units[node]
            if unit & _LABEL != byte:
                return None
        return node

    def value(self, node: int) -> int | None:
        """Returns the value of the key that ends at a node, if one does."""
        unit = self._units[node]
        if not unit & _ENDS_KEY:
            return None
        return self._units[node ^ (unit >> 10 << ((unit & _HAS_WIDE_MASK) >> 6))] & _VALUE

    def prefixes(self, text: bytes, start: int) -> list[tuple[int, int]]:
        """Returns the end and the value of each key that occurs at a place in a text, shortest first."""
        units = self._units
        found: list[tuple[int, int]] = []
        if not units:
            return found
        children = units[ROOT] >> 10 << ((units[ROOT] & _HAS_WIDE_MASK) >> 6)
        for at in range(start, len(text)):
            unit = units[node := children ^ text[at]]
            if unit & _LABEL != text[at]:
                break
            if at - start > _LONGEST_KEY:
                raise MalformedError("its trie has a cycle")
            children = node ^ (unit >> 10 << ((unit & _HAS_WIDE_MASK) >> 6))
            if unit & _ENDS_KEY:
                found.append((at + 1, units[children] & _VALUE))
        return found
