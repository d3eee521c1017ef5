"""Sparse tensors for the tables of cases."""

import numpy as np

from tests.kernels.oracle import uniform


def sparse(dense, seed=0):
    """The indices, values and shape of about half of the elements."""
    dense = np.asarray(dense)
    present = uniform(*dense.shape, seed=seed) < 0.5
    return np.argwhere(present), dense[present], np.array(dense.shape)


def backwards(indices, values, shape):
    return indices[::-1], values[::-1], shape
