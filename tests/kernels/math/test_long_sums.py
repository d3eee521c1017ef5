"""Sums of millions of terms, against float64. TensorFlow's own drift, and so cannot be the oracle."""

import numpy as np
import pytest

from fnmesh_worker.kernels.images.colours import adjust_contrast
from fnmesh_worker.kernels.math.reductions import reduce_mean
from fnmesh_worker.kernels.nn.activations import bias_add_grad
from fnmesh_worker.kernels.nn.normalization import batch_norm
from fnmesh_worker.kernels.numerics import sum_over
from tests.kernels.oracle import integers


def test_the_pixels_of_a_photograph_add_up():
    photo = integers(256, 1, 1500, 2000, 3, low=100, dtype=np.float32)
    mean, ones = photo.mean((0, 1, 2), np.float64), np.ones(3, np.float32)
    attrs = {"epsilon": 1e-3, "exponential_avg_factor": 1.0, "data_format": "NHWC", "is_training": True}
    found = [
        reduce_mean(np, photo, np.array([1, 2]), keep_dims=False)[0],
        adjust_contrast(np, photo, np.zeros((), np.float32))[0, 0, 0],
        bias_add_grad(np, photo, data_format="NHWC") / photo[..., 0].size,
        batch_norm(np, photo, ones, ones, ones, ones, **attrs)[1],
    ]
    np.testing.assert_allclose(found, [mean] * len(found), rtol=5e-6)


@pytest.mark.parametrize("seed", range(40))
def test_any_axes_of_any_layout_add_up(seed):
    rng = np.random.default_rng(seed)
    shape = rng.permutation([rng.choice([70, 4097, 150_001]), *rng.integers(1, 4, rng.integers(4))])
    x = (rng.random(shape) + 9).astype(rng.choice([np.float32, np.complex64]))
    x = [x, x.T, x[::-1], np.broadcast_to(x[:1], x.shape)][rng.integers(4)]
    axes = tuple(int(axis) for axis in rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)])
    keepdims = bool(rng.integers(2))
    got, want = sum_over(x, axes, keepdims), x.astype(np.complex128).sum(axes, keepdims=keepdims)
    assert (got.shape, got.dtype) == (want.shape, x.dtype)
    np.testing.assert_allclose(got, want, rtol=1e-5)
