"""Ragged tensors as variants, the form in which `tf.map_fn` takes them apart and stacks them."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid, unimplemented
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.layout import as_shape, expect_min_rank
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.sparse.ragged import check_nesting
from fnmesh_worker.kernels.text.string_arrays import splits_of
from fnmesh_worker.values.opaque import Opaque


@dataclass(frozen=True, eq=False)
class Ragged(Opaque, kind="ragged"):
    nested_splits: tuple[Tensor, ...]
    values: Tensor

    def parts(self) -> tuple[Any, ...]:
        return self.values, *self.nested_splits

    @classmethod
    def from_parts(cls, *parts: Any) -> "Ragged":
        return cls(parts[1:], parts[0])

    def zeros_like(self) -> "Ragged":
        return Ragged(self.nested_splits, np.zeros_like(self.values))

    def __add__(self, other: "Ragged") -> "Ragged":
        return Ragged(self.nested_splits, self.values + other.values)

    def row_count(self) -> int:
        return len(self.nested_splits[0]) - 1 if self.nested_splits else len(self.values)

    def row(self, at: int) -> "Ragged":
        if not self.nested_splits:
            return Ragged((), self.values[at, ...])
        start, stop = self.nested_splits[0][at : at + 2]
        inner = []
        for splits in self.nested_splits[1:]:
            inner.append(splits[start : stop + 1] - splits[start])
            start, stop = splits[start], splits[stop]
        return Ragged(tuple(inner), self.values[start:stop])


@dataclass(frozen=True, eq=False)
class Variants(Opaque, kind="variants"):
    """A vector of variants. Any other opaque value stands for a scalar."""

    items: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int]:
        return (len(self.items),)

    def parts(self) -> tuple[Any, ...]:
        return self.items

    @classmethod
    def from_parts(cls, *parts: Any) -> "Variants":
        return cls(parts)

    def zeros_like(self) -> "Variants":
        return Variants(tuple(item.zeros_like() for item in self.items))

    def __add__(self, other: "Variants") -> "Variants":
        return Variants(tuple(a + b for a, b in zip(self.items, other.items, strict=True)))


@host_kernel("RaggedTensorToVariant")
def to_variant(nested_splits: list[Tensor], values: Tensor, *, batched_input: bool) -> Ragged | Variants:
    whole = Ragged(tuple(nested_splits), values)
    if not batched_input:
        return whole
    check_nesting(nested_splits, values)
    return Variants(tuple(map(whole.row, range(whole.row_count()))))


def _components(encoded: Opaque, dtype: DType) -> tuple[Ragged, ...]:
    components: tuple[Any, ...] = encoded.items if isinstance(encoded, Variants) else (encoded,)
    if not all(isinstance(item, Ragged) and item.values.dtype == dtype for item in components):
        raise invalid(f"each variant must hold a ragged tensor of {dtypes.name(dtype)}")
    return components


@host_kernel("RaggedTensorFromVariant")
def from_variant(
    encoded: Opaque, *, input_ragged_rank: int, output_ragged_rank: int, Tvalues: DType
) -> tuple[list[Tensor], Tensor]:
    if isinstance(encoded, Variants) and any(isinstance(item, Variants) for item in encoded.items):
        # A dataset that is batched twice gives a vector of vectors.
        if len({getattr(item, "shape", ()) for item in encoded.items}) > 1:
            raise invalid("batches of different sizes cannot be batched again; pass drop_remainder=True")
        if any(isinstance(row, Variants) for item in encoded.items for row in item.items):
            # TensorFlow gives row splits that do not describe a ragged tensor.
            raise unimplemented("ragged tensors cannot be batched three times in a row; put a map between")
        inner = partial(from_variant, output_ragged_rank=output_ragged_rank - 1, Tvalues=Tvalues)
        rows = (inner(item, input_ragged_rank=input_ragged_rank) for item in encoded.items)
        encoded = Variants(tuple(Ragged(tuple(splits), values) for splits, values in rows))
        input_ragged_rank = -1
    components = _components(encoded, Tvalues)
    batched = isinstance(encoded, Variants)
    rank = max(output_ragged_rank - batched, 0)
    if input_ragged_rank not in (-1, rank) or any(len(item.nested_splits) != rank for item in components):
        raise invalid(
            f"for output_ragged_rank={output_ragged_rank}, each variant must have ragged rank {rank}"
        )
    if not batched:
        return list(components[0].nested_splits), components[0].values
    if not components:
        return [splits_of([])] * output_ragged_rank, np.zeros(0, Tvalues)
    if not output_ragged_rank:
        return [], np.stack([item.values for item in components])
    for item in components:
        expect_min_rank(item.values, 1, "the values of each variant")
    lengths = [
        np.concatenate([np.diff(item.nested_splits[level]) for item in components]) for level in range(rank)
    ]
    # A component without values may not know its inner sizes.
    values = [item.values for item in components if len(item.values)] or [components[0].values]
    return [splits_of([item.row_count() for item in components]), *map(splits_of, lengths)], np.concatenate(
        values
    )


@host_kernel("RaggedTensorToVariantGradient")
def to_variant_gradient(grad: Opaque, row_splits: Tensor, shape: Tensor, *, Tvalues: DType) -> Tensor:
    sizes = as_shape(shape, "dense_values_shape")
    flat = np.concatenate(
        [np.zeros(0, Tvalues), *(item.values.ravel() for item in _components(grad, Tvalues))]
    )
    if flat.size != math.prod(sizes):
        raise invalid(f"the gradient has {flat.size} values, which do not fill the shape {list(sizes)}")
    return flat.reshape(sizes)
