"""Random permutations."""

import math
from typing import cast

import numpy as np

from fnmesh_graph import support
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.random.distributions import keyed_stream
from fnmesh_worker.kernels.random.philox import Stream
from fnmesh_worker.kernels.random.sequences import SEEDS, SeededSequence, next_stream
from fnmesh_worker.kernels.registry import Array, Xp, host_kernel, kernel

_LEAST_BLOCK_BITS = 16
# Below this size, a walk back into the range is so long that tabulating the whole cipher is quicker.
_LEAST_WALKED_RANGE = 4096
_SIMON_CONSTANTS = 0x7369F885192C0EF5


@kernel("RandomShuffle", ignores=SEEDS)
def shuffle(xp: Xp, value: Array, *, sequence: SeededSequence | None = None) -> Array:
    if value.size <= 1:
        return value
    stream = next_stream(xp, sequence, -(-(len(value) - 1) // 4))
    if sequence is not None:
        return _swapped(stream, value)
    return value[xp.argsort(stream.bits((len(value),), np.dtype(np.uint64)))]


@host_kernel("StatelessShuffle")
def stateless_shuffle(value: Tensor, key: Tensor, counter: Tensor, alg: Tensor) -> Tensor:
    support.check_algorithm(alg)
    stream = cast(Stream, keyed_stream(np, key, counter, alg))
    return value if value.size <= 1 else _swapped(stream, value)


def _swapped(stream: Stream, value: Tensor) -> Tensor:
    """Shuffles rows one swap at a time, as TensorFlow does."""
    order = list(range(len(value)))
    distances = stream.bits((len(value),), np.dtype(np.uint32)) % np.arange(len(value), 0, -1)
    for i, distance in enumerate(distances.tolist()):
        order[i], order[i + distance] = order[i + distance], order[i]
    return value[order]


@host_kernel("RandomIndexShuffle")
def index_shuffle(index: Tensor, seed: Tensor, max_index: Tensor, *, rounds: int) -> Tensor:
    if not 4 <= rounds <= 1000 or rounds % 2:
        raise invalid(f"rounds must be an even number from 4 to 1000, not {rounds}")
    shapes = {index.shape, seed.shape[:-1], max_index.shape} - {()}
    shape = max(shapes, default=())
    if seed.shape[-1:] != (3,) or len(shapes) > 1 or len(shape) > 1:
        raise invalid(
            "index, seed and max_index must have shapes [], [3] and [], or [n], [n, 3] and [n], "
            f"not {list(index.shape)}, {list(seed.shape)} and {list(max_index.shape)}"
        )
    require((index >= 0) & (index <= max_index), "index must be in [0, max_index]")
    indices = np.broadcast_to(index, shape).ravel().astype(np.uint64)
    if seed.ndim == 1 and not max_index.ndim:
        return _permute(indices, seed.tolist(), int(max_index), rounds).reshape(shape)
    each = zip(indices[:, None], np.broadcast_to(seed, (*shape, 3)), np.broadcast_to(max_index, shape))
    return np.array([_permute(one, key.tolist(), int(last), rounds)[0] for one, key, last in each], np.uint64)


def _permute(indices: Tensor, seed: list[int], last: int, rounds: int) -> Tensor:
    """Enciphers each index again and again, until it falls in [0, last] once more."""
    word_bits = (max(math.ceil(math.log2(max(last, 1))), _LEAST_BLOCK_BITS) + 1) // 2
    cipher = _Simon(word_bits, seed, rounds)
    if last < _LEAST_WALKED_RANGE:
        successors = cipher.encipher(np.arange(1 << _LEAST_BLOCK_BITS))
        while (successors[indices] > last).any():
            successors = np.where(successors > last, successors[successors], successors)
        return successors.take(indices)
    indices = cipher.encipher(indices)
    while len(outside := np.flatnonzero(indices > last)):
        indices[outside] = cipher.encipher(indices[outside])
    return indices


class _Simon:
    """The Simon block cipher with a key of three words, for words of any size from 8 to 32 bits."""

    def __init__(self, word_bits: int, seed: list[int], rounds: int) -> None:
        self._bits, self._mask = word_bits, (1 << word_bits) - 1
        self._keys = keys = [word & self._mask for word in seed]
        for i in range(rounds - 3):
            constant = (self._mask - 3) | ((_SIMON_CONSTANTS & self._mask) >> i & 1)
            keys.append(constant ^ keys[-3] ^ self._rotate(keys[-1], -3) ^ self._rotate(keys[-1], -4))

    def _rotate(self, word: Array, left: int) -> Array:
        return (word << left % self._bits | word >> -left % self._bits) & self._mask

    def encipher(self, blocks: Tensor) -> Tensor:
        left, right = blocks >> self._bits & self._mask, blocks & self._mask
        for key in self._keys:
            mixed = self._rotate(right, 1) & self._rotate(right, 8) ^ self._rotate(right, 2)
            left, right = right, left ^ mixed ^ key
        return left << self._bits | right
