"""Brings together the rows of an update that have the same id."""

import math

import numpy as np

from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels import scipy_internals
from fnmesh_worker.kernels.numerics import widened
from fnmesh_worker.values.rows import is_increasing


class IdGroups:
    """The positions of each id in a vector of checked ids."""

    def __init__(self, ids: Tensor) -> None:
        # Sorting numbers that hold both the id and its position is several times as fast as a stable sort.
        bits = len(ids).bit_length()
        keys = ids.astype(np.int64) << bits | np.arange(len(ids))
        keys.sort()
        ids, self._order = keys >> bits, keys & ((1 << bits) - 1)
        self._is_first = np.empty(len(ids), bool)
        self._is_first[:1], self._is_first[1:] = True, ids[1:] != ids[:-1]
        self.ids: Tensor = ids[self._is_first]  # sorted, without repeats

    def firsts(self, updates: Tensor) -> Tensor:
        """Returns the first update of each id."""
        return updates.take(self._order[self._is_first], axis=0)

    def combine_repeats(self, combine: np.ufunc, values: Tensor, updates: Tensor) -> None:
        """Combines the other updates in order into `values`, which has a contiguous row for each id."""
        if len(self.ids) < len(self._order):
            # Only the repeats pay for `at`, which is quick only on a vector.
            repeats, width = (~self._is_first).nonzero()[0], math.prod(values.shape[1:])
            groups = repeats - np.arange(1, len(repeats) + 1)
            places = groups[:, None] * width + np.arange(width)
            combine.at(values.reshape(-1), places.ravel(), updates.take(self._order[repeats], axis=0).ravel())

    def sums(self, updates: Tensor) -> Tensor:
        """Returns the sum of each id's updates, in at least 32 bits."""
        groups = np.empty_like(self._order)
        groups[self._order] = self._is_first.cumsum() - 1
        return scipy_internals.sum_rows(widened(updates), groups, len(self.ids))


def sum_repeats(ids: Tensor, updates: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a vector of checked ids sorted and without repeats, and the sum of each id's updates."""
    if is_increasing(ids):  # as a shard gets them
        return ids, widened(updates)
    groups = IdGroups(ids)
    return groups.ids, groups.sums(updates)
