import gzip
import zlib

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import zstandard
from grpc import StatusCode

from fnmesh_worker.kernels.text import string_arrays
from tests.kernels.oracle import against_tensorflow, case, normal, uniform
from tests.kernels.text.strings_support import code_of, run

COMPRESSORS = {"ZLIB": zlib.compress, "GZIP": gzip.compress, "ZSTD": zstandard.compress}
LONG = b"abc" * 1_000_000
RAW = [bytes(range(1, 17)), bytes(range(40, 56))]
RAW_TYPES = ("int32", "uint8", "int16", "int64", "bfloat16", "float32", "float64")
TENSORS = [
    normal(2, 3),
    "a",
    ["a", ""],
    [True],
    np.int64(5),
    normal(0, 2),
    normal(2, dtype=ml_dtypes.bfloat16),
]
WAV = tf.audio.encode_wav(uniform(5, 2, low=-1), 8000).numpy()


def serialized(value):
    return tf.io.serialize_tensor(value).numpy()


CASES = [
    *(case("EncodeBase64", ["", "a", "ab", b"\xfb\xff\xfe"], pad=pad) for pad in (False, True)),
    case("DecodeBase64", ["", "YQ", "YQ==", "YWI=", "YR", "a-_b"]),
    *(case("DecodeBase64", bad) for bad in ("YQ=", "Y", "a+/b", "YQ==YQ==", "YQ\n", "====", "Y===", "é")),
    *(
        case("DecodeCompressed", [compress(b"abc"), compress(LONG)], compression_type=name)
        for name, compress in COMPRESSORS.items()
    ),
    *(case("DecodeCompressed", "junk", compression_type=name) for name in (*COMPRESSORS, "", "RAR")),
    case(
        "DecodeCompressed",
        [b"", zlib.compress(b"abc")[:-3], zlib.compress(b"a") + b"x"],
        compression_type="ZLIB",
    ),
    case("DecodeCompressed", [gzip.compress(b"abc") * 2, gzip.compress(b"")], compression_type="GZIP"),
    *(
        case("DecodeRaw", RAW, out_type=dtype, little_endian=little)
        for dtype in (*RAW_TYPES, "float16", "complex64", "complex128")
        for little in (True, False)
    ),
    case("DecodeRaw", [b"\0\1"], out_type="bool"),
    *(case("DecodeRaw", items, out_type="int16") for items in (["", ""], ["abc"], ["ab", "abcd"])),
    *(
        case("DecodePaddedRaw", [b"abc", RAW[0], b""], 8, out_type=dtype, little_endian=little)
        for dtype in RAW_TYPES
        for little in (True, False)
    ),
    *(case("DecodePaddedRaw", RAW, size, out_type="int32") for size in (0, 6)),
    *(case("SerializeTensor", value) for value in TENSORS),
    *(case("ParseTensor", serialized(value), out_type=tf.constant(value).dtype) for value in TENSORS),
    *(case("ParseTensor", item, out_type="int32") for item in (serialized(1.0), b"\xff", b"")),
    case("DecodeWav", WAV),
    *(case("DecodeWav", WAV, desired_channels=c, desired_samples=s) for c, s in [(1, 3), (3, 8), (2, 0)]),
    *(
        case("DecodeWav", bad)
        for bad in (b"", WAV[:30], WAV[:-2], b"RIFX" + WAV[4:], WAV[:34] + b"\x08" + WAV[35:])
    ),
    case("EncodeWav", normal(6, 2), 16000),
    case("EncodeWav", np.float32([[0.5], [1.5], [-2.5]]) / 32768, 1),
    case("EncodeWav", normal(2, 1), 0),
    case("EncodeWav", normal(2, 0), 8000),
]
test_matches_tensorflow = against_tensorflow(CASES)


@pytest.mark.parametrize("name", COMPRESSORS)
def test_decompression_is_bounded_over_the_whole_tensor(name, monkeypatch):
    monkeypatch.setattr(string_arrays, "MAX_OUTPUT_BYTES", len(LONG))
    packed = COMPRESSORS[name](LONG)
    assert run(case("DecodeCompressed", packed, compression_type=name)) == [LONG]
    twice = case("DecodeCompressed", [packed, packed], compression_type=name)
    assert code_of(lambda: run(twice)) is StatusCode.RESOURCE_EXHAUSTED
