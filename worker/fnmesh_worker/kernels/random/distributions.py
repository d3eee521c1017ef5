"""Random numbers. Each distribution has ops that differ only in where their stream comes from.

A seed, a key and counter, a generator's variable, or a node's own sequence gives TensorFlow's own numbers.
"""

import math
from collections.abc import Callable
from typing import cast

import jax
import numpy as np

from fnmesh_graph import support
from fnmesh_protos.dtypes import DType
from fnmesh_protos.errors import invalid
from fnmesh_protos.tensors import Tensor
from fnmesh_worker.kernels.random import rejection
from fnmesh_worker.kernels.random.philox import FLOAT64, Stream, per_block
from fnmesh_worker.kernels.random.sequences import BLOCKS_PER_OUTPUT, SEEDS, SeededSequence, next_stream
from fnmesh_worker.kernels.random.threefry import ThreeFry
from fnmesh_worker.kernels.registry import Array, Static, Xp, host_kernel, kernel, onnx_form, xla_kernel
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx.host_calls import call_on_host
from fnmesh_worker.onnx.values import Value

_PHILOX, _THREEFRY, _AUTO_SELECT = 1, 2, 3
_MAX_TRIES = 1000  # of TensorFlow's sampler for a truncated normal
_WRITES = ("resource",)


def _dims(shape: Tensor) -> tuple[int, ...]:
    if shape.ndim != 1 or (shape < 0).any():
        raise invalid(f"shape must be a vector of sizes that are not negative, not {shape.tolist()}")
    return tuple(shape.tolist())


def _size(shape: Tensor) -> int:
    return math.prod(_dims(shape))


def _is_threefry(alg: Tensor) -> bool:
    if alg.ndim:
        raise invalid(f"the algorithm must be a scalar, not of shape {list(alg.shape)}")
    if alg not in (_PHILOX, _THREEFRY, _AUTO_SELECT):
        raise invalid(f"unsupported algorithm id {alg}; Philox is 1, and ThreeFry is 2")
    return bool(alg == _THREEFRY)


def keyed_stream(xp: Xp, key: Array, counter: Array, alg: Tensor) -> Stream | ThreeFry:
    words = 1 if _is_threefry(alg) else 2
    if key.shape != (1,) or counter.ndim != 1 or len(counter) < words:
        raise invalid(
            f"key and counter must have shapes [1] and [{words}], not {key.shape} and {counter.shape}"
        )
    return ThreeFry(xp, key[0], counter[0]) if words == 1 else Stream(xp, key[0], counter[0], counter[1])


def _state_words(state: Array, count: int) -> Array:
    if state.dtype != np.int64 or state.ndim != 1 or len(state) < count:
        raise invalid(
            f"a generator's state must be {count} int64 values, not {state.dtype}{list(state.shape)}"
        )
    return state[:count].astype(np.uint64)


def _reserve(xp: Xp, state: Array, outputs: Array) -> tuple[Stream, Array]:
    """Returns a Philox generator's stream, and its state once it has given so many numbers."""
    low, high, key = _state_words(state, 3)
    stream = Stream(xp, key, low, high)
    counter = stream.counter_after(xp.asarray(outputs).astype(np.uint64) * BLOCKS_PER_OUTPUT)
    return stream, xp.concatenate([xp.stack(counter).astype(np.int64), state[2:]])


def _generate(
    xp: Xp, state: Array, alg: Tensor, outputs: int, draw: Callable[[Stream | ThreeFry], Array]
) -> tuple[Array, Array]:
    """Returns some numbers from a generator, and its state after them."""
    if not _is_threefry(alg):
        stream, after = _reserve(xp, state, outputs)
        return draw(stream), after
    counter, key = _state_words(state, 2)
    drawn = draw(generator := ThreeFry(xp, key, counter))
    return drawn, xp.concatenate([generator.counter.astype(np.int64)[None], state[1:]])


@kernel("StatelessRandomGetAlg")
def get_alg(xp: Xp) -> int:
    return _PHILOX


@kernel("StatelessRandomGetKeyCounter")
def get_key_counter(xp: Xp, seed: Array) -> tuple[Array, Array]:
    stream = Stream.from_seed(xp, seed)
    return stream.key[None], xp.stack([stream.low, stream.high])


@onnx_form("StatelessRandomGetKeyCounter")
def get_key_counter_form(seed: Value) -> list[Value]:
    word = np.dtype(np.uint64)
    return call_on_host(lambda given: get_key_counter(np, given), [seed], [(word, [1]), (word, [2])])


@kernel("StatelessRandomGetKeyCounterAlg")
def get_key_counter_alg(xp: Xp, seed: Array) -> tuple[Array, Array, int]:
    return *get_key_counter(xp, seed), _PHILOX


@kernel("RngReadAndSkip", writes=_WRITES)
def read_and_skip(xp: Xp, state: Array, alg: Static, delta: Array) -> tuple[Array, Array]:
    if delta.ndim:
        raise invalid(f"delta must be a scalar, not of shape {list(delta.shape)}")
    if not _is_threefry(alg):
        return state[:3], _reserve(xp, state, delta)[1]
    counter = _state_words(state, 2)[:1] + delta.astype(np.uint64) * BLOCKS_PER_OUTPUT
    # The result has room for the longer state of Philox.
    return xp.pad(state[:2], (0, 1)), xp.concatenate([counter.astype(np.int64), state[1:]])


@kernel("RngSkip", writes=_WRITES)
def skip(xp: Xp, state: Array, alg: Static, delta: Array) -> Array:
    return read_and_skip(xp, state, alg, delta)[1]


def _declare(method: str, *, seeded: str, keyed: str, generated: str, stateful: str) -> None:
    """Declares the four ops of a distribution that has no parameters, given the streams' method for it."""

    def fill(stream: Stream | ThreeFry, shape: Tensor, dtype: DType) -> Array:
        return getattr(stream, method)(_dims(shape), dtype)

    @kernel(seeded)
    def from_seed(xp: Xp, shape: Static, seed: Array, *, dtype: DType) -> Array:
        return fill(Stream.from_seed(xp, seed), shape, dtype)

    @kernel(keyed)
    def from_key(xp: Xp, shape: Static, key: Array, counter: Array, alg: Static, *, dtype: DType) -> Array:
        return fill(keyed_stream(xp, key, counter, alg), shape, dtype)

    @kernel(generated, writes=_WRITES)
    def from_generator(xp: Xp, state: Array, alg: Static, shape: Static, *, dtype: DType) -> Array:
        return _generate(xp, state, alg, _size(shape), lambda stream: fill(stream, shape, dtype))

    @kernel(stateful, ignores=SEEDS)
    def from_sequence(
        xp: Xp, shape: Static, *, dtype: DType, sequence: SeededSequence | None = None
    ) -> Array:
        return fill(next_stream(xp, sequence, _size(shape) * BLOCKS_PER_OUTPUT), shape, dtype)

    for op, function in ((seeded, from_seed), (keyed, from_key), (stateful, from_sequence)):
        onnx_form(op)(_drawn_on_host(function))


def _drawn_on_host(function: Callable[..., Array]) -> Callable[..., Value]:
    """Makes the form of a random op. ONNX has no Philox, so the form has the kernel draw the numbers."""

    def form(shape: Value, *stream: Value, dtype: DType) -> Value:
        def draw(*inputs: Tensor) -> list[Tensor]:
            return [function(np, *inputs, dtype=dtype)]

        return call_on_host(draw, [shape, *stream], [(dtype, ox.integers(shape))])[0]

    return form


_declare(
    "uniform",
    seeded="StatelessRandomUniform",
    keyed="StatelessRandomUniformV2",
    generated="StatefulUniform",
    stateful="RandomUniform",
)
_declare(
    "normal",
    seeded="StatelessRandomNormal",
    keyed="StatelessRandomNormalV2",
    generated="StatefulStandardNormalV2",
    stateful="RandomStandardNormal",
)
_declare(
    "truncated_normal",
    seeded="StatelessTruncatedNormal",
    keyed="StatelessTruncatedNormalV2",
    generated="StatefulTruncatedNormal",
    stateful="TruncatedNormal",
)
_declare(
    "bits",
    seeded="StatelessRandomUniformFullInt",
    keyed="StatelessRandomUniformFullIntV2",
    generated="StatefulUniformFullInt",
    stateful="NonDeterministicInts",
)


def _integers(stream: Stream | ThreeFry, shape: Tensor, minval: Array, maxval: Array) -> Array:
    return stream.integers(_dims(shape), minval, maxval)


@kernel("StatelessRandomUniformInt")
def integers_from_seed(xp: Xp, shape: Static, seed: Array, minval: Array, maxval: Array) -> Array:
    return _integers(Stream.from_seed(xp, seed), shape, minval, maxval)


@kernel("StatelessRandomUniformIntV2")
def integers_from_key(
    xp: Xp, shape: Static, key: Array, counter: Array, alg: Static, minval: Array, maxval: Array
) -> Array:
    return _integers(keyed_stream(xp, key, counter, alg), shape, minval, maxval)


@kernel("StatefulUniformInt", writes=_WRITES)
def integers_from_generator(
    xp: Xp, state: Array, alg: Static, shape: Static, minval: Array, maxval: Array
) -> tuple[Array, Array]:
    return _generate(xp, state, alg, _size(shape), lambda stream: _integers(stream, shape, minval, maxval))


@kernel("RandomUniformInt", ignores=SEEDS)
def integers_from_sequence(
    xp: Xp, shape: Static, minval: Array, maxval: Array, *, sequence: SeededSequence | None = None
) -> Array:
    return _integers(next_stream(xp, sequence, _size(shape) * BLOCKS_PER_OUTPUT), shape, minval, maxval)


@kernel("XlaRngBitGenerator")
def bit_generator(xp: Xp, alg: Static, state: Array, shape: Static, *, dtype: DType) -> tuple[Array, Array]:
    """Returns the next state and some bits. A state is a key, and then a counter of one word or two."""
    if state.shape != (2,) and (state.shape != (3,) or _is_threefry(alg)):
        raise invalid(
            f"initial_state must have 2 elements, or 3 for Philox, but has shape {list(state.shape)}"
        )
    if _is_threefry(alg):
        generator = ThreeFry(xp, state[0], state[1])
        bits = generator.bits(_dims(shape), dtype)
        return xp.stack([state[0], generator.counter]), bits
    # With one word of counter, XLA takes the key for the other.
    stream, wide = (
        Stream(xp, state[0], state[1], state[2 % len(state)]),
        np.dtype(f"u{max(4, dtype.itemsize)}"),
    )
    counter = stream.counter_after(xp.uint64(-(-_size(shape) // per_block(wide))))
    return xp.stack([state[0], *counter][: len(state)]), stream.bits(_dims(shape), wide)


def _categorical(stream: Stream, logits: Array, num_samples: Tensor) -> Array:
    if logits.ndim != 2 or not logits.shape[1]:
        raise invalid(f"logits must be a matrix with at least one class, not of shape {list(logits.shape)}")
    if num_samples.ndim or num_samples < 0:
        raise invalid(f"num_samples must be a scalar that is not negative, not {num_samples.tolist()}")
    xp, (rows, classes), samples = stream.xp, logits.shape, int(num_samples)
    finite = xp.isfinite(logits)
    logits = xp.where(finite, logits.astype(np.float64), -np.inf)
    totals = xp.cumsum(xp.where(finite, xp.exp(logits - logits.max(1, keepdims=True)), 0), 1)
    targets = stream.uniform((rows, samples), FLOAT64) * totals[:, -1:]
    # A binary search in all the rows at once, for the number of totals that do not exceed the target.
    found = xp.zeros((rows, samples), np.int64)
    for bit in reversed(range(classes.bit_length())):
        further = xp.minimum(found + (1 << bit), classes)
        found = xp.where(xp.take_along_axis(totals, further - 1, 1) <= targets, further, found)
    return found


@kernel("StatelessMultinomial")
def categorical_from_seed(xp: Xp, logits: Array, num_samples: Static, seed: Array) -> Array:
    return _categorical(Stream.from_seed(xp, seed), logits, num_samples)


@kernel("Multinomial", ignores=SEEDS)
def categorical_from_sequence(
    xp: Xp, logits: Array, num_samples: Static, *, sequence: SeededSequence | None = None
) -> Array:
    # TensorFlow's allowance: two outputs for each sample, in whole blocks for each row.
    outputs = math.prod(logits.shape[:1]) * 8 * -(-int(num_samples.max(initial=0)) // 4)
    return _categorical(next_stream(xp, sequence, outputs * BLOCKS_PER_OUTPUT), logits, num_samples)


@host_kernel("StatelessRandomGammaV2")
def gamma_from_seed(shape: Tensor, seed: Tensor, alpha: Tensor) -> Tensor:
    return rejection.gamma(Stream.from_seed(np, seed), _dims(shape), alpha)


@host_kernel("StatelessRandomGammaV3")
def gamma_from_key(shape: Tensor, key: Tensor, counter: Tensor, alg: Tensor, alpha: Tensor) -> Tensor:
    support.check_algorithm(alg)
    return rejection.gamma(cast(Stream, keyed_stream(np, key, counter, alg)), _dims(shape), alpha)


@host_kernel("RandomGamma", ignores=SEEDS)
def gamma_from_sequence(shape: Tensor, alpha: Tensor, *, sequence: SeededSequence | None = None) -> Tensor:
    stream = next_stream(np, sequence, _size(shape) * alpha.size * BLOCKS_PER_OUTPUT)
    return rejection.gamma(stream, _dims(shape) + alpha.shape, alpha)


@xla_kernel("RandomGammaGrad")
def gamma_grad(alpha: Array, sample: Array) -> Array:
    return jax.lax.random_gamma_grad(*jax.numpy.broadcast_arrays(alpha, sample))


@host_kernel("StatelessRandomPoisson")
def poisson_from_seed(shape: Tensor, seed: Tensor, rate: Tensor) -> Tensor:
    return rejection.poisson(Stream.from_seed(np, seed), _dims(shape), rate)


@host_kernel("RandomPoisson", "RandomPoissonV2", ignores=SEEDS)
def poisson_from_sequence(shape: Tensor, rate: Tensor, *, sequence: SeededSequence | None = None) -> Tensor:
    stream = next_stream(np, sequence, _size(shape) * rate.size * BLOCKS_PER_OUTPUT)
    return rejection.poisson(stream, _dims(shape) + rate.shape, rate)


@host_kernel("StatelessRandomBinomial")
def binomial_from_seed(shape: Tensor, seed: Tensor, counts: Tensor, probs: Tensor) -> Tensor:
    return rejection.binomial(Stream.from_seed(np, seed), _dims(shape), counts, probs)


@host_kernel("StatefulRandomBinomial", writes=_WRITES)
def binomial_from_generator(
    state: Tensor, alg: Tensor, shape: Tensor, counts: Tensor, probs: Tensor
) -> tuple[Tensor, Tensor]:
    support.check_algorithm(alg)
    # TensorFlow's allowance: 50 outputs for each sample, and for three more per set of parameters.
    outputs = 50 * (_size(shape) + 3 * np.broadcast(counts, probs).size)
    return _generate(
        np,
        state,
        alg,
        outputs,
        lambda stream: rejection.binomial(cast(Stream, stream), _dims(shape), counts, probs),
    )


@host_kernel("StatelessParameterizedTruncatedNormal")
def bounded_normal_from_seed(
    shape: Tensor, seed: Tensor, means: Tensor, stddevs: Tensor, minvals: Tensor, maxvals: Tensor
) -> Tensor:
    stream = Stream.from_seed(np, seed)
    return rejection.truncated_normal(stream, _dims(shape), means, stddevs, minvals, maxvals)


@host_kernel("ParameterizedTruncatedNormal", ignores=SEEDS)
def bounded_normal_from_sequence(
    shape: Tensor,
    means: Tensor,
    stddevs: Tensor,
    minvals: Tensor,
    maxvals: Tensor,
    *,
    sequence: SeededSequence | None = None,
) -> Tensor:
    """Draws truncated normals.

    Unlike the other samplers, this one has its parameters along the first axis.
    """
    dims, parameters = _dims(shape), (means, stddevs, minvals, maxvals)
    if not dims or any(parameter.shape not in ((), (1,), dims[:1]) for parameter in parameters):
        raise invalid(f"each parameter must be a scalar, or a vector along the first axis of {list(dims)}")
    rows = [np.broadcast_to(parameter, dims[:1]) for parameter in parameters]
    if all(parameter.size == 1 for parameter in parameters):
        rows = [parameter.reshape(()) for parameter in parameters]
    stream = next_stream(np, sequence, 2 * _MAX_TRIES * (math.prod(dims) + 3 * rows[0].size) // 4)
    return rejection.truncated_normal(stream, dims[::-1], *rows).T
