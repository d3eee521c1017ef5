"""Finds the nodes that have a kernel and still can never run, for an attribute's value or a dtype."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from fnmesh_graph import asset_ops, definitions, ops, signatures
from fnmesh_graph import attrs as attr_values
from fnmesh_graph.attrs import Attrs
from fnmesh_graph.xla import dimensions, modules
from fnmesh_protos import dtypes, tensors
from fnmesh_protos.dtypes import RESOURCE, STRING, VARIANT
from fnmesh_protos.errors import Error, invalid, unimplemented
from fnmesh_protos.tf.graph_pb2 import FunctionDef, NodeDef

# They only carry the text of an assertion, which compiled code may do.
MESSAGE_OPS = frozenset({"Const", "Identity", "Assert"})

# The start of a DecodeProtoV2's `descriptor_source` that holds the descriptors itself.
INLINE_DESCRIPTORS = "bytes://"

_THREEFRY = 2
# The ops that have no ThreeFry algorithm, each with the position of the input that chooses one.
_PHILOX_ONLY = {"StatelessRandomGammaV3": 3, "StatelessShuffle": 3, "StatefulRandomBinomial": 1}

# The ops whose kernels need a library from one of the distribution's extras.
_EXTRAS = {
    **dict.fromkeys([ops.SENTENCEPIECE_HANDLE, *signatures.SENTENCEPIECE_READERS], "text"),
    **dict.fromkeys([asset_ops.LOAD_FOREST, *signatures.FOREST_READERS], "forests"),
}


def installation(op: str) -> str | None:
    """Says how to get a kernel for an op that lacks one, if an extra has it."""
    if (extra := _EXTRAS.get(op)) is None:
        return None
    return f"install the extra `{extra}` for every worker, with `pip install '.[{extra}]'` in fnmesh's folder"


def _cast(attrs: Attrs) -> str | None:
    source, target = attrs["SrcT"], attrs["DstT"]
    if source == target or (dtypes.is_numeric(source) and dtypes.is_numeric(target)):
        return None
    return (
        f"Cast {dtypes.name(source)} to {dtypes.name(target)} is not supported; "
        "StringToNumber and AsString convert between strings and numbers"
    )


def _table(attrs: Attrs) -> str | None:
    key, value = map(dtypes.name, (attrs["key_dtype"], attrs["value_dtype"]))
    if key in ("string", "int32", "int64") and attrs["value_dtype"] not in (RESOURCE, VARIANT):
        return None
    return f"a table from {key} to {value} is not supported; map strings or integers to strings or numbers"


def _unless(attr: str, is_supported: Callable[[Any], bool], message: str) -> Callable[[Attrs], str | None]:
    return lambda attrs: None if is_supported(attrs[attr]) else message


def _takes_only(op: str, **wanted: str) -> Callable[[Attrs], str | None]:
    """Returns a rule for an op on quantized tensors. `wanted` names the integers that hold each dtype."""
    listed = ", ".join(f"{attr}=q{name}" for attr, name in wanted.items())
    message = f"{op} is supported only with {listed}"
    return lambda attrs: None if all(attrs[attr] == name for attr, name in wanted.items()) else message


def _quantization_mode(attrs: Attrs) -> str | None:
    if attrs["mode"] == "MIN_FIRST" and attrs["axis"] != -1:
        return "the mode MIN_FIRST takes one range for the whole tensor; leave out the axis, or use SCALED"
    if attrs["mode"] != "SCALED" and attrs.get("round_mode") == "HALF_TO_EVEN":
        return "only the mode SCALED can round HALF_TO_EVEN"
    return None


def _quantized_activation(attrs: Attrs) -> str | None:
    return None if attrs["Tinput"] == attrs["out_type"] else "a quantized activation must keep its dtype"


def _cudnn_dropout(attrs: Attrs) -> str | None:
    if attrs["dropout"] and attrs["is_training"]:
        return "dropout between cuDNN's layers is not supported; set is_training=False, or use Dropout layers"
    return None


def _decode_proto(attrs: Attrs) -> str | None:
    if not attrs["descriptor_source"].startswith(INLINE_DESCRIPTORS):
        return (
            "a worker has neither TensorFlow's descriptors nor the client's files; "
            f"set descriptor_source to b'{INLINE_DESCRIPTORS}' followed by a serialized FileDescriptorSet"
        )
    if attrs["message_format"] != "binary" or attrs["sanitize"]:
        return "only binary messages can be decoded, without `sanitize`; leave both attributes out"
    return None


_SPARSE_VARIANTS = "sparse tensors cannot be serialized as variants; use strings"
# For some ops, a function that says what is wrong with a node's attributes.
_RULES: dict[str, Callable[[Attrs], str | None]] = {
    "Cast": _cast,
    "DecodeProtoV2": _decode_proto,
    **dict.fromkeys(ops.TABLE_HANDLES, _table),
    **dict.fromkeys(ops.CUDNN_LAYERS, _cudnn_dropout),
    **dict.fromkeys(["QuantizeV2", "Dequantize"], _quantization_mode),
    **dict.fromkeys(["QuantizedRelu", "QuantizedRelu6"], _quantized_activation),
    **{op: _takes_only(op, out_type="int32") for op in ("QuantizedBiasAdd", "QuantizedConv2D")},
    **{op: _takes_only(op, Toutput="int32") for op in ("QuantizedAdd", "QuantizedMul", "QuantizedMatMul")},
    **{
        op: _takes_only(op, Tinput="int32", out_type="uint8")
        for op in ("Requantize", "QuantizeDownAndShrinkRange")
    },
    "DeserializeSparse": _unless("Tserialized", lambda dtype: dtype == STRING, _SPARSE_VARIANTS),
    "SerializeManySparse": _unless("out_type", lambda dtype: dtype == STRING, _SPARSE_VARIANTS),
    "SerializeSparse": _unless("out_type", lambda dtype: dtype == STRING, _SPARSE_VARIANTS),
    "SerializeTensor": _unless(
        "T",
        lambda dtype: dtype not in (RESOURCE, VARIANT),
        "a resource or a variant cannot be serialized; take a tensor out of it first",
    ),
    "PrintV2": _unless(
        "output_stream",
        lambda stream: not stream.startswith("file://"),
        "a function cannot write the server's files; print to stderr instead",
    ),
    **dict.fromkeys(
        ["NormalizeUTF8", "NormalizeUTF8WithOffsetsMap"],
        _unless(
            "normalization_form",
            lambda form: form.upper() in ("NFC", "NFD", "NFKC", "NFKD"),
            "normalization_form is not a known form; use NFC, NFD, NFKC or NFKD",
        ),
    ),
    "TFText>NgramsStringJoin": _unless(
        "axis", lambda axis: axis == -1, "n-grams can be joined only along the last axis; set axis=-1"
    ),
    "TFText>FastSentencepieceTokenize": _unless(
        "out_type",
        lambda dtype: dtype != STRING,
        "the fast SentencePiece op gives only ids; set out_type=int32",
    ),
    ops.SENTENCEPIECE_HANDLE: _unless(
        "model", bool, "SentencepieceOp has no model; set that attribute to the contents of a .model file"
    ),
}


def check_attrs(op: str, attrs: Attrs, fixed: Collection[str]) -> None:
    """Refuses attributes that no call can run with. Those in `fixed` must have their defaults."""
    if attrs.get("data_format") == "NCHW_VECT_C":
        raise unimplemented("data_format NCHW_VECT_C is not supported; use NHWC or NCHW")
    if op in _RULES and (problem := _RULES[op](attrs)):
        raise unimplemented(problem)
    if op == "XlaCallModule":
        modules.check(attrs)
    if op in dimensions.KINDS:
        dimensions.parse(dimensions.KINDS[op], attrs["dimension_numbers"])
    for attr in signatures.signature(op).attr if fixed else ():
        if attr.name in fixed and (
            not attr.HasField("default_value")
            or attrs[attr.name] != attr_values.decode(attr.default_value, attr.type)
        ):
            raise unimplemented(f"{op} does not support {attr.name}={attrs[attr.name]!r}")


def check_algorithm(algorithm: Any) -> None:
    if algorithm.shape == () and algorithm == _THREEFRY:
        raise unimplemented("this op has no ThreeFry algorithm; use 'philox' or 'auto_select'")


def uncompilable(op: str, on_strings: bool) -> Error:
    return invalid(
        f"the function must be compiled (_XlaMustCompile), but XLA cannot run {op}"
        f"{' on strings' if on_strings else ''}; move that op out of it, or drop jit_compile"
    )


def refusals(definition: FunctionDef, fixed_attrs: Mapping[str, Collection[str]]) -> list[Error]:
    """Returns an error for each node that the function needs and that can never run."""
    found = dict(_refused_nodes(definition, fixed_attrs))
    live = [node.name for node in definitions.live_nodes(definition)] if found else []
    return [found[name].at(node=name, function=definition.signature.name) for name in live if name in found]


def _refused_nodes(
    definition: FunctionDef, fixed_attrs: Mapping[str, Collection[str]]
) -> Iterator[tuple[str, Error]]:
    must_compile = definitions.flag(definition, "_XlaMustCompile")
    by_name = functools.cache(lambda: {node.name: node for node in definition.node_def})
    for node in definition.node_def:
        if (op := node.op) not in fixed_attrs:
            continue
        type_attrs, algorithm, has_format = _inspected_parts(op)
        try:
            for name in type_attrs:
                if name in node.attr and (number := node.attr[name].type):
                    dtypes.from_enum(number)
            if algorithm is not None and algorithm < len(node.input):
                _check_constant_algorithm(node.input[algorithm], by_name())
            if must_compile or has_format or fixed_attrs[op] or op in _RULES or op.startswith("Xla"):
                _check_node(node, fixed_attrs[op], must_compile)
        except Error as error:
            yield node.name, error


@functools.cache
def _inspected_parts(op: str) -> tuple[list[str], int | None, bool]:
    """Returns an op's type attributes, the position of its algorithm input, and whether it has a format."""
    signature = signatures.signature(op)
    return (
        [attr.name for attr in signature.attr if attr.type == "type"],
        _PHILOX_ONLY.get(op),
        any(attr.name == "data_format" for attr in signature.attr),
    )


def _check_node(node: NodeDef, fixed: Collection[str], must_compile: bool) -> None:
    if any(value.HasField("placeholder") for value in node.attr.values()):
        return  # only a call gives its value
    signature = signatures.signature(node.op)
    attrs = signatures.resolve_attrs(signature, node.attr)
    check_attrs(node.op, attrs, fixed)
    if node.op == "SerializeTensor" and node.attr["T"].type in dtypes.QUANTIZED:
        raise unimplemented("a quantized tensor cannot be serialized; bitcast it to plain integers first")
    args = [*signature.input_arg, *signature.output_arg]
    if must_compile and node.op not in MESSAGE_OPS and STRING in signatures.flat_dtypes(args, attrs):
        raise uncompilable(node.op, on_strings=True)


def _check_constant_algorithm(source: str, nodes: Mapping[str, NodeDef]) -> None:
    node, seen = nodes.get(definitions.source_name(source)), set()
    while node is not None and node.op in ("Identity", "Cast") and node.input and node.name not in seen:
        seen.add(node.name)
        node = nodes.get(definitions.source_name(node.input[0]))
    if node is not None and node.op == "Const" and "value" in node.attr:
        value = node.attr["value"]
        if value.HasField("tensor") and not value.tensor.tensor_shape.dim:
            check_algorithm(tensors.from_proto(value.tensor))
