"""Fourier transforms, and the audio features that are built on them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.registry import Array, Static, Xp, host_kernel, kernel

Transform = Callable[[Xp, Array, Sequence[int], Sequence[int]], Array]


def _zeros(xp: Xp, x: Array, lengths: Sequence[int], axes: Sequence[int]) -> Array:
    """Returns the transform of nothing, which the libraries refuse to compute."""
    resized = dict(zip(axes, lengths))
    return xp.zeros([resized.get(axis, size) for axis, size in enumerate(x.shape)], x.real.dtype)


def _bins(lengths: Sequence[int]) -> list[int]:
    """Returns the shape of the spectrum of a real signal."""
    return [*lengths[:-1], lengths[-1] and lengths[-1] // 2 + 1]


def _library(xp: Xp) -> Any:
    """SciPy transforms several rows at once, and so takes a fraction of NumPy's time."""
    import scipy.fft

    return scipy.fft if xp is np else xp.fft


def _fft(xp: Xp, x: Array, lengths: Sequence[int], axes: Sequence[int]) -> Array:
    return _library(xp).fftn(x, lengths, axes) if x.size and all(lengths) else _zeros(xp, x, lengths, axes)


def _ifft(xp: Xp, x: Array, lengths: Sequence[int], axes: Sequence[int]) -> Array:
    return _library(xp).ifftn(x, lengths, axes) if x.size and all(lengths) else _zeros(xp, x, lengths, axes)


def _rfft(xp: Xp, x: Array, lengths: Sequence[int], axes: Sequence[int]) -> Array:
    return (
        _library(xp).rfftn(x, lengths, axes)
        if x.size and all(lengths)
        else _zeros(xp, x, _bins(lengths), axes)
    )


def _irfft(xp: Xp, x: Array, lengths: Sequence[int], axes: Sequence[int]) -> Array:
    return _library(xp).irfftn(x, lengths, axes) if x.size and all(lengths) else _zeros(xp, x, lengths, axes)


def _inner_axes(x: Array, rank: int) -> tuple[int, ...]:
    if x.ndim < rank:
        raise invalid(f"the input must have at least {rank} axes, not shape {list(x.shape)}")
    return tuple(range(x.ndim - rank, x.ndim))


def _lengths(fft_length: Tensor, rank: int) -> list[int]:
    if fft_length.shape != (rank,) or (fft_length < 0).any():
        raise invalid(f"fft_length must be {rank} lengths that are not negative, not {fft_length.tolist()}")
    return [int(length) for length in fft_length]


def _declare_complex(op: str, transform: Transform, rank: int) -> None:
    @kernel(op)
    def over_inner_axes(xp: Xp, x: Array) -> Array:
        return transform(xp, x, x.shape[-rank:], _inner_axes(x, rank))


def _declare_real(op: str, transform: Transform, rank: int) -> None:
    @kernel(op)
    def over_inner_axes(xp: Xp, x: Array, fft_length: Static) -> Array:
        """Applies a transform over the innermost axes.

        These ops crop their input but do not pad it: tf.signal adds a Pad of its own.
        """
        axes, lengths = _inner_axes(x, rank), _lengths(fft_length, rank)
        needed = _bins(lengths) if transform is _irfft else lengths
        if any(0 < size < least for size, least in zip(x.shape[-rank:], needed)):
            raise invalid(f"the input's shape {list(x.shape)} must end with sizes of at least {needed}")
        return transform(xp, x, lengths, axes)


def _declare_nd(op: str, transform: Transform) -> None:
    @kernel(op)
    def over_given_axes(xp: Xp, x: Array, fft_length: Static, axes: Static) -> Array:
        if axes.ndim != 1 or not axes.size:
            raise invalid(f"axes must be a vector of at least one axis, not {axes.tolist()}")
        return transform(xp, x, _lengths(fft_length, len(axes)), normalize_axis_tuple(axes.tolist(), x.ndim))


for _rank, _suffix in enumerate(["", "2D", "3D"], start=1):
    _declare_complex(f"FFT{_suffix}", _fft, _rank)
    _declare_complex(f"IFFT{_suffix}", _ifft, _rank)
    _declare_real(f"RFFT{_suffix}", _rfft, _rank)
    _declare_real(f"IRFFT{_suffix}", _irfft, _rank)
_declare_nd("FFTND", _fft)
_declare_nd("IFFTND", _ifft)
_declare_nd("RFFTND", _rfft)
_declare_nd("IRFFTND", _irfft)


@kernel("AudioSpectrogram")
def spectrogram(xp: Xp, audio: Array, *, window_size: int, stride: int, magnitude_squared: bool) -> Array:
    if audio.ndim != 2:
        raise invalid(f"the audio must have shape [samples, channels], not {list(audio.shape)}")
    if window_size < 2 or stride < 1:
        raise invalid(f"need window_size > 1 and stride > 0, not {window_size} and {stride}")
    starts = xp.arange(max(0, (len(audio) - window_size) // stride + 1)) * stride
    frames = audio.T[:, starts[:, None] + xp.arange(window_size)]
    periodic_hann = np.hanning(window_size + 1)[:-1]
    magnitude = abs(_rfft(xp, frames * periodic_hann, [1 << (window_size - 1).bit_length()], [2]))
    return magnitude**2 if magnitude_squared else magnitude


def _mel(hertz: Array) -> Array:
    return 1127 * np.log1p(hertz / 700)


def _mel_filters(bins: int, sample_rate: int, channels: int, lower: float, upper: float) -> Array:
    """Returns a [bins, channels] matrix of overlapping triangles, evenly spaced in mels."""
    bin_width = sample_rate / 2 / (bins - 1)
    first, last = int(1.5 + lower / bin_width), int(upper / bin_width)
    if last >= bins:
        raise invalid(f"upper_frequency_limit {upper} is above half the sample rate; lower it")
    edges, spacing = np.linspace(_mel(lower), _mel(upper), channels + 2, retstep=True)
    index = np.arange(bins)[:, None]
    triangles = np.maximum(0, 1 - abs(_mel(index * bin_width) - edges[1:-1]) / spacing)
    return triangles * ((index >= first) & (index <= last))


@host_kernel("Mfcc")
def mfcc(
    power: Tensor,
    sample_rate: Tensor,
    *,
    upper_frequency_limit: float,
    lower_frequency_limit: float,
    filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> Array:
    channels, lower, upper = filterbank_channel_count, lower_frequency_limit, upper_frequency_limit
    if power.ndim != 3 or power.shape[2] < 2:
        raise invalid(
            f"the spectrogram must have shape [channels, frames, bins > 1], not {list(power.shape)}"
        )
    if sample_rate.ndim or sample_rate <= 0:
        raise invalid(f"sample_rate must be a positive scalar, not {sample_rate.tolist()}")
    if not 0 <= lower < upper or not 0 < dct_coefficient_count <= channels:
        raise invalid(
            "need 0 <= lower < upper frequency limit, and from 1 coefficient to one for each filter"
        )
    energies = np.sqrt(power) @ _mel_filters(power.shape[2], int(sample_rate), channels, lower, upper)
    cosines = np.cos(np.pi / channels * np.outer(np.arange(channels) + 0.5, np.arange(dct_coefficient_count)))
    return np.log(np.maximum(energies, 1e-12)) @ cosines * np.sqrt(2 / channels)
