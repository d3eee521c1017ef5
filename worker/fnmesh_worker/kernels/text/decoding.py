"""Formats that a string can hold: base64, compressed data, raw numbers, tensors and WAV."""

import base64
import io
import re
import struct
import wave
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import zstandard
from google.protobuf.message import DecodeError

from fnmesh_protos import dtypes, tensors
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import data_loss, invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_protos.tf.tensor_pb2 import TensorProto
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.text import string_arrays

_BASE64 = re.compile(rb"[\w-]*+(={0,2})")
_CHUNK_BYTES = 1 << 20
_WAV_FULL_SCALE = 1 << 15


@host_kernel("EncodeBase64")
def encode_base64(x: Tensor, *, pad: bool) -> Tensor:
    return string_arrays.each(lambda item: base64.urlsafe_b64encode(item).rstrip(b"" if pad else b"="), x)


@host_kernel("DecodeBase64")
def decode_base64(x: Tensor) -> Tensor:
    def decode(item: bytes) -> bytes:
        match = _BASE64.fullmatch(item)
        if not match or len(item) % 4 not in ((0,) if match[1] else (0, 2, 3)):
            raise invalid(
                f"{string_arrays.show(item)} is not web-safe base64, which has '-' and '_' for '+' and '/'"
            )
        return base64.urlsafe_b64decode(item + b"==")

    return string_arrays.each(decode, x)


def _inflate(item: bytes, *, gzip: bool) -> Iterator[bytes]:
    """Decompresses a stream.

    As in TensorFlow, a stream that is cut short gives what it has, and GZIP members may follow in turn.
    """
    while item:
        stream = zlib.decompressobj(zlib.MAX_WBITS + 16 * gzip)
        while not stream.eof and (chunk := stream.decompress(item, _CHUNK_BYTES)):
            item = stream.unconsumed_tail
            yield chunk
        item = stream.unused_data if gzip else b""


def _unpack_zstd(item: bytes) -> Iterator[bytes]:
    return zstandard.ZstdDecompressor().read_to_iter(item, write_size=_CHUNK_BYTES)


_DECOMPRESSORS: dict[str, Callable[[bytes], Iterator[bytes]]] = {
    "ZLIB": partial(_inflate, gzip=False),
    "GZIP": partial(_inflate, gzip=True),
    "ZSTD": _unpack_zstd,
}


@host_kernel("DecodeCompressed")
def decode_compressed(x: Tensor, *, compression_type: str) -> Tensor:
    if not compression_type:
        return x
    if compression_type not in _DECOMPRESSORS:
        raise invalid(f"compression_type is {compression_type!r}; use '' or one of {list(_DECOMPRESSORS)}")
    total = 0

    def decompress(item: bytes) -> bytes:
        nonlocal total
        chunks = []
        for chunk in _DECOMPRESSORS[compression_type](item):
            string_arrays.require_room(len(chunk), "the decompressed data", total)
            total += len(chunk)
            chunks.append(chunk)
        return b"".join(chunks)

    try:
        return string_arrays.each(decompress, x)
    except zlib.error as error:
        raise data_loss(f"the input is not valid {compression_type} data: {error}") from None
    except zstandard.ZstdError as error:
        raise invalid(f"the input is not valid ZSTD data: {error}") from None


@host_kernel("DecodeRaw")
def decode_raw(x: Tensor, *, out_type: DType, little_endian: bool) -> Tensor:
    items = x.ravel().tolist()
    if len(sizes := set(map(len, items))) > 1:
        raise invalid(
            f"the strings have {min(sizes)} to {max(sizes)} bytes; make them equal or set fixed_length"
        )
    return _numbers(items, x.shape, max(sizes, default=0), out_type, little_endian)


@host_kernel("DecodePaddedRaw")
def decode_padded_raw(x: Tensor, fixed_length: Tensor, *, out_type: DType, little_endian: bool) -> Tensor:
    size = string_arrays.scalar(fixed_length, "fixed_length")
    require(size > 0, f"fixed_length is {size}; it must be positive")
    string_arrays.require_room(size * x.size, "the padded strings")
    return _numbers(
        [item[:size].ljust(size, b"\0") for item in x.flat], x.shape, size, out_type, little_endian
    )


def _numbers(
    items: list[bytes], shape: Sequence[int], size: int, dtype: DType, little_endian: bool
) -> Tensor:
    if size % dtype.itemsize:
        raise invalid(f"each string has {size} bytes; {dtype} needs a multiple of {dtype.itemsize}")
    raw = np.frombuffer(b"".join(items), np.uint8)
    if not little_endian:
        # The two parts of a complex number keep their order.
        raw = raw.reshape(-1, dtype.itemsize // (2 if dtype.kind == "c" else 1))[:, ::-1].flatten()
    numbers: Tensor = raw != 0 if dtype.kind == "b" else raw.view(dtype)
    return numbers.reshape(*shape, size // dtype.itemsize)


@host_kernel("SerializeTensor")
def serialize_tensor(x: Tensor) -> bytes:
    return tensors.to_proto(x).SerializeToString()


@host_kernel("ParseTensor")
def parse_tensor(serialized: Tensor, *, out_type: DType) -> Tensor:
    try:
        proto = TensorProto.FromString(string_arrays.scalar(serialized, "serialized"))
    except DecodeError:
        raise invalid("the input is not a TensorProto; make it with tf.io.serialize_tensor") from None
    if (dtype := dtypes.from_enum(proto.dtype)) != out_type:
        raise invalid(f"the tensor is {dtypes.name(dtype)}, but out_type is {dtypes.name(out_type)}")
    return tensors.from_proto(proto)


@host_kernel("DecodeWav")
def decode_wav(contents: Tensor, *, desired_channels: int, desired_samples: int) -> tuple[Tensor, int]:
    try:
        with wave.open(io.BytesIO(string_arrays.scalar(contents, "contents"))) as reader:
            header = reader.getparams()
            frames = reader.readframes(header.nframes)
    except (wave.Error, EOFError, RuntimeError, struct.error) as error:
        raise invalid(f"the input is not a PCM WAV file: {str(error) or 'it ends too soon'}") from None
    require(
        header.sampwidth == 2, f"the WAV file has {8 * header.sampwidth}-bit samples; convert it to 16-bit"
    )
    require(
        len(frames) == 2 * header.nframes * header.nchannels, "the WAV file is shorter than its header says"
    )
    channels = header.nchannels if desired_channels == -1 else desired_channels
    length = header.nframes if desired_samples == -1 else desired_samples
    require(min(channels, length) >= 0, "desired_channels and desired_samples cannot be below -1")
    string_arrays.require_room(4 * channels * max(length, 1), "the audio")
    samples = np.frombuffer(frames, "<i2").reshape(header.nframes, header.nchannels)[:length]
    audio = np.zeros((length, channels), np.float32)
    # Extra channels repeat the last one, and extra samples are silent.
    audio[: len(samples)] = (
        samples[:, np.minimum(np.arange(channels), header.nchannels - 1)] / _WAV_FULL_SCALE
    )
    return audio, header.framerate


@host_kernel("EncodeWav")
def encode_wav(audio: Tensor, sample_rate: Tensor) -> bytes:
    channels = string_arrays.with_rank(audio, 2, "audio").shape[1]
    rate = string_arrays.scalar(sample_rate, "sample_rate")
    if not (0 < 2 * channels < 1 << 16 and 0 < 2 * channels * rate < 1 << 32):
        raise invalid(
            f"a WAV file cannot hold {channels} channels at {rate} Hz; both must be positive and smaller"
        )
    scaled = audio.astype(np.float64) * _WAV_FULL_SCALE
    samples = np.trunc(scaled + np.copysign(0.5, scaled)).clip(-_WAV_FULL_SCALE, _WAV_FULL_SCALE - 1)
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((channels, 2, rate, len(audio), "NONE", ""))
        writer.writeframes(samples.astype(np.int16).tobytes())
    return file.getvalue()
