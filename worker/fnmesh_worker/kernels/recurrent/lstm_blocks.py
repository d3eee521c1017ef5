"""The fused LSTM of `tf.contrib.rnn`, for one step and for a sequence, and its gradient ops.

TensorFlow's names are kept: `i`, `f` and `o` are the gates, `cs` is the cell's state, `ci` and `co` are its
input and output after tanh, and `wci`, `wcf` and `wco` are the peepholes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from fnmesh_worker.kernels import checks
from fnmesh_worker.kernels.numerics import widened
from fnmesh_worker.kernels.recurrent.steps import (
    Arrays,
    flat_steps,
    join_gates,
    project,
    require_rank,
    require_shapes,
    scan,
    sigmoid,
    split_gates,
)
from fnmesh_worker.kernels.registry import FORMS, Array, Xp, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx.values import Value, elementwise, require, require_equal

_ORDER, _ORDER_OF_V2 = "icfo", "ifco"


class _Arithmetic(NamedTuple):
    """The functions of a step, on arrays or on symbolic tensors."""

    sigmoid: Callable[[Any], Any]
    tanh: Callable[[Any], Any]
    clip: Callable[[Any, float], Any]


def _on_arrays(xp: Xp) -> _Arithmetic:
    return _Arithmetic(lambda x: sigmoid(xp, x), xp.tanh, lambda x, bound: xp.clip(x, -bound, bound))


_ON_VALUES = _Arithmetic(
    lambda x: FORMS["Sigmoid"](x),
    lambda x: FORMS["Tanh"](x),
    lambda x, bound: elementwise("Max", elementwise("Min", x, bound), -bound),
)


def _step(
    on: _Arithmetic,
    gates: dict[str, Any],
    cs_prev: Any,
    peepholes: Arrays,
    forget_bias: float,
    cell_clip: float,
) -> Arrays:
    i, f, o = gates["i"], gates["f"] + forget_bias, gates["o"]
    if peepholes:
        i, f = i + cs_prev * peepholes[0], f + cs_prev * peepholes[1]
    i, f, ci = on.sigmoid(i), on.sigmoid(f), on.tanh(gates["c"])
    cs = i * ci + f * cs_prev
    if cell_clip > 0:
        cs = on.clip(cs, cell_clip)
    o, co = on.sigmoid(o + cs * peepholes[2] if peepholes else o), on.tanh(cs)
    return i, cs, f, o, ci, co, o * co


def _step_back(xp: Xp, order: str, saved: Arrays, peepholes: Arrays, of_cs: Array, of_h: Array) -> Arrays:
    """Returns the gradients of the previous cell state and of the gates. TensorFlow's ignore clipping."""
    cs_prev, i, f, o, ci, co = saved
    of_o = o * (1 - o) * of_h * co
    of_cs = (1 - co * co) * of_h * o + of_cs
    if peepholes:
        of_cs = of_cs + of_o * peepholes[2]
    of_i, of_f = i * (1 - i) * of_cs * ci, f * (1 - f) * of_cs * cs_prev
    of_previous = of_cs * f
    if peepholes:
        of_previous = of_previous + of_i * peepholes[0] + of_f * peepholes[1]
    return of_previous, join_gates(xp, order, i=of_i, c=(1 - ci * ci) * of_cs * i, f=of_f, o=of_o)


def _peephole_gradients(xp: Xp, gates: dict[str, Array], cs_prev: Array, cs: Array, are_used: bool) -> Arrays:
    if not are_used:
        return (xp.zeros(cs.shape[-1], cs.dtype),) * 3
    axes = tuple(range(cs.ndim - 1))
    return tuple((gates[name] * state).sum(axes) for name, state in zip("ifo", (cs_prev, cs_prev, cs)))


def _check(rank: int, x: Array, cs_prev: Array, h_prev: Array, w: Array, peepholes: Arrays, b: Array) -> None:
    require_rank(rank, x=x)
    require_rank(2, cs_prev=cs_prev)
    (batch, features), units = x.shape[-2:], cs_prev.shape[1]
    require_shapes([batch, units], cs_prev=cs_prev, h_prev=h_prev)
    require_shapes([features + units, 4 * units], w=w)
    require_shapes([units], **dict(zip(("wci", "wcf", "wco"), peepholes)))
    require_shapes([4 * units], b=b)


def _live_steps(xp: Xp, seq_len_max: Array, steps: int) -> Array:
    require_rank(0, seq_len_max=seq_len_max)
    checks.require_in_range(seq_len_max, steps + 1, "seq_len_max")
    return (xp.arange(steps) < seq_len_max)[:, None, None]


@kernel("LSTMBlockCell", costly=True)
def cell(
    xp: Xp, x: Array, cs_prev: Array, h_prev: Array, w: Array, wci: Array, wcf: Array, wco: Array, b: Array,
    *, forget_bias: float, cell_clip: float, use_peephole: bool,
) -> Arrays:  # fmt: skip
    _check(2, x, cs_prev, h_prev, w, (wci, wcf, wco) * use_peephole, b)
    checks.require(cs_prev.size > 0, "cs_prev is empty; give the cell at least one row and one unit")
    x, cs_prev, h_prev, w, b, *peepholes = map(widened, (x, cs_prev, h_prev, w, b, wci, wcf, wco))
    gates = split_gates(xp.concatenate([x, h_prev], 1) @ w + b, _ORDER)
    return _step(_on_arrays(xp), gates, cs_prev, tuple(peepholes) * use_peephole, forget_bias, cell_clip)


@onnx_form("LSTMBlockCell")
def cell_form(
    x: Value, cs_prev: Value, h_prev: Value, w: Value, wci: Value, wcf: Value, wco: Value, b: Value,
    *, forget_bias: float, cell_clip: float, use_peephole: bool,
) -> Arrays:  # fmt: skip
    require(wci.ndim == 1)
    (batch, features), units = x.shape, wci.shape[0]
    for state in (cs_prev, h_prev):
        require_equal(state.shape, [batch, units])
    require_equal([*w.shape, *b.shape], [features + units, 4 * units, 4 * units])
    require(w.ndim == 2)
    require(batch * units >= 1)
    for peephole in (wcf, wco):
        require_equal(peephole.shape, [units])
    total = ox.matmul(ox.concat([x, h_prev], 1), w) + b
    gates = {
        name: ox.sliced(total, 1, at * units, (at + 1) * units, length=units)
        for at, name in enumerate(_ORDER)
    }
    return _step(_ON_VALUES, gates, cs_prev, (wci, wcf, wco) * use_peephole, forget_bias, cell_clip)


@kernel("LSTMBlockCellGrad", costly=True)
def cell_gradient(
    xp: Xp, x: Array, cs_prev: Array, h_prev: Array, w: Array, wci: Array, wcf: Array, wco: Array, b: Array,
    i: Array, cs: Array, f: Array, o: Array, ci: Array, co: Array, cs_grad: Array, h_grad: Array,
    *, use_peephole: bool,
) -> Arrays:  # fmt: skip
    _check(2, x, cs_prev, h_prev, w, (wci, wcf, wco) * use_peephole, b)
    require_shapes(cs_prev.shape, i=i, cs=cs, f=f, o=o, ci=ci, co=co, cs_grad=cs_grad, h_grad=h_grad)
    saved, peepholes = (tuple(map(widened, group)) for group in ((cs_prev, i, f, o, ci, co), (wci, wcf, wco)))
    of_previous, gates = _step_back(
        xp, _ORDER, saved, peepholes * use_peephole, widened(cs_grad), widened(h_grad)
    )
    return (
        of_previous,
        gates,
        *_peephole_gradients(xp, split_gates(gates, _ORDER), saved[0], widened(cs), use_peephole),
    )


def _declare_sequence(op: str, gradient_op: str, order: str) -> None:
    @kernel(op, costly=True)
    def sequence(
        xp: Xp, seq_len_max: Array, x: Array, cs_prev: Array, h_prev: Array, w: Array,
        wci: Array, wcf: Array, wco: Array, b: Array,
        *, cell_clip: float, use_peephole: bool, forget_bias: float = 0,
    ) -> Arrays:  # fmt: skip
        _check(3, x, cs_prev, h_prev, w, (wci, wcf, wco) * use_peephole, b)
        x, cs_prev, h_prev, w, b, *peepholes = map(widened, (x, cs_prev, h_prev, w, b, wci, wcf, wco))
        live, features, arithmetic = _live_steps(xp, seq_len_max, len(x)), x.shape[2], _on_arrays(xp)

        def step(state: Arrays, rows: Arrays) -> tuple[Arrays, Arrays]:
            gates = split_gates(rows[0] + state[1] @ w[features:], order)
            results = _step(
                arithmetic, gates, state[0], tuple(peepholes) * use_peephole, forget_bias, cell_clip
            )
            return (results[1], results[6]), results

        by_input = project(xp.where(live, x, 0), w[:features]) + b
        return tuple(xp.where(live, y, 0) for y in scan(xp, step, (cs_prev, h_prev), (by_input,))[1])

    @kernel(gradient_op, costly=True)
    def gradient(
        xp: Xp, seq_len_max: Array, x: Array, cs_prev: Array, h_prev: Array, w: Array,
        wci: Array, wcf: Array, wco: Array, b: Array,
        i: Array, cs: Array, f: Array, o: Array, ci: Array, co: Array, h: Array,
        cs_grad: Array, h_grad: Array, *, use_peephole: bool,
    ) -> Arrays:  # fmt: skip
        _check(3, x, cs_prev, h_prev, w, (wci, wcf, wco) * use_peephole, b)
        given = {
            "i": i,
            "cs": cs,
            "f": f,
            "o": o,
            "ci": ci,
            "co": co,
            "h": h,
            "cs_grad": cs_grad,
            "h_grad": h_grad,
        }
        require_shapes([len(x), *cs_prev.shape], **given)
        live, features = _live_steps(xp, seq_len_max, len(x)), x.shape[2]
        cs_prev, h_prev, w, *peepholes = map(widened, (cs_prev, h_prev, w, wci, wcf, wco))

        def masked(y: Array) -> Array:
            return xp.where(live, widened(y), 0)

        def before_each_step(first: Array, after: Array) -> Array:
            return masked(xp.concatenate([first[None], after])[:-1])

        def step(grads: Arrays, rows: Arrays) -> tuple[Arrays, Arrays]:
            of_cs, of_h = (later + own for later, own in zip(grads, rows))
            of_previous, gates = _step_back(xp, order, rows[2:], tuple(peepholes) * use_peephole, of_cs, of_h)
            return (of_previous, gates @ w[features:].T), (gates,)

        x, i, cs, f, o, ci, co, h, cs_grad, h_grad = map(masked, (x, *given.values()))
        old_cs, old_h = before_each_step(cs_prev, cs), before_each_step(h_prev, h)
        zeros = (xp.zeros_like(cs_prev),) * 2
        of_states, (gates,) = scan(xp, step, zeros, (cs_grad, h_grad, old_cs, i, f, o, ci, co), reverse=True)
        return (
            project(gates, w[:features].T),
            *of_states,
            flat_steps(xp.concatenate([x, old_h], 2)).T @ flat_steps(gates),
            *_peephole_gradients(xp, split_gates(gates, order), old_cs, cs, use_peephole),
            gates.sum((0, 1)),
        )


_declare_sequence("BlockLSTM", "BlockLSTMGrad", _ORDER)
_declare_sequence("BlockLSTMV2", "BlockLSTMGradV2", _ORDER_OF_V2)
