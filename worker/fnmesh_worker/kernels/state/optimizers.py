"""The fused optimizers. Each rule is written once, and gives the dense op and the sparse one.

A rule's parameters are those of the dense op: the variables, then the gradient among scalar settings.
It returns the variables' new values.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from fnmesh_graph import signatures
from fnmesh_graph.rewrites import fused_ops
from fnmesh_protos.errors import invalid
from fnmesh_protos.tf.tensor_pb2 import DT_RESOURCE
from fnmesh_worker.kernels.checks import require, require_in_range
from fnmesh_worker.kernels.numerics import widened
from fnmesh_worker.kernels.registry import Array, State, Xp, host_kernel, kernel, loop_kernel
from fnmesh_worker.kernels.state.id_groups import sum_repeats
from fnmesh_worker.values import rows

Values = Sequence[Array]
Rule = Callable[..., Values]
# From the variables, or the same rows of each, and their gradient, to their new values.
Step = Callable[[Values, Array], Values]
# Given the settings and the attributes, by name.
Check = Callable[..., None] | None


def _optimizer(name: str, *, check_dense: Check = None, check_sparse: Check = None) -> Callable[[Rule], Rule]:
    """Declares the ops of a rule. TensorFlow checks the settings of only some of them."""

    def declare(rule: Rule) -> Rule:
        dense_op, sparse_op = f"ResourceApply{name}", f"ResourceSparseApply{name}"
        writes = [arg.name for arg in signatures.signature(dense_op).input_arg if arg.type == DT_RESOURCE]
        signature = inspect.signature(rule)
        count, names = len(writes), list(signature.parameters)[1 + len(writes) :]

        def bind(xp: Xp, inputs: Values, attrs: dict[str, Any], check: Check) -> tuple[Step, Array]:
            settings = dict(zip(names, inputs))
            grad = settings.pop("grad")
            for setting, value in settings.items():
                if value.ndim:
                    raise invalid(f"{setting} must be a scalar, not of shape {list(value.shape)}")
            if check:
                check(**settings, **attrs)

            def step(values: Values, grad: Array) -> Values:
                updated = rule(xp, *values, grad=grad, **settings, **attrs)
                return [value.astype(grad.dtype, copy=False) for value in updated]

            return step, grad

        def dense(xp: Xp, *inputs: Array, **attrs: Any) -> Any:
            step, grad = bind(xp, inputs[count:], attrs, check_dense)
            _check_variables(writes, inputs[:count], grad.shape, grad)
            updated = step(inputs[:count], grad)
            return updated if count > 1 else updated[0]

        def sparse(xp: Xp, *inputs: Any, **attrs: Any) -> Any:
            others = list(inputs[count:])
            indices = others.pop(names.index("grad") + 1)
            step, grad = bind(xp, others, attrs, check_sparse)
            updated = _apply_to_rows(xp, step, writes, inputs[:count], grad, indices)
            return updated if count > 1 else updated[0]

        # The registry learns a kernel's inputs and attributes from its signature.
        vars(dense)["__signature__"] = signature
        kernel(dense_op, writes=writes, ignores=["use_locking"])(dense)
        if signatures.is_op(sparse_op):
            vars(sparse)["__signature__"] = _sparse_signature(signature, count)
            loop_kernel(sparse_op, writes=writes, ignores=["use_locking"])(sparse)
        return rule

    return declare


def _sparse_signature(dense: inspect.Signature, variables: int) -> inspect.Signature:
    """Returns the signature of the sparse form of a rule.

    The variables become states, and the indices follow the gradient.
    """
    parameters = []
    for position, parameter in enumerate(dense.parameters.values()):
        parameters.append(parameter.replace(annotation=State) if 0 < position <= variables else parameter)
        if parameter.name == "grad":
            parameters.append(parameter.replace(name="indices"))
    return dense.replace(parameters=parameters)


def _check_variables(names: list[str], states: Sequence[State], shape: tuple[int, ...], grad: Array) -> None:
    for name, state in zip(names, states):
        if (rows.dtype_of(state), rows.shape_of(state)) != (grad.dtype, shape):
            raise invalid(
                f"{name} is {rows.dtype_of(state)}{list(rows.shape_of(state))}, "
                f"but must be {grad.dtype}{list(shape)} to match the gradient"
            )


def _check_rows(shape: tuple[int, ...], grad: Array, indices: Array) -> None:
    if not shape or indices.ndim != 1 or grad.shape[:1] != indices.shape:
        raise invalid(
            "var must have rows, and indices must be a vector with one entry for each row of grad; "
            f"their shapes are {list(shape)}, {list(indices.shape)} and {list(grad.shape)}"
        )


def _apply_to_rows(
    xp: Xp, step: Step, names: list[str], states: Sequence[State], grad: Array, indices: Array
) -> list[State]:
    """Steps the rows at `indices`. A row that is named again takes another step, from its new value."""
    shape = rows.shape_of(states[0])
    _check_rows(shape, grad, indices)
    _check_variables(names, states, (shape[0], *grad.shape[1:]), grad)
    require_in_range(indices, shape[0])
    if not len(indices) or not shape[0]:
        return list(states)
    order = xp.argsort(indices, stable=True)
    ids, grad = indices[order], grad[order]
    is_first = xp.concatenate([xp.ones(1, bool), ids[1:] != ids[:-1]])
    if xp is np:
        ids = ids[is_first]
    before = [rows.gather(xp, state, ids) for state in states]
    after = (_step_in_rounds if xp is np else _step_in_turn)(step, before, grad, is_first)
    return [rows.assign(xp, state, ids, values) for state, values in zip(states, after)]


def _step_in_rounds(step: Step, distinct_rows: Values, grad: Array, is_first: Array) -> Values:
    """Steps every row by its first gradient, then those that have a second, and so on."""
    starts = np.flatnonzero(is_first)
    repeats = np.diff(starts, append=len(grad))
    values = [np.array(value) for value in step(distinct_rows, grad[starts])]
    active = np.arange(len(starts))
    for turn in range(1, repeats.max()):
        active = active[repeats[active] > turn]
        for value, new in zip(values, step([value[active] for value in values], grad[starts[active] + turn])):
            value[active] = new
    return values


def _step_in_turn(step: Step, gathered_rows: Values, grad: Array, is_first: Array) -> Values:
    """Returns the row after each gradient. A repeated row carries on from the one before it."""

    def visit(previous: Values, entry: tuple[Values, Array, Array]) -> tuple[Values, Values]:
        stored, row_grad, first = entry
        updated = step([jax.lax.select(first, *pair) for pair in zip(stored, previous)], row_grad)
        return updated, updated

    start: Values = [value[0] for value in gathered_rows]
    return jax.lax.scan(visit, start, (gathered_rows, grad, is_first))[1]


@host_kernel(fused_ops.ROWWISE_ADAGRAD, writes=["var", "accum"])
def rowwise_adagrad(
    var: State, accum: State, lr: Array, epsilon: Array, grad: Array, indices: Array
) -> tuple[State, State]:
    shape = rows.shape_of(var)
    _check_rows(shape, grad, indices)
    require(not lr.ndim and not epsilon.ndim, "lr and epsilon must be scalars")
    is_narrow = len(shape) == 2 and rows.shape_of(accum) != shape
    _check_variables(["var"], [var], (shape[0], *grad.shape[1:]), grad)
    _check_variables(["accum"], [accum], (shape[0], 1) if is_narrow else shape, grad)
    require_in_range(indices, shape[0])
    if not len(indices):
        return var, accum
    ids, summed = sum_repeats(indices, grad)
    squares = np.vecdot(summed, summed)[:, None] / shape[1] if is_narrow else summed * summed
    total = rows.gather(np, accum, ids) + squares
    moved = rows.gather(np, var, ids) - summed * (lr / np.sqrt(total + epsilon))
    return rows.assign(np, var, ids, moved), rows.assign(np, accum, ids, total)


@host_kernel(fused_ops.LAZY_ADAM, writes=["var", "m", "v"])
def lazy_adam(
    var: State, m: State, v: State, lr: Array, m_weight: Array, v_weight: Array, epsilon: Array,
    grad: Array, indices: Array,
) -> Values:  # fmt: skip
    shape, states = rows.shape_of(var), (var, m, v)
    _check_rows(shape, grad, indices)
    require(not (lr.ndim or m_weight.ndim or v_weight.ndim or epsilon.ndim), "the settings must be scalars")
    _check_variables(["var", "m", "v"], states, (shape[0], *grad.shape[1:]), grad)
    require_in_range(indices, shape[0])
    if not len(indices):
        return states
    ids, summed = sum_repeats(indices, grad)
    values, momentum, velocity = (widened(rows.gather(np, state, ids)) for state in states)
    momentum += (summed - momentum) * m_weight
    velocity += (summed * summed - velocity) * v_weight
    values -= lr * momentum / (np.sqrt(velocity) + epsilon)
    return [rows.assign(np, state, ids, new) for state, new in zip(states, (values, momentum, velocity))]


def _toward(average: Array, value: Array, decay: Array) -> Array:
    return average + (value - average) * (1 - decay)


def _shrink(xp: Xp, x: Array, amount: Array) -> Array:
    return xp.sign(x) * xp.maximum(abs(x) - xp.maximum(amount, 0), 0)


@_optimizer("GradientDescent")
def gradient_descent(xp: Xp, var: Array, lr: Array, grad: Array) -> Values:
    return (var - lr * grad,)


@_optimizer("ProximalGradientDescent")
def proximal_descent(xp: Xp, var: Array, lr: Array, l1: Array, l2: Array, grad: Array) -> Values:
    return (_shrink(xp, var - lr * grad, lr * xp.maximum(l1, 0)) / (1 + lr * l2),)


@_optimizer("Momentum")
def classic_momentum(
    xp: Xp, var: Array, accum: Array, lr: Array, grad: Array, momentum: Array, *, use_nesterov: bool
) -> Values:
    accum = accum * momentum + grad
    return var - lr * (grad + accum * momentum if use_nesterov else accum), accum


@_optimizer("KerasMomentum")
def keras_momentum(
    xp: Xp, var: Array, accum: Array, lr: Array, grad: Array, momentum: Array, *, use_nesterov: bool
) -> Values:
    accum = accum * momentum - lr * grad
    return var + (accum * momentum - lr * grad if use_nesterov else accum), accum


@_optimizer("AdagradV2")
def adagrad_v2(
    xp: Xp, var: Array, accum: Array, lr: Array, epsilon: Array, grad: Array, *, update_slots: bool
) -> Values:
    accum = accum + grad * grad if update_slots else accum
    return var - lr * grad / (xp.sqrt(accum) + epsilon), accum


@_optimizer("Adagrad")
def adagrad(xp: Xp, var: Array, accum: Array, lr: Array, grad: Array, *, update_slots: bool) -> Values:
    return adagrad_v2(xp, var, accum, lr, 0, grad, update_slots=update_slots)


def _check_regularized(
    lr: Array,
    l1: Array,
    l2: Array,
    l2_shrinkage: Array = 0,
    lr_power: Array = 0,
    multiply_linear_by_lr: bool = False,
) -> None:
    require(lr >= 0 if multiply_linear_by_lr else lr > 0, lambda: f"lr must be positive, not {lr}")
    require((l1 >= 0) & (l2 >= 0) & (l2_shrinkage >= 0), "l1, l2 and l2_shrinkage must not be negative")
    require(lr_power <= 0, lambda: f"lr_power must not be positive, but is {lr_power}")


@_optimizer("ProximalAdagrad", check_dense=_check_regularized, check_sparse=_check_regularized)
def proximal_adagrad(
    xp: Xp, var: Array, accum: Array, lr: Array, l1: Array, l2: Array, grad: Array
) -> Values:
    accum = accum + grad * grad
    return *proximal_descent(xp, var, lr / xp.sqrt(accum), l1, l2, grad), accum


@_optimizer("AdagradDA")
def adagrad_dual_averaging(
    xp: Xp,
    var: Array,
    total: Array,
    squares: Array,
    grad: Array,
    lr: Array,
    l1: Array,
    l2: Array,
    step: Array,
) -> Values:
    total, squares, step = total + grad, squares + grad * grad, step.astype(grad.dtype)
    return -lr * _shrink(xp, total, l1 * step) / (l2 * step * lr + xp.sqrt(squares)), total, squares


@_optimizer("Adadelta")
def adadelta(
    xp: Xp, var: Array, accum: Array, accum_update: Array, lr: Array, rho: Array, epsilon: Array, grad: Array
) -> Values:
    accum = _toward(accum, grad * grad, rho)
    update = xp.sqrt(accum_update + epsilon) / xp.sqrt(accum + epsilon) * grad
    return var - lr * update, accum, _toward(accum_update, update * update, rho)


@_optimizer("FtrlV2", check_sparse=_check_regularized)
def ftrl_v2(
    xp: Xp, var: Array, accum: Array, linear: Array, grad: Array,
    lr: Array, l1: Array, l2: Array, l2_shrinkage: Array, lr_power: Array, *, multiply_linear_by_lr: bool,
) -> Values:  # fmt: skip
    scale, divisor = (lr, 1) if multiply_linear_by_lr else (1, lr)
    new_accum = accum + grad * grad
    old_rate, new_rate = accum**-lr_power, new_accum**-lr_power
    linear = linear + (grad + 2 * l2_shrinkage * var) * scale - (new_rate - old_rate) / divisor * var
    unpenalized = (xp.sign(linear) * l1 * scale - linear) / (new_rate / divisor + 2 * l2 * scale)
    return xp.where(abs(linear) > l1 * scale, unpenalized, 0), new_accum, linear


@_optimizer("Ftrl", check_sparse=_check_regularized)
def ftrl(
    xp: Xp, var: Array, accum: Array, linear: Array, grad: Array,
    lr: Array, l1: Array, l2: Array, lr_power: Array, *, multiply_linear_by_lr: bool,
) -> Values:  # fmt: skip
    return ftrl_v2(
        xp, var, accum, linear, grad, lr, l1, l2, 0, lr_power, multiply_linear_by_lr=multiply_linear_by_lr
    )


@_optimizer("RMSProp")
def rms_prop(
    xp: Xp, var: Array, ms: Array, mom: Array,
    lr: Array, rho: Array, momentum: Array, epsilon: Array, grad: Array,
) -> Values:  # fmt: skip
    ms = _toward(ms, grad * grad, rho)
    mom = mom * momentum + lr * grad / xp.sqrt(ms + epsilon)
    return var - mom, ms, mom


@_optimizer("CenteredRMSProp")
def centered_rms_prop(
    xp: Xp, var: Array, mg: Array, ms: Array, mom: Array,
    lr: Array, rho: Array, momentum: Array, epsilon: Array, grad: Array,
) -> Values:  # fmt: skip
    mg, ms = _toward(mg, grad, rho), _toward(ms, grad * grad, rho)
    mom = mom * momentum + lr * grad / xp.sqrt(ms - mg * mg + epsilon)
    return var - mom, mg, ms, mom


@_optimizer("Adam")
def adam(
    xp: Xp, var: Array, m: Array, v: Array, beta1_power: Array, beta2_power: Array,
    lr: Array, beta1: Array, beta2: Array, epsilon: Array, grad: Array, *, use_nesterov: bool,
) -> Values:  # fmt: skip
    m, v = _toward(m, grad, beta1), _toward(v, grad * grad, beta2)
    rate = lr * xp.sqrt(1 - beta2_power) / (1 - beta1_power)
    return var - rate * (_toward(m, grad, beta1) if use_nesterov else m) / (xp.sqrt(v) + epsilon), m, v


@_optimizer("AdamWithAmsgrad")
def amsgrad(
    xp: Xp, var: Array, m: Array, v: Array, vhat: Array, beta1_power: Array, beta2_power: Array,
    lr: Array, beta1: Array, beta2: Array, epsilon: Array, grad: Array,
) -> Values:  # fmt: skip
    m, v = _toward(m, grad, beta1), _toward(v, grad * grad, beta2)
    vhat = xp.maximum(vhat, v)
    rate = lr * xp.sqrt(1 - beta2_power) / (1 - beta1_power)
    return var - rate * m / (xp.sqrt(vhat) + epsilon), m, v, vhat


@_optimizer("AdaMax")
def adamax(
    xp: Xp, var: Array, m: Array, v: Array, beta1_power: Array,
    lr: Array, beta1: Array, beta2: Array, epsilon: Array, grad: Array,
) -> Values:  # fmt: skip
    m, v = _toward(m, grad, beta1), xp.maximum(beta2 * v, abs(grad))
    return var - lr / (1 - beta1_power) * m / (v + epsilon), m, v


@_optimizer("AddSign")
def add_sign(
    xp: Xp, var: Array, m: Array, lr: Array, alpha: Array, sign_decay: Array, beta: Array, grad: Array
) -> Values:
    m = _toward(m, grad, beta)
    return var - lr * (alpha + sign_decay * xp.sign(grad) * xp.sign(m)) * grad, m


@_optimizer("PowerSign")
def power_sign(
    xp: Xp, var: Array, m: Array, lr: Array, logbase: Array, sign_decay: Array, beta: Array, grad: Array
) -> Values:
    m = _toward(m, grad, beta)
    return var - lr * xp.exp(logbase * sign_decay * xp.sign(grad) * xp.sign(m)) * grad, m
