"""Activations and their gradients, biases, and the losses that TensorFlow computes in one op."""

from collections.abc import Callable

import jax
import numpy as np

from fnmesh_protos.errors import invalid
from fnmesh_worker.kernels.checks import require_in_range
from fnmesh_worker.kernels.math.unary import log1p_form
from fnmesh_worker.kernels.numerics import sum_over, widened
from fnmesh_worker.kernels.registry import Array, Xp, kernel, onnx_form
from fnmesh_worker.onnx import arrays as ox
from fnmesh_worker.onnx import values
from fnmesh_worker.onnx.values import INT64, Value, elementwise, emit

_SELU_SCALE = 1.0507009873554805
_SELU_SCALE_ALPHA = 1.7580993408473768


def _require_same_shape(grad: Array, x: Array) -> None:
    if grad.shape != x.shape:
        raise invalid(f"the gradient has shape {grad.shape}, but must have the shape {x.shape} of the value")


def _masked(xp: Xp, grad: Array, keep: Array) -> Array:
    """Masks a gradient by a product, so that one that has overflowed stays visible to loss scaling."""
    _require_same_shape(grad, keep)
    # XLA would rewrite a product with a mask into a choice between the gradient and zero.
    return grad * keep if xp is np else xp.where(keep, grad, grad * 0)


@kernel("Relu")
def relu(xp: Xp, x: Array) -> Array:
    # Unlike `maximum`, JAX's own has TensorFlow's derivative at the corner.
    return np.maximum(x, 0) if xp is np else jax.nn.relu(x)


@kernel("ReluGrad")
def relu_grad(xp: Xp, grad: Array, x: Array) -> Array:
    return _masked(xp, grad, x > 0)


@kernel("Relu6")
def relu6(xp: Xp, x: Array) -> Array:
    return np.minimum(np.maximum(x, 0), 6) if xp is np else jax.nn.relu6(x)


@kernel("Relu6Grad")
def relu6_grad(xp: Xp, grad: Array, x: Array) -> Array:
    return _masked(xp, grad, (x > 0) & (x < 6))


@kernel("LeakyRelu")
def leaky_relu(xp: Xp, x: Array, *, alpha: float) -> Array:
    return xp.where(x > 0, x, x * x.dtype.type(alpha))


@kernel("LeakyReluGrad")
def leaky_relu_grad(xp: Xp, grad: Array, x: Array, *, alpha: float) -> Array:
    _require_same_shape(grad, x)
    return xp.where(x > 0, grad, grad * grad.dtype.type(alpha))


def _exponential_below_zero(xp: Xp, x: Array, scale_below: float, scale_above: float) -> Array:
    x = widened(x)
    # An overflow in the branch not taken would turn the derivative into NaN.
    return xp.where(x < 0, scale_below * xp.expm1(xp.minimum(x, 0)), scale_above * x)


@kernel("Elu")
def elu(xp: Xp, x: Array) -> Array:
    return _exponential_below_zero(xp, x, 1, 1)


@kernel("EluGrad")
def elu_grad(xp: Xp, grad: Array, y: Array) -> Array:
    _require_same_shape(grad, y)
    return xp.where(y < 0, grad * (y + 1), grad)


@kernel("Selu")
def selu(xp: Xp, x: Array) -> Array:
    return _exponential_below_zero(xp, x, _SELU_SCALE_ALPHA, _SELU_SCALE)


@kernel("SeluGrad")
def selu_grad(xp: Xp, grad: Array, y: Array) -> Array:
    _require_same_shape(grad, y)
    return grad * xp.where(y >= 0, _SELU_SCALE, y + _SELU_SCALE_ALPHA)


@kernel("Softplus")
def softplus(xp: Xp, x: Array) -> Array:
    return xp.logaddexp(widened(x), 0)


@kernel("SoftplusGrad")
def softplus_grad(xp: Xp, grad: Array, x: Array) -> Array:
    _require_same_shape(grad, x)
    return grad / (1 + np.exp(-widened(x))) if xp is np else grad * jax.nn.sigmoid(widened(x))


@kernel("Softsign")
def softsign(xp: Xp, x: Array) -> Array:
    return x / (abs(x) + 1)


@kernel("SoftsignGrad")
def softsign_grad(xp: Xp, grad: Array, x: Array) -> Array:
    _require_same_shape(grad, x)
    return grad / xp.square(abs(x) + 1)


def _softplus_form(x: Value) -> Value:
    if x.dtype == np.float64:  # ONNX Runtime's own takes only float32
        return elementwise("Max", x, 0) + log1p_form(elementwise("Exp", -abs(x)))
    return elementwise("Softplus", x)


_ACTIVATION_FORMS: dict[str, Callable[[Value], Value]] = {
    "Relu": lambda x: elementwise("Relu", x),
    "Relu6": lambda x: elementwise("Clip", x, 0, 6),
    "Elu": lambda x: elementwise("Elu", x),
    "Selu": lambda x: elementwise("Selu", x),
    "Softplus": _softplus_form,
    "Softsign": lambda x: x / (abs(x) + 1),
}
for _op, _form in _ACTIVATION_FORMS.items():
    onnx_form(_op)(_form)


@onnx_form("LeakyRelu")
def leaky_relu_form(x: Value, *, alpha: float) -> Value:
    return elementwise("LeakyRelu", x, alpha=float(alpha))


def _gradient_form(op: str, formula: Callable[[Value, Value, float], Value]) -> None:
    @onnx_form(op)
    def form(grad: Value, x: Value, *, alpha: float = 0) -> Value:
        values.require_equal(grad.shape, x.shape)
        return formula(grad, x, alpha)


_gradient_form("ReluGrad", lambda grad, x, _: grad * ox.cast(x > 0, grad.dtype))
_gradient_form("Relu6Grad", lambda grad, x, _: grad * ox.cast((x > 0) & (x < 6), grad.dtype))
_gradient_form("LeakyReluGrad", lambda grad, x, alpha: ox.where(x > 0, grad, grad * alpha))
_gradient_form("EluGrad", lambda grad, y, _: ox.where(y < 0, grad * (y + 1), grad))
_gradient_form("SeluGrad", lambda grad, y, _: grad * ox.where(y >= 0, _SELU_SCALE, y + _SELU_SCALE_ALPHA))
_gradient_form("SoftplusGrad", lambda grad, x, _: grad / (1 + elementwise("Exp", -x)))
_gradient_form("SoftsignGrad", lambda grad, x, _: grad / ((abs(x) + 1) * (abs(x) + 1)))


def _below_peak(xp: Xp, logits: Array) -> Array:
    """Logits less the largest of their row, so that no exponential overflows."""
    if logits.ndim == 0:
        raise invalid("logits must have at least one dimension, but are a scalar")
    logits = widened(logits)
    peak = logits.max(-1, keepdims=True, initial=-np.inf)
    return logits - (peak if xp is np else jax.lax.stop_gradient(peak))


@kernel("Softmax")
def softmax(xp: Xp, logits: Array) -> Array:
    weights = xp.exp(_below_peak(xp, logits))
    return weights / sum_over(weights, (-1,), keepdims=True)


@kernel("LogSoftmax")
def log_softmax(xp: Xp, logits: Array) -> Array:
    shifted = _below_peak(xp, logits)
    return shifted - xp.log(sum_over(xp.exp(shifted), (-1,), keepdims=True))


@onnx_form("Softmax")
def softmax_form(logits: Value) -> Value:
    return _along_last_axis("Softmax", logits)


@onnx_form("LogSoftmax")
def log_softmax_form(logits: Value) -> Value:
    return _along_last_axis("LogSoftmax", logits)


def _along_last_axis(op: str, logits: Value) -> Value:
    values.require(logits.ndim > 0)
    return elementwise(op, logits, axis=-1)


def _surprises_and_probabilities(xp: Xp, logits: Array) -> tuple[Array, Array]:
    shifted = _below_peak(xp, logits)
    weights = xp.exp(shifted)
    total = sum_over(weights, (-1,), keepdims=True)
    return xp.log(total) - shifted, weights / total


@kernel("SoftmaxCrossEntropyWithLogits")
def cross_entropy(xp: Xp, logits: Array, labels: Array) -> tuple[Array, Array]:
    if logits.shape != labels.shape:
        logits, labels = xp.broadcast_arrays(logits, labels)
    if logits.ndim != 2:
        raise invalid(f"logits and labels must broadcast to a matrix, not to shape {logits.shape}")
    surprises, probabilities = _surprises_and_probabilities(xp, logits)
    return sum_over(labels * surprises, (-1,)), probabilities - labels


@kernel("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(xp: Xp, logits: Array, labels: Array) -> tuple[Array, Array]:
    if logits.ndim != 2 or labels.shape != logits.shape[:1] or logits.shape[1] == 0:
        raise invalid(
            "logits must be [batch, classes] with at least one class and labels must be [batch], "
            f"but their shapes are {logits.shape} and {labels.shape}"
        )
    require_in_range(labels, logits.shape[1], "labels")
    surprises, probabilities = _surprises_and_probabilities(xp, logits)
    chosen = labels[:, None] == xp.arange(logits.shape[1], dtype=labels.dtype)
    return xp.where(chosen, surprises, 0).sum(-1), probabilities - chosen


@onnx_form("SoftmaxCrossEntropyWithLogits")
def cross_entropy_form(logits: Value, labels: Value) -> tuple[Value, Value]:
    values.require(logits.ndim == 2)
    values.require_equal(logits.shape, labels.shape)
    return ox.total(labels * -log_softmax_form(logits), [1]), softmax_form(logits) - labels


@onnx_form("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy_form(logits: Value, labels: Value) -> tuple[Value, Value]:
    batch, classes = logits.shape
    values.require_equal(labels.shape, [batch])
    values.require(classes >= 1)
    values.require(labels >= 0)
    column = ox.reshape(ox.cast(labels, INT64), [batch, 1])
    chosen = emit("GatherElements", [log_softmax_form(logits), column], column.shape, axis=1)
    values.require(column < values.as_vector(classes))
    one_hot = ox.cast(ox.equal(column, ox.arange(classes)), logits.dtype)
    return -ox.reshape(chosen, [batch]), softmax_form(logits) - one_hot


@kernel("L2Loss")
def l2_loss(xp: Xp, x: Array) -> Array:
    return xp.square(widened(x)).sum() / 2


@onnx_form("L2Loss")
def l2_loss_form(x: Value) -> Value:
    return ox.total(x * x, range(x.ndim)) / 2


def _channel_axis(x: Array, data_format: str) -> int:
    if x.ndim < 2:
        raise invalid(f"a bias needs a value of at least 2 dimensions, not one of shape {x.shape}")
    return 1 if data_format == "NCHW" else int(x.ndim) - 1


@kernel("BiasAdd", "BiasAddV1")
def bias_add(xp: Xp, x: Array, bias: Array, *, data_format: str = "NHWC") -> Array:
    axis = _channel_axis(x, data_format)
    if bias.shape != (x.shape[axis],):
        raise invalid(f"the bias has shape {bias.shape}, but the value has {x.shape[axis]} channels")
    return x + bias.reshape(bias.shape + (1,) * (x.ndim - 1 - axis))


@kernel("BiasAddGrad")
def bias_add_grad(xp: Xp, grad: Array, *, data_format: str) -> Array:
    channels = _channel_axis(grad, data_format)
    return sum_over(widened(grad), tuple(axis for axis in range(grad.ndim) if axis != channels))


@onnx_form("BiasAdd", "BiasAddV1")
def bias_add_form(x: Value, bias: Value, *, data_format: str = "NHWC") -> Value:
    axis = _channel_axis(x, data_format)
    values.require_equal(bias.shape, [x.shape[axis]])
    return x + ox.reshape(bias, bias.shape + (1,) * (x.ndim - 1 - axis))


@onnx_form("BiasAddGrad")
def bias_add_grad_form(grad: Value, *, data_format: str) -> Value:
    channels = _channel_axis(grad, data_format)
    return ox.total(grad, [axis for axis in range(grad.ndim) if axis != channels])
