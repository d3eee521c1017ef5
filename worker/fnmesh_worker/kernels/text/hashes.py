"""Hashes of strings, bit for bit TensorFlow's: trained models depend on the buckets."""

import math
import struct
from collections.abc import Callable, Iterable, Sequence

import farmhash
import numpy as np
from siphash24 import siphash24  # type: ignore[import-not-found, unused-ignore]

from fnmesh_protos.dtypes import STRING
from fnmesh_protos.errors import invalid
from fnmesh_protos.murmur import MASK64, MULTIPLIER, murmur64
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.text import string_arrays

Hash = Callable[[bytes], int]

fingerprint64: Hash = farmhash.fingerprint64

# NumPy would convert a plain number to an array at every use.
_MULTIPLIER, _SHIFT = np.array(MULTIPLIER, np.uint64), np.array(47, np.uint64)


def keyed_hash(key: Sequence[int]) -> Hash:
    require(len(key) == 2, f"the key of a strong hash has {len(key)} numbers; it must have 2")
    packed = struct.pack("<2q", *key)
    return lambda item: int(siphash24(item, key=packed).intdigest()) & MASK64


def hash_all(function: Hash, items: Iterable[bytes]) -> Tensor:
    return np.fromiter(map(function, items), np.uint64)


def chain_fingerprints(first: Tensor, second: Tensor) -> Tensor:
    """Computes TensorFlow's FingerprintCat64, over uint64 vectors."""
    combined = (first ^ _MULTIPLIER ^ _mix(second * _MULTIPLIER) * _MULTIPLIER) * _MULTIPLIER
    return _mix(_mix(combined) * _MULTIPLIER)


def _mix(words: Tensor) -> Tensor:
    mixed: Tensor = words ^ words >> _SHIFT
    return mixed


def _buckets(function: Hash, x: Tensor, num_buckets: int) -> Tensor:
    return (hash_all(function, x.ravel().tolist()) % num_buckets).reshape(x.shape)


@host_kernel("StringToHashBucket")
def hash_bucket(x: Tensor, *, num_buckets: int) -> Tensor:
    return _buckets(murmur64, x, num_buckets)


@host_kernel("StringToHashBucketFast")
def hash_bucket_fast(x: Tensor, *, num_buckets: int) -> Tensor:
    return _buckets(fingerprint64, x, num_buckets)


@host_kernel("StringToHashBucketStrong")
def hash_bucket_strong(x: Tensor, *, num_buckets: int, key: Sequence[int]) -> Tensor:
    return _buckets(keyed_hash(key), x, num_buckets)


@host_kernel("Fingerprint")
def fingerprint(data: Tensor, method: Tensor) -> Tensor:
    if (name := string_arrays.scalar(method, "method")) != b"farmhash64":
        raise invalid(f"the method is {string_arrays.show(name)}; the only one is 'farmhash64'")
    require(data.ndim > 0, "the data is a scalar; give it a batch dimension")
    rows = data.reshape(len(data), math.prod(data.shape[1:]))
    if data.dtype == STRING:
        rows = hash_all(fingerprint64, rows.flat).reshape(rows.shape)
    # A row of one string is not hashed a second time.
    if data.dtype != STRING or rows.shape[1] != 1:
        rows = hash_all(fingerprint64, (row.tobytes() for row in rows))
    return rows.view(np.uint8).reshape(len(data), 8)
