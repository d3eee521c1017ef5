"""Rewrites the private ops that TensorFlow's optimizer puts into a component as public ones.

They are fused ops, and oneDNN's versions of ops. Our engines fuse by themselves.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fnmesh_graph import attrs as attr_values
from fnmesh_graph import signatures
from fnmesh_protos import tensors
from fnmesh_protos.errors import Error, invalid, unimplemented
from fnmesh_protos.tf.graph_pb2 import AttrValue, FunctionDef, NodeDef
from fnmesh_protos.tf.tensor_pb2 import DT_FLOAT

_RENAMED = {
    "_Send": "Send",
    "_HostSend": "Send",
    "_Recv": "Recv",
    "_HostRecv": "Recv",
    "_HostCast": "Cast",
    "_EagerConst": "Identity",
}
_ONEDNN_PREFIXES = ("_MklNative", "_Mkl")
# Attributes that have their default values are left out of what the client sends.
_DEFAULT_EPSILON, _DEFAULT_LAYER_NORM_EPSILON, _DEFAULT_ALPHA = 1e-4, 1e-3, 0.2
_OWN_DEFAULTS = {
    "_MklSoftmax": {"T": AttrValue(type=DT_FLOAT)},
    "_MklSwish": {"T": AttrValue(type=DT_FLOAT)},
    "_MklDequantize": {"mode": AttrValue(s=b"SCALED")},
}

# The tensor that replaces each output of a node, by the output's name. The empty name stands for any.
_Outputs: TypeAlias = Mapping[str, str]


def public_name(op: str) -> str:
    """Returns the public op that does the same as a private one, or else the name as it is."""
    plain = _without_prefix(op)
    return _RENAMED.get(op) or (plain if signatures.is_op(plain) else op)


def _without_prefix(op: str) -> str:
    return next((op.removeprefix(prefix) for prefix in _ONEDNN_PREFIXES if op.startswith(prefix)), op)


def with_public_ops(function: FunctionDef) -> FunctionDef:
    """Returns a copy of a function. A private op that is unknown stays, and is refused later."""
    copy = FunctionDef()
    copy.CopyFrom(function)
    replaced: dict[str, _Outputs] = {}
    for node in [node for node in copy.node_def if node.op.startswith("_")]:
        defaults = _OWN_DEFAULTS.get(node.op, {})
        node.MergeFrom(NodeDef(attr={name: defaults[name] for name in defaults if name not in node.attr}))
        node.op = public_name(node.op)
        if node.op in ("MaxPoolGrad", "MaxPool3DGrad"):
            del node.input[3]  # oneDNN's record of the forward pass
        elif (expand := _EXPANSIONS.get(_without_prefix(node.op).removeprefix("_"))) is not None:
            expansion = _Expansion(node)
            try:
                replaced[node.name] = expand(expansion, *expansion.inputs)
            except Error as error:
                raise error.at(node=node.name) from None
            except (TypeError, StopIteration):
                raise invalid(f"{node.op} has the wrong number of inputs").at(node=node.name) from None
            copy.node_def.extend(expansion.nodes)
            # The node stays, for the control edges that come from it.
            node.CopyFrom(NodeDef(name=node.name, op="NoOp", input=[f"^{n.name}" for n in expansion.nodes]))

    def moved(text: str) -> str:
        name, _, rest = text.partition(":")
        outputs = replaced.get(name, {})
        return outputs.get(rest.partition(":")[0]) or outputs.get("", text)

    for node in copy.node_def if replaced else ():
        node.input[:] = list(map(moved, node.input))
    copy.ret.update({name: moved(text) for name, text in copy.ret.items()})
    return copy


class _Expansion:
    """The nodes that replace one node. Each takes over those of its attributes that it has too."""

    def __init__(self, node: NodeDef) -> None:
        self._node = node
        self.nodes: list[NodeDef] = []
        self.inputs = [text for text in node.input if not text.startswith("^")]

    def attr(self, name: str, kind: str, default: Any = None) -> Any:
        return attr_values.decode(self._node.attr[name], kind) if name in self._node.attr else default

    def outputs(self, op: str, /, *inputs: str, **attrs: Any) -> dict[str, str]:
        old, signature = self._node, signatures.signature(op)
        controls = old.input[len(self.inputs) :]
        name = f"{old.name}/_{len(self.nodes)}_{op}"
        node = NodeDef(name=name, op=op, input=[*inputs, *controls], device=old.device)
        for attr in signature.attr:
            if attr.name in attrs:
                node.attr[attr.name].CopyFrom(attr_values.encode(attrs[attr.name], attr.type))
            elif attr.name in old.attr:
                node.attr[attr.name].CopyFrom(old.attr.get(attr.name, AttrValue()))
        self.nodes.append(node)
        return {arg.name: f"{name}:{arg.name}:0" for arg in signature.output_arg}

    def __call__(self, op: str, /, *inputs: str, **attrs: Any) -> str:
        return next(iter(self.outputs(op, *inputs, **attrs).values()))

    def number(self, value: float) -> str:
        return self._constant(np.array(value, self.attr("T", "type")))

    def integers(self, values: Sequence[Any]) -> str:
        return self._constant(np.array(values, np.int32))

    def _constant(self, array: tensors.Tensor) -> str:
        return self("Const", dtype=array.dtype, value=tensors.to_proto(array))

    @property
    def bias_format(self) -> str:
        return "NCHW" if self.attr("data_format", "string", "").startswith("NC") else "NHWC"


def _steps(emit: _Expansion, x: str, args: Sequence[str]) -> _Outputs:
    """Applies the steps that a node lists in `fused_ops`."""
    remaining = iter(args)
    for step in emit.attr("fused_ops", "list(string)", ()):
        x = _step(emit, step, x, remaining)
    return {"": x}


def _step(emit: _Expansion, step: str, x: str, args: Iterator[str]) -> str:
    match step:
        case "Identity":
            return x
        case "BiasAdd":
            return emit("BiasAdd", x, next(args), data_format=emit.bias_format)
        case "Add" | "Mul":
            return emit("AddV2" if step == "Add" else step, x, next(args))
        case "FusedBatchNorm":
            statistics = [next(args) for _ in range(4)]
            epsilon, wide = emit.attr("epsilon", "float", _DEFAULT_EPSILON), np.dtype(np.float32)
            return emit("FusedBatchNormV3", x, *statistics, epsilon=epsilon, is_training=False, U=wide)
        case "Relu" | "Relu6" | "Elu" | "Tanh" | "Sigmoid":
            return emit(step, x)
        case "LeakyRelu":
            return emit(step, x, alpha=emit.attr("leakyrelu_alpha", "float", _DEFAULT_ALPHA))
        case "_MklSwish":
            return emit("Mul", x, emit("Sigmoid", x))
        case "_MklFusedMish" | "Mish":
            return emit("Mul", x, emit("Tanh", emit("Softplus", x)))
        case "_FusedHardSwish":
            ramp = emit("Relu6", emit("AddV2", x, emit.number(3)))
            return emit("Mul", x, emit("Mul", ramp, emit.number(1 / 6)))
        case "GeluExact":
            return _gelu(emit, x, emit("Erf", emit("Mul", x, emit.number(math.sqrt(0.5)))))
        case "GeluApproximate":
            cubic = emit("Mul", emit("Mul", emit("Square", x), x), emit.number(0.044715))
            inner = emit("Mul", emit("AddV2", x, cubic), emit.number(math.sqrt(2 / math.pi)))
            return _gelu(emit, x, emit("Tanh", inner))
    raise unimplemented(
        f"the client has fused the unknown step {step!r} into an op; turn that off with "
        "tf.config.optimizer.set_experimental_options({'remapping': False})"
    )


def _gelu(emit: _Expansion, x: str, sign: str) -> str:
    return emit("Mul", emit("Mul", x, emit.number(0.5)), emit("AddV2", sign, emit.number(1)))


def _fused(op: str) -> Callable[..., _Outputs]:
    return lambda emit, a, b, *args: _steps(emit, emit(op, a, b), args)


def _fused_conv3d(emit: _Expansion, x: str, filter: str, *args: str) -> _Outputs:
    if sizes := emit.attr("padding_list", "list(int)"):
        x = emit("Pad", x, emit.integers(list(zip(sizes[::2], sizes[1::2]))))
    return _steps(emit, emit("Conv3D", x, filter), args)


def _padded_conv2d(emit: _Expansion, x: str, filter: str, *args: str) -> _Outputs:
    return _steps(emit, emit("Conv2D", emit("Pad", x, args[-1]), filter), args[:-1])


def _conv2d_with_bias(emit: _Expansion, x: str, filter: str, bias: str) -> _Outputs:
    return {"": _step(emit, "BiasAdd", emit("Conv2D", x, filter), iter([bias]))}


def _filter_and_bias_gradients(emit: _Expansion, x: str, sizes: str, gradient: str) -> _Outputs:
    return {
        "output": emit("Conv2DBackpropFilter", x, sizes, gradient),
        "bias_grad": emit("BiasAddGrad", gradient),
    }


def _batch_norm(emit: _Expansion, *inputs: str) -> _Outputs:
    outputs = emit.outputs("FusedBatchNormV3", *inputs[:5])
    for side_input in inputs[5:]:
        outputs["y"] = emit("AddV2", outputs["y"], side_input)
    activation = emit.attr("activation_mode", "string", "Identity")
    return {**outputs, "y": _step(emit, activation, outputs["y"], iter(()))}


def _standardized(emit: _Expansion, x: str, axes: Sequence[int], default_epsilon: float) -> str:
    over = emit.integers(axes)
    centred = emit("Sub", x, emit("Mean", x, over, keep_dims=True))
    variance = emit("Mean", emit("Square", centred), over, keep_dims=True)
    epsilon = emit.number(emit.attr("epsilon", "float", default_epsilon))
    return emit("Mul", centred, emit("Rsqrt", emit("AddV2", variance, epsilon)))


def _layer_norm(emit: _Expansion, x: str, scale: str, offset: str) -> _Outputs:
    standard = _standardized(emit, x, [-1], _DEFAULT_LAYER_NORM_EPSILON)
    return {"": emit("AddV2", emit("Mul", standard, scale), offset)}


def _instance_norm(emit: _Expansion, x: str, scale: str, offset: str) -> _Outputs:
    axes = emit.attr("reduction_axes", "list(int)", ())
    # The channels are on the one axis, after that of the batch, that is not reduced.
    shape = emit.integers([-1, *[1] * (0 if 1 in axes else len(axes))])
    scaled = emit("Mul", _standardized(emit, x, axes, _DEFAULT_EPSILON), emit("Reshape", scale, shape))
    return _steps(emit, emit("AddV2", scaled, emit("Reshape", offset, shape)), ())


def _unary_ops(emit: _Expansion, x: str) -> _Outputs:
    for op in emit.attr("op_names", "list(string)", ()):
        if not signatures.is_op(op):
            raise invalid(f"no op is named {op!r}")
        x = emit(op, x)
    return {"": x}


def _activation(step: str) -> Callable[..., _Outputs]:
    return lambda emit, x: {"": _step(emit, step, x, iter(()))}


_EXPANSIONS: dict[str, Callable[..., _Outputs]] = {
    "FusedMatMul": _fused("MatMul"),
    "FusedBatchMatMulV2": _fused("BatchMatMulV2"),
    "FusedConv2D": _fused("Conv2D"),
    "FusedDepthwiseConv2dNative": _fused("DepthwiseConv2dNative"),
    "FusedConv3D": _fused_conv3d,
    "PadWithConv2D": _padded_conv2d,
    "PadWithFusedConv2D": _padded_conv2d,
    "Conv2DWithBias": _conv2d_with_bias,
    "Conv2DBackpropFilterWithBias": _filter_and_bias_gradients,
    "FusedBatchNormEx": _batch_norm,
    "LayerNorm": _layer_norm,
    "FusedInstanceNorm": _instance_norm,
    "UnaryOpsComposition": _unary_ops,
    "Swish": _activation("_MklSwish"),
    "FusedMish": _activation("_MklFusedMish"),
}
