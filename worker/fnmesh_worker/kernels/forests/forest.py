"""A decision forest in the `ydf` library, which takes the inputs of TensorFlow's op for it.

That op gives categories as integers and marks missing booleans. The library's `predict` takes neither, so
this fills its datasets directly.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fnmesh_protos import machine
from fnmesh_protos.errors import invalid, unimplemented
from fnmesh_protos.tensors import Tensor

_MISSING = -1
# Starting a thread takes about as long as 2,000 walks down a tree.
_WALKS_FOR_A_THREAD = 20_000
# A column that no model uses. It gives a dataset its number of rows, even if every feature is missing.
_ROWS = "fnmesh rows"


class Examples(NamedTuple):
    """A batch's features by their kinds, with a row for each example and a column for each feature."""

    numbers: Tensor
    booleans: Tensor  # floats, with NaN for a missing one
    categories: Tensor
    sets: Tensor  # of vectors of categories


class _Feature(NamedTuple):
    name: str
    column: int  # in the model's data specification
    category_count: int
    is_discretized: bool


class Forest:
    def __init__(self, folder: str) -> None:
        from ydf.cc import ydf as native

        self._native, self._cores = native, machine.cores()
        self._model = native.LoadModel(folder, "")
        # The fast engines cannot run every forest, as where each node has its own value for what is missing.
        self.is_fast = bool(self._model.ListCompatibleEngines())
        self._trees = self._model.num_trees() if hasattr(self._model, "num_trees") else 1
        self._spec = self._model.data_spec()
        self._features = self._features_by_kind()
        self.classes = self._classes()
        self._number_the_categories()
        # This makes the library build its engine, and so fail now if it cannot.
        self.predict(self._missing_example())

    @property
    def feature_counts(self) -> list[int]:
        return [len(features) for features in self._features]

    def _features_by_kind(self) -> Sequence[Sequence[_Feature]]:
        from yggdrasil_decision_forests.dataset import data_spec_pb2 as pb

        kinds = {
            pb.NUMERICAL: 0,
            pb.DISCRETIZED_NUMERICAL: 0,
            pb.BOOLEAN: 1,
            pb.CATEGORICAL: 2,
            pb.CATEGORICAL_SET: 3,
        }
        found: list[list[_Feature]] = [[] for _ in Examples._fields]
        for position in self._model.input_features():
            column = self._spec.columns[position]
            if column.type not in kinds:
                raise unimplemented(
                    f"the forest's feature {column.name!r} is of the type {pb.ColumnType.Name(column.type)}, "
                    "which TensorFlow's op cannot take; train the model without it"
                )
            count = column.categorical.number_of_unique_values
            found[kinds[column.type]].append(
                _Feature(column.name, position, count, column.type == pb.DISCRETIZED_NUMERICAL)
            )
        return found

    def _classes(self) -> list[bytes]:
        """Returns the names of the classes, if it is a classifier. Class 0 is that of unknown labels."""
        from yggdrasil_decision_forests.model import abstract_model_pb2

        if self._model.task() != abstract_model_pb2.CLASSIFICATION:
            return []
        label = self._spec.columns[self._model.label_col_idx()].categorical
        names = {item.index: key for key, item in label.items.items()}
        found = (names.get(index, str(index)) for index in range(1, label.number_of_unique_values))
        return [name if isinstance(name, bytes) else name.encode() for name in found]

    def _number_the_categories(self) -> None:
        """Changes the specification of the datasets, so that the number of a category stands for itself."""
        from yggdrasil_decision_forests.dataset import data_spec_pb2

        for column in self._spec.columns:
            if column.HasField("categorical"):
                column.categorical.ClearField("items")
                column.categorical.is_already_integerized = column.type == data_spec_pb2.CATEGORICAL
        for feature in self._features[-1]:
            for number in range(feature.category_count):
                self._spec.columns[feature.column].categorical.items[str(number)].index = number
        self._spec.columns.add(name=_ROWS, type=data_spec_pb2.NUMERICAL)

    def _missing_example(self) -> Examples:
        numbers, booleans, categories, sets = ((1, count) for count in self.feature_counts)
        items = np.empty(sets, object)
        items.fill(np.array([_MISSING]))
        return Examples(
            np.full(numbers, np.nan, "f4"), np.full(booleans, np.nan), np.full(categories, _MISSING), items
        )

    def predict(self, examples: Examples) -> Tensor:
        threads = min(self._cores, 1 + len(examples.numbers) * self._trees // _WALKS_FOR_A_THREAD)
        if self.is_fast and examples.booleans.size:
            # For the fast engines TensorFlow takes every number but 0 as true, and otherwise those from 0.5.
            examples = examples._replace(booleans=np.sign(abs(examples.booleans)))
        return self._apply(lambda dataset: self._model.Predict(dataset, not self.is_fast, threads), examples)

    def leaves(self, examples: Examples) -> Tensor:
        if not hasattr(self._model, "PredictLeaves"):
            raise invalid("the model has no trees, so it has no leaves")
        return self._apply(self._model.PredictLeaves, examples)

    def _apply(self, function: Callable[[Any], Tensor], examples: Examples) -> Tensor:
        if not (count := len(examples.numbers)):
            return self._apply(function, self._missing_example())[:0]
        if not examples.booleans.size and not examples.sets.size:
            return function(self._dataset(examples)).reshape(count, -1)
        result = None
        for rows in _groups(examples):
            part = Examples(*(features[rows] for features in examples))
            found = function(self._dataset(part)).reshape(len(part.numbers), -1)
            result = np.empty((count, found.shape[1]), found.dtype) if result is None else result
            result[rows] = found
        assert result is not None
        return result

    def _dataset(self, examples: Examples) -> Any:
        """The examples must all lack the same booleans and sets."""
        dataset = self._native.VerticalDataset()
        dataset.CreateColumnsFromDataSpec(self._spec)
        numbers, booleans, categories, sets = (
            zip(features, np.ascontiguousarray(given.T)) for features, given in zip(self._features, examples)
        )
        rows = np.zeros(len(examples.numbers), np.float32)
        dataset.PopulateColumnNumericalNPFloat32(_ROWS, rows, None, len(self._spec.columns) - 1)
        for (name, column, _, is_discretized), x in numbers:
            if is_discretized:
                dataset.PopulateColumnDiscretizedNumericalNPFloat32(name, x, None, None, column)
            else:
                dataset.PopulateColumnNumericalNPFloat32(name, x, None, column)
        for (name, column, _, _), x in booleans:
            if not np.isnan(x[0]):
                dataset.PopulateColumnBooleanNPBool(name, x >= 0.5, None, column)
        for (name, column, count, _), x in categories:
            dataset.PopulateColumnCategoricalIntegerizedNPInt32(
                name, _known(x, count), None, count - 1, 0, 0, column
            )
        for (name, column, count, _), x in sets:
            if not _is_missing(x[0]):
                words = np.empty(len(x), object)
                for row, items in enumerate(x):
                    # An empty word is numbered as missing. After the first place, it matches no condition.
                    words[row] = _known(items[items != _MISSING], count).astype("S")
                dataset.PopulateColumnCategoricalSetNPBytes(name, words, None, column_idx=column)
        dataset.SetAndCheckNumRowsAndFillMissing(False)
        return dataset


def _known(categories: Tensor, count: int) -> Tensor:
    """Puts 0, which stands for every unknown category, in place of those that are out of range."""
    return np.where((categories < _MISSING) | (categories >= count), 0, categories).astype(np.int32)


def _is_missing(items: Tensor) -> bool:
    return bool(items.size and items[0] == _MISSING)


def _groups(examples: Examples) -> Iterator[Any]:
    """Yields the rows that lack the same booleans and sets, as the library can only omit whole columns."""
    lacks_set = np.array([*map(_is_missing, examples.sets.flat)], bool).reshape(examples.sets.shape)
    is_missing = np.concatenate([np.isnan(examples.booleans), lacks_set], 1)
    if not is_missing.any():
        yield slice(None)
        return
    group = np.unique(is_missing, axis=0, return_inverse=True)[1].ravel()
    yield from np.split(np.argsort(group, kind="stable"), np.cumsum(np.bincount(group))[:-1])
