"""The only module that touches private members of SciPy."""

import math

import numpy as np
import scipy.sparse

from fnmesh_protos.tensors import Tensor

VERSION = ".".join(scipy.__version__.split(".")[:2])
TESTED_VERSIONS = ("1.16", "1.17")


def sum_rows(rows: Tensor, segments: Tensor, count: int) -> Tensor:
    """Adds each row, in order, to its segment's sum. Nothing checks that `segments` lie in [0, count).

    This is a product with a sparse matrix of ones. Making that matrix takes longer than adding a batch of
    embeddings does, so the tested versions of SciPy have their routine called without one.
    """
    length, width = len(rows), math.prod(rows.shape[1:])
    ones, starts = np.ones(length, rows.dtype), np.arange(length + 1)
    segments = segments.astype(np.intp, copy=False)
    if VERSION not in TESTED_VERSIONS:
        matrix = scipy.sparse.csc_array((ones, segments, starts), (count, length))
        return np.reshape(matrix @ rows.reshape(length, width), (count, *rows.shape[1:]))
    sums = np.zeros((count, *rows.shape[1:]), rows.dtype)
    scipy.sparse._sparsetools.csc_matvecs(count, length, width, starts, segments, ones, rows, sums)
    return sums
