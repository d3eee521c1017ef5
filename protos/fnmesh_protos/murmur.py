"""The hash that TensorFlow calls Hash64, bit for bit."""

import struct

MASK64 = (1 << 64) - 1
MULTIPLIER = 0xC6A4A7935BD1E995
_SEED = 0xDECAFCAFFE


def murmur64(item: bytes) -> int:
    """Computes MurmurHash64A with TensorFlow's seed, which is wider than the libraries allow."""
    whole = len(item) // 8 * 8
    state = _SEED ^ (len(item) * MULTIPLIER & MASK64)
    for (word,) in struct.iter_unpack("<Q", item[:whole]):
        word = word * MULTIPLIER & MASK64
        state = (state ^ (word ^ word >> 47) * MULTIPLIER) * MULTIPLIER & MASK64
    if whole < len(item):
        state = (state ^ int.from_bytes(item[whole:], "little")) * MULTIPLIER & MASK64
    state = (state ^ state >> 47) * MULTIPLIER & MASK64
    return state ^ state >> 47


def combine(first: int, second: int) -> int:
    """Mixes two hashes, as TensorFlow's Hash64Combine does."""
    return first ^ (second + 0x9E3779B97F4A7800 + (first << 10) + (first >> 4)) & MASK64
