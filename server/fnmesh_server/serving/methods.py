"""What Predict, Classify and Regress ask of a signature, and what they make of its outputs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from grpc import StatusCode

from fnmesh_protos import dtypes, tensors
from fnmesh_protos.errors import failed_precondition, invalid, unimplemented
from fnmesh_protos.model_files import DEFAULT_SIGNATURE
from fnmesh_protos.tensors import Tensor, describe_shape
from fnmesh_protos.v1 import serving_pb2 as pb
from fnmesh_server import limits
from fnmesh_server.serving.routes import Signature, Version

CLASSIFY, REGRESS = "tensorflow/serving/classify", "tensorflow/serving/regress"


class ModelCall(NamedTuple):
    """One run of a signature."""

    version: Version
    signature: str
    inputs: Sequence[Tensor]  # in the signature's order and dtypes
    outputs: tuple[str, ...]  # those to compute, in the signature's order
    call_id: str = ""


def predict(
    version: Version, key: str, given: Mapping[str, Tensor], output_filter: Sequence[str] = ()
) -> ModelCall:
    signature = version.signature(key, StatusCode.FAILED_PRECONDITION)
    inputs = _in_order(signature, given)
    for name in output_filter:
        if name not in signature.outputs:
            raise invalid(
                f"output tensor alias not found in signature: {name} "
                f"Outputs expected to be in the set {{{','.join(signature.outputs)}}}."
            )
    if len(wanted := set(output_filter)) < len(output_filter):
        repeated = next(name for name in wanted if list(output_filter).count(name) > 1)
        raise invalid(f"duplicate output tensor alias: {repeated}; name each output once")
    outputs = tuple(name for name in signature.outputs if name in wanted) if wanted else signature.outputs
    return ModelCall(version, signature.key, inputs, outputs)


def _in_order(signature: Signature, given: Mapping[str, Tensor]) -> list[Tensor]:
    """Checks the inputs' names and dtypes. As in TensorFlow Serving, their shapes are left to the ops."""
    known = {**signature.defaults, **given} if signature.defaults else given
    if known.keys() != signature.inputs.keys():
        extra, missing = sorted(known.keys() - signature.inputs), sorted(signature.inputs.keys() - known)
        problem = (
            f"input tensor alias not found in signature: {extra[0]}"
            if len(known) == len(signature.inputs)
            else f"input size does not match signature: {len(given)}!={len(signature.inputs)}"
        )
        raise invalid(
            f"{problem}. Inputs expected to be in the set {{{','.join(signature.inputs)}}}. "
            f"Sent extra: {{{','.join(extra)}}}. Missing but required: {{{','.join(missing)}}}."
        )
    for position, (name, dtype) in enumerate(signature.inputs.items()):
        if known[name].dtype != dtype:
            raise invalid(
                f"Expects arg[{position}] to be {type_name(dtype)} but {type_name(known[name].dtype)} "
                f"is provided; cast the input {name!r}"
            )
    return [known[name] for name in signature.inputs]


def type_name(dtype: dtypes.DType) -> str:
    """Returns what TensorFlow's messages call a dtype."""
    name = dtypes.name(dtype)
    return {"float16": "half", "float32": "float", "float64": "double"}.get(name, name)


def serialize_examples(given: pb.Input) -> Tensor:
    """Returns the examples as strings. A parser merges each with the context that comes before it."""
    listed = given.example_list_with_context if given.HasField("example_list_with_context") else None
    context = b"" if listed is None else listed.context.SerializeToString()
    examples = (given.example_list if listed is None else listed).examples
    if not examples:
        raise invalid("Input is empty; give at least one example")
    limit = limits.MAX_REPEATED_BYTES // len(examples)
    if len(context) > limit:
        raise invalid(f"the context is repeated for each example, so it may have {limit:,} bytes; send fewer")
    return tensors.strings([context + example.SerializeToString() for example in examples])


def on_examples(version: Version, key: str, method: str, examples: Tensor, checks_method: bool) -> ModelCall:
    """Returns the call that classifies or regresses.

    `checks_method` holds the signature to its own method.
    """
    if method not in (CLASSIFY, REGRESS):
        raise unimplemented(f"Unsupported signature method_name: {method}; use {CLASSIFY} or {REGRESS}")
    kind, wanted = (
        ("classification", ("classes", "scores")) if method == CLASSIFY else ("regression", ("outputs",))
    )
    signature = version.signature(key)
    cure = f"call the signature {signature.key!r} with Predict"
    if checks_method and signature.method != method:
        raise invalid(f"Expected {kind} signature method_name to be {method}. Was: {signature.method}")
    if len(signature.inputs) != 1:
        raise invalid(f"Expected one input Tensor; {cure}")
    if len(signature.outputs) > len(wanted):
        count = "one or two output Tensors" if method == CLASSIFY else "one output Tensor"
        raise invalid(f"Expected {count}, found {len(signature.outputs)}; {cure}")
    if "inputs" not in signature.inputs:
        raise failed_precondition(f'No {kind} inputs found in SignatureDef, which lacks "inputs"; {cure}')
    if not (outputs := tuple(name for name in signature.outputs if name in wanted)):
        raise failed_precondition(
            f"No {kind} outputs found in SignatureDef, which lacks {' and '.join(wanted)}; {cure}"
        )
    return ModelCall(version, signature.key, _in_order(signature, {"inputs": examples}), outputs)


def check_tasks(tasks: Sequence[pb.MultiInferenceRequest.Task]) -> None:
    if not tasks or not all(task.model_spec.name for task in tasks):
        raise invalid("Found ModelSpec with an empty model name, or no task; give each task a model")
    if len({task.model_spec.name for task in tasks}) > 1:
        raise invalid("All ModelSpecs in a MultiInferenceRequest must access the same model name.")
    seen = set()
    for key in (task.model_spec.signature_name or DEFAULT_SIGNATURE for task in tasks):
        if key in seen:
            raise invalid(f"Duplicate evaluation of signature: {key}; give each one task")
        seen.add(key)


def result(method: str, outputs: Mapping[str, Tensor], count: int) -> pb.MultiInferenceResponse.Result:
    """Returns what the outputs say of each of `count` examples."""
    if method == CLASSIFY:
        return pb.MultiInferenceResponse.Result(classification_result=_classification(outputs, count))
    return pb.MultiInferenceResponse.Result(regression_result=_regression(outputs, count))


def _classification(outputs: Mapping[str, Tensor], count: int) -> pb.ClassificationResult:
    for name, tensor in outputs.items():
        if tensor.ndim != 2:
            raise invalid(
                f"Expected Tensor shape: [batch_size num_classes] but got {describe_shape(tensor.shape)}"
            )
        _check_output(name, tensor, dtypes.STRING if name == "classes" else np.dtype(np.float32), count)
    if len(widths := {tensor.shape[1] for tensor in outputs.values()}) > 1:
        raise invalid(f"Tensors class and score should match in dim_size(1). Got {sorted(widths)}")
    shape = count, widths.pop()
    labels, scores = outputs.get("classes", np.full(shape, b"")), outputs.get("scores", np.zeros(shape))
    result = pb.ClassificationResult()
    for row in zip(labels.tolist(), scores.tolist()):
        classes = result.classifications.add().classes
        for label, score in zip(*row):
            classes.add(label=label.decode(errors="replace"), score=score)
    return result


def _regression(outputs: Mapping[str, Tensor], count: int) -> pb.RegressionResult:
    (tensor,) = outputs.values()
    if tensor.shape[1:] not in ((), (1,)) or not tensor.ndim:
        raise invalid(
            "Expected output Tensor shape to be either [batch_size] or [batch_size, 1] "
            f"but got {describe_shape(tensor.shape)}"
        )
    _check_output("output", tensor, np.dtype(np.float32), count)
    return pb.RegressionResult(regressions=[{"value": value} for value in tensor.ravel().tolist()])


def _check_output(name: str, tensor: Tensor, dtype: dtypes.DType, count: int) -> None:
    if tensor.dtype != dtype:
        raise invalid(
            f"Expected {name} Tensor of DT_{type_name(dtype).upper()}. Got: {type_name(tensor.dtype)}"
        )
    if len(tensor) != count:
        raise invalid(f"Expected {name} output batch size of {count}. Got: {len(tensor)}")
