"""The layers of neural networks, with TensorFlow's own gradient ops, which never repeat the forward work."""

from fnmesh_graph.gradients.body import Value
from fnmesh_graph.gradients.registry import Gradients, Site, gradient, linear, multilinear
from fnmesh_graph.gradients.rules.arithmetic import unbroadcast

_CONVOLUTIONS = {"Conv2D": "", "Conv3D": "V2", "DepthwiseConv2dNative": ""}

linear("AvgPool", "AvgPool3D")
linear("BiasAdd", "BiasAddV1", inputs=slice(2))
multilinear(*_CONVOLUTIONS)


@gradient("Tanh", "Sigmoid", "Sqrt", "Rsqrt")
def from_output(op: Site, g: Value) -> Gradients:
    # The gradient ops of the roots conjugate for themselves.
    y = op.output if op.node.op in ("Sqrt", "Rsqrt") else op.output.conj()
    return [y.apply(f"{op.node.op}Grad", g)]


@gradient("Relu", "Relu6", "Elu", "Selu")
def activation(op: Site, g: Value) -> Gradients:
    return [g.apply(f"{op.node.op}Grad", op.output)]


@gradient("BiasAdd", "BiasAddV1")
def bias(op: Site, g: Value) -> Gradients:
    return [g, g.apply("BiasAddGrad", **op.attrs)]


def _row_sums(x: Value) -> Value:
    return x.apply("Sum", -1, keep_dims=True)


def _through_softmax(g: Value, probabilities: Value) -> Value:
    return (g - _row_sums(g * probabilities)) * probabilities


@gradient("Softmax")
def softmax(op: Site, g: Value) -> Gradients:
    return [_through_softmax(g, op.output)]


@gradient("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(op: Site, g: Value | None, of_backprop: Value | None) -> Gradients:
    """Differentiates a cross-entropy.

    The second output is the gradient in the logits, on TensorFlow's assumption that labels sum to one.
    """
    logits, labels = op.inputs
    column = (g or op.output.zeros()).apply("ExpandDims", -1)
    by_logits, by_labels = column * op.outputs[1], column * -logits.apply("LogSoftmax")
    if of_backprop:
        by_logits += _through_softmax(of_backprop, logits.apply("Softmax"))
        by_labels -= of_backprop
    return [unbroadcast(by_logits, logits), unbroadcast(by_labels, labels) if 1 in op.wanted else None]


@gradient(*_CONVOLUTIONS)
def convolution(op: Site, g: Value) -> Gradients:
    (x, kernel), name, version = op.inputs, op.node.op, _CONVOLUTIONS[op.node.op]
    return [
        x.shape().apply(f"{name}BackpropInput{version}", kernel, g, **op.attrs),
        x.apply(f"{name}BackpropFilter{version}", kernel.shape(), g, **op.attrs),
    ]


@gradient("AvgPool", "AvgPool3D")
def average_pool(op: Site, g: Value) -> Gradients:
    return [op.inputs[0].shape().apply(f"{op.node.op}Grad", g, **op.attrs)]


@gradient("MaxPool", "MaxPool3D", "MaxPoolV2")
def max_pool(op: Site, g: Value) -> Gradients:
    name = "MaxPoolGradV2" if op.node.op == "MaxPoolV2" else f"{op.node.op}Grad"
    return [op.inputs[0].apply(name, op.output, g, *op.inputs[1:], **op.attrs)]


@gradient("Dilation2D")
def dilation(op: Site, g: Value) -> Gradients:
    return [op.body.emit(f"Dilation2DBackprop{x}", *op.inputs, g, **op.attrs) for x in ("Input", "Filter")]


@gradient("CTCLoss")
def ctc_loss(op: Site, g: Value | None, of_gradient: Value | None) -> Gradients:
    by_logits = op.outputs[1].apply("PreventGradient", message="CTCLoss has no second derivative")
    return [g and g.apply("ExpandDims", -1) * by_logits]


@gradient("FractionalMaxPool")
def fractional_max_pool(op: Site, g: Value, *_: None) -> Gradients:
    return [op.inputs[0].apply("FractionalMaxPoolGrad", op.output, g, *op.outputs[1:], **op.attrs)]


@gradient("FractionalAvgPool")
def fractional_average_pool(op: Site, g: Value, *_: None) -> Gradients:
    shape = op.inputs[0].shape().cast(op.outputs[1].dtype)
    return [shape.apply("FractionalAvgPoolGrad", g, *op.outputs[1:], **op.attrs)]


# Quantization is trained as if it did not round.


@gradient("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(op: Site, g: Value) -> Gradients:
    return op.body.emit_all(f"{op.node.op}Gradient", g, *op.inputs, **op.attrs)


@gradient("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3")
def straight_through(op: Site, g: Value) -> Gradients:
    return [g]


@gradient("QuantizeAndDequantizeV4")
def quantize(op: Site, g: Value) -> Gradients:
    return op.body.emit_all("QuantizeAndDequantizeV4Grad", g, *op.inputs, **op.attrs)
