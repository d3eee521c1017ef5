"""The fused GRU step of `tf.contrib.rnn`, in which the reset gate applies before the product."""

from fnmesh_worker.kernels.recurrent.steps import Arrays, require_rank, require_shapes, sigmoid
from fnmesh_worker.kernels.registry import FORMS, Array, Xp, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx.values import Value, require_equal


def _check(x: Array, h_prev: Array, w_ru: Array, w_c: Array, b_ru: Array, b_c: Array) -> None:
    require_rank(2, x=x, h_prev=h_prev)
    (batch, features), units = x.shape, h_prev.shape[1]
    require_shapes([batch, units], h_prev=h_prev)
    require_shapes([features + units, 2 * units], w_ru=w_ru)
    require_shapes([features + units, units], w_c=w_c)
    require_shapes([2 * units], b_ru=b_ru)
    require_shapes([units], b_c=b_c)


@kernel("GRUBlockCell", costly=True)
def cell(xp: Xp, x: Array, h_prev: Array, w_ru: Array, w_c: Array, b_ru: Array, b_c: Array) -> Arrays:
    _check(x, h_prev, w_ru, w_c, b_ru, b_c)
    r, u = xp.split(sigmoid(xp, xp.concatenate([x, h_prev], 1) @ w_ru + b_ru), 2, 1)
    c = xp.tanh(xp.concatenate([x, h_prev * r], 1) @ w_c + b_c)
    return r, u, c, u * (h_prev - c) + c


@onnx_form("GRUBlockCell")
def cell_form(x: Value, h_prev: Value, w_ru: Value, w_c: Value, b_ru: Value, b_c: Value) -> Arrays:
    (batch, features), (units,) = x.shape, b_c.shape
    require_equal(h_prev.shape, [batch, units])
    require_equal(w_ru.shape, [features + units, 2 * units])
    require_equal(w_c.shape, [features + units, units])
    require_equal(b_ru.shape, [2 * units])
    gates = FORMS["Sigmoid"](ox.matmul(ox.concat([x, h_prev], 1), w_ru) + b_ru)
    r, u = (ox.sliced(gates, 1, at * units, (at + 1) * units, length=units) for at in range(2))
    c = FORMS["Tanh"](ox.matmul(ox.concat([x, h_prev * r], 1), w_c) + b_c)
    return r, u, c, u * (h_prev - c) + c


@kernel("GRUBlockCellGrad", costly=True)
def cell_gradient(
    xp: Xp, x: Array, h_prev: Array, w_ru: Array, w_c: Array, b_ru: Array, b_c: Array,
    r: Array, u: Array, c: Array, d_h: Array,
) -> Arrays:  # fmt: skip
    _check(x, h_prev, w_ru, w_c, b_ru, b_c)
    require_shapes(h_prev.shape, r=r, u=u, c=c, d_h=d_h)
    of_candidate = d_h * (1 - u) * (1 - c * c)
    by_candidate, of_reset_state = xp.split(of_candidate @ w_c.T, [x.shape[1]], 1)
    of_gates = xp.concatenate([of_reset_state * h_prev * r * (1 - r), d_h * (h_prev - c) * u * (1 - u)], 1)
    by_gates, of_state = xp.split(of_gates @ w_ru.T, [x.shape[1]], 1)
    return by_gates + by_candidate, of_state + of_reset_state * r + d_h * u, of_candidate, of_gates
