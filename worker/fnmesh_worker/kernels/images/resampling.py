"""Linear maps along one axis, in which each output is a weighted sum of a few inputs."""

from dataclasses import dataclass

import numpy as np

from fnmesh_worker.kernels.registry import Array

_MOST_UNROLLED_TERMS = 8


@dataclass(frozen=True)
class Resampling:
    """The indices and the weights of a linear map along one axis.

    Both arrays are [outputs, terms], and every index is in range.
    """

    indices: Array
    weights: Array
    is_padded: bool = False  # a zero weight then stands for no term, and must not carry a NaN along

    def apply(self, x: Array, axis: int) -> Array:
        weights = self.weights.astype(x.dtype).reshape(self.weights.shape + (1,) * (x.ndim - axis - 1))
        terms = self.indices.shape[1]

        def weighted(indices: Array, weights: Array) -> Array:
            products = take(x, indices, axis) * weights
            has_gaps = self.is_padded and not weights.all()
            return x.__array_namespace__().where(weights != 0, products, 0) if has_gaps else products

        if 0 < terms <= _MOST_UNROLLED_TERMS:
            first, *rest = (weighted(self.indices[:, term], weights[:, term]) for term in range(terms))
            return sum(rest, first)
        return weighted(self.indices, weights).sum(axis + 1)

    def transposed(self, inputs: int) -> "Resampling":
        """Returns the map that carries gradients back.

        It gathers too, which is much faster than scattering.
        """
        outputs, terms = np.nonzero(self.weights)
        sources = self.indices[outputs, terms]
        order = np.argsort(sources, kind="stable")
        outputs, terms, sources = outputs[order], terms[order], sources[order]
        slots = np.arange(sources.size) - np.searchsorted(sources, sources)
        shape = (inputs, slots.max(initial=-1) + 1)
        indices, weights = np.zeros(shape, np.int32), np.zeros(shape, self.weights.dtype)
        indices[sources, slots] = outputs
        weights[sources, slots] = self.weights[outputs, terms]
        return Resampling(indices, weights, is_padded=True)


def take(x: Array, indices: Array, axis: int) -> Array:
    """Gathers at indices that are known to be in range."""
    return x.take(indices, axis, mode="clip")
