import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

from fnmesh_worker.kernels.registry import KERNELS
from tests.kernels.oracle import against_tensorflow, assert_same, case, normal, uniform

REAL = normal(2, 5, 4, 7)
COMPLEX = normal(2, 5, 4, 7, dtype=np.complex64)
RANKS = {"": 1, "2D": 2, "3D": 3}

CASES = [
    *(case(name + suffix, COMPLEX) for name in ("FFT", "IFFT") for suffix in RANKS),
    *(case(f"RFFT{suffix}", REAL, [4, 3, 6][-rank:]) for suffix, rank in RANKS.items()),
    *(case(f"IRFFT{suffix}", COMPLEX, [4, 3, 10][-rank:]) for suffix, rank in RANKS.items()),
    case("FFT", normal(3, 5, dtype=np.complex128)),
    case("FFT2D", COMPLEX[:, :, :0]),
    case("RFFT", normal(7, dtype=np.float64), [7], Tcomplex=tf.complex128),
    case("IRFFT", normal(7, dtype=np.complex128), [13], Treal=tf.float64),
    *(case("RFFT", REAL, [length]) for length in (1, 8, -1)),
    *(case("IRFFT", COMPLEX, [length]) for length in (1, 14)),
    case("AudioSpectrogram", normal(50, 2), window_size=12, stride=5),
    case("AudioSpectrogram", normal(50, 1), window_size=8, stride=11, magnitude_squared=True),
    case("AudioSpectrogram", normal(5, 1), window_size=8, stride=2),
    case("Mfcc", uniform(2, 3, 257), 16000),
    case("Mfcc", uniform(1, 2, 33), 8000, lower_frequency_limit=300.0, dct_coefficient_count=5),
    case("Mfcc", uniform(1, 2, 33), 8000, filterbank_channel_count=5),
]
test_matches_tensorflow = against_tensorflow(CASES)

# TensorFlow has these only for GPUs, so its transforms of one axis stand in.
ALSO_TESTED = {"FFTND", "IFFTND", "RFFTND", "IRFFTND"}


def along(transform, x, axis):
    return np.moveaxis(transform(np.moveaxis(x, axis, -1)).numpy(), -1, axis)


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize("axes", [[0, -2], [0, 1, 2, 3]])
def test_transforms_over_given_axes(xp, axes):
    def run(op, x):
        return KERNELS[op].function(xp, xp.asarray(x), np.take(REAL.shape, axes), np.int32(axes))

    full, half = along(tf.signal.fft, COMPLEX, axes[-1]), along(tf.signal.rfft, REAL, axes[-1])
    for axis in axes[:-1]:
        full, half = along(tf.signal.fft, full, axis), along(tf.signal.fft, half, axis)
    assert_same(run("FFTND", COMPLEX), full)
    assert_same(run("IFFTND", full), COMPLEX)
    assert_same(run("RFFTND", REAL), half)
    assert_same(run("IRFFTND", half), REAL)
