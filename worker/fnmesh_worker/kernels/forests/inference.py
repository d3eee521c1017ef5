"""The ops that load a decision forest and apply it."""

import importlib.util
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from fnmesh_graph import asset_ops
from fnmesh_protos import tensors
from fnmesh_protos.errors import failed_precondition, invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker import inline_budget
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.forests import loading
from fnmesh_worker.kernels.forests.forest import Examples, Forest
from fnmesh_worker.kernels.registry import Function, State, host_kernel
from fnmesh_worker.memory import budget
from fnmesh_worker.values.opaque import Opaque

# A loaded forest and its engine are taken to need this many times the bytes of its files.
_GROWTH = 8


def _kernel(op: str, **options: Any) -> Callable[[Function], Function]:
    """Declares a kernel if the library is installed. An op without one is refused at registration."""
    return host_kernel(op, **options) if importlib.util.find_spec("ydf") else lambda same: same


class _Files(Opaque, kind="decision forest"):
    """The state of a forest's resource. After a move or a restart, its first use loads the forest again."""

    def __init__(self, names: Tensor, contents: Tensor) -> None:
        self._names, self._contents = names, contents
        self._forest: Forest | None = None
        self._lock = threading.Lock()

    def parts(self) -> tuple[Any, ...]:
        return self._names, self._contents

    @classmethod
    def from_parts(cls, *parts: Any) -> "_Files":
        return cls(*parts)

    def forest(self, is_new: bool = False) -> Forest:
        if self._forest is None:
            inline_budget.require()
        with self._lock:
            if self._forest is None:
                files = {name.decode(): content for name, content in zip(self._names, self._contents)}
                require(all(map(asset_ops.FOREST_FILE.fullmatch, files)), "a forest has no file of that name")
                budget.reserve(_GROWTH * sum(map(len, files.values())))
                self._forest = loading.load(files, is_new)
            return self._forest


@_kernel(asset_ops.LOAD_FOREST, writes=["model_handle"])
def load(state: State, contents: list[Tensor], *, names: tuple[str, ...]) -> _Files:
    require(len(names) == len(contents), "give a name for each of the forest's files")
    files = _Files(
        tensors.strings([name.encode() for name in names]), tensors.strings([x.item() for x in contents])
    )
    files.forest(is_new=True)
    return files


def _forest(state: Any) -> Forest:
    if not isinstance(state, _Files):
        raise failed_precondition(
            "the resource holds no decision forest; load the SavedModel that has its files"
        )
    return state.forest()


def _examples(
    forest: Forest, dense: list[Tensor], items: Tensor, of_sets: Tensor, of_rows: Tensor
) -> Examples:
    """`of_sets` cuts `items` into sets, and `of_rows` cuts those into examples."""
    require(
        all(x.ndim == 2 for x in dense), "the numerical, boolean and categorical features must be matrices"
    )
    require(items.ndim == of_sets.ndim == of_rows.ndim == 1, "the sets must be given as three vectors")
    *widths, set_count = forest.feature_counts
    if (given := [x.shape[1] for x in dense]) != widths:
        raise invalid(f"the forest has {widths} numerical, boolean and categorical features, but got {given}")
    sizes = {len(x) for x in dense if x.shape[1]} | ({len(of_rows) - 1} if set_count else set())
    require(len(sizes) == 1, f"the features must all have one batch size, but have {sorted(sizes)}")
    (count,) = sizes
    sets = np.empty(count * set_count, object)
    if set_count:
        require(
            np.array_equal(of_rows, np.arange(count + 1) * set_count)
            and len(of_sets) == len(sets) + 1
            and bool((np.diff(of_sets, prepend=0, append=len(items)) >= 0).all()),
            f"the row splits must give each example {set_count} sets of the values",
        )
        for at in range(len(sets)):
            sets[at] = items[of_sets[at] : of_sets[at + 1]]
    numbers, booleans, categories = (x if x.shape[1] else np.empty((count, 0), x.dtype) for x in dense)
    return Examples(numbers, booleans, categories, sets.reshape(count, set_count))


@_kernel("SimpleMLInferenceOpWithHandle")
def predict(
    numbers: Tensor, booleans: Tensor, categories: Tensor, items: Tensor, of_sets: Tensor, of_rows: Tensor,
    state: State, *, dense_output_dim: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    forest = _forest(state)
    found = forest.predict(_examples(forest, [numbers, booleans, categories], items, of_sets, of_rows))
    names = forest.classes or [b""] * found.shape[1]
    if len(forest.classes) == 2 and dense_output_dim == 1:
        names = [b"logit"]
    elif len(forest.classes) == 2 and found.shape[1] == 1:
        found = np.clip(found, 0, 1)
        found = np.concatenate([1 - found, found], 1)
    elif len(forest.classes) == 1 and forest.is_fast:
        # TensorFlow takes a fast engine's only output for the second of two classes, and gives the first.
        found = 1 - np.clip(found, 0, 1)
    if found.shape[1] != dense_output_dim:
        raise invalid(f"dense_output_dim is {dense_output_dim}, but the forest has {found.shape[1]} outputs")
    return found, tensors.strings(names)


@_kernel("SimpleMLInferenceLeafIndexOpWithHandle")
def find_leaves(
    numbers: Tensor, booleans: Tensor, categories: Tensor, items: Tensor, of_sets: Tensor, of_rows: Tensor,
    state: State,
) -> Tensor:  # fmt: skip
    forest = _forest(state)
    return forest.leaves(_examples(forest, [numbers, booleans, categories], items, of_sets, of_rows))
