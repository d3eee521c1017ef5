"""The only module that touches private members of SciPy."""

import math

import numpy as np
import scipy.sparse

from fnmesh_protos.tensors import Tensor

VERSION = ".".join(scipy.__version__.split(".")[:2])
TESTED_VERSIONS = ("1.16", "1.17")


def sum_rows(rows: Tensor, segments: Tensor, count: int) -> Tensor:
    """Returns the sum of each segment's rows. Nothing checks that `segments` lie in [0, count)."""
    sums = np.zeros((count, *rows.shape[1:]), rows.dtype)
    add_rows(sums, rows, segments)
    return sums


def add_rows(sums: Tensor, rows: Tensor, segments: Tensor) -> None:
    """Adds each row, in order, to a row of the contiguous `sums`. Nothing checks that those exist.

    This is a product with a sparse matrix of ones. Making that matrix takes longer than adding a batch of
    embeddings does, so the tested versions of SciPy have their routine called without one.
    """
    count, length, width = len(sums), len(rows), math.prod(rows.shape[1:])
    ones, starts = np.ones(length, rows.dtype), np.arange(length + 1)
    segments = segments.astype(np.intp, copy=False)
    if VERSION in TESTED_VERSIONS:
        scipy.sparse._sparsetools.csc_matvecs(count, length, width, starts, segments, ones, rows, sums)
    else:
        matrix = scipy.sparse.csc_array((ones, segments, starts), (count, length))
        sums += np.reshape(matrix @ rows.reshape(length, width), sums.shape)
