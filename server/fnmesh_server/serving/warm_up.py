"""Reads the requests that TensorFlow Serving replays before a version takes traffic."""

import struct
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from fnmesh_protos import tensors
from fnmesh_protos.errors import Error, data_loss, invalid, unimplemented
from fnmesh_protos.model_files import WARM_UP_FILE
from fnmesh_protos.v1.serving_pb2 import PredictionLog
from fnmesh_server import limits
from fnmesh_server.serving import methods
from fnmesh_server.serving.methods import ModelCall
from fnmesh_server.serving.routes import Version
from fnmesh_storage.bundle.coding import extend_crc, mask
from fnmesh_storage.files import Folder
from fnmesh_storage.files.base import File

# A TFRecord is its length, the checksum of that, its bytes, and their checksum.
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")


def read_requests(folder: Folder) -> list[PredictionLog]:
    if not folder.exists(WARM_UP_FILE):
        return []
    logs: list[PredictionLog] = []
    with folder.open(WARM_UP_FILE) as file:
        for record in _records(file):
            if len(logs) == limits.MAX_WARM_UP_REQUESTS:
                raise invalid(
                    f"Number of warmup records exceeds the maximum ({limits.MAX_WARM_UP_REQUESTS}) "
                    f"in {file.label}; keep fewer"
                )
            try:
                logs.append(PredictionLog.FromString(record))
            except DecodeError:
                raise invalid(
                    f"Failed to parse warmup record in {file.label}; write PredictionLogs"
                ) from None
    return logs


def calls_of(log: PredictionLog, version: Version) -> list[ModelCall]:
    """Returns the calls that a request comes to. The model that it names does not matter."""
    match log.WhichOneof("log_type"):
        case "predict_log":
            request = log.predict_log.request
            inputs = {name: tensors.from_proto(tensor) for name, tensor in request.inputs.items()}
            return [
                methods.predict(version, request.model_spec.signature_name, inputs, request.output_filter)
            ]
        case "multi_inference_log":
            several = log.multi_inference_log.request
            given, tasks = several.input, [(task.model_spec, task.method_name) for task in several.tasks]
        case str(kind):
            one = getattr(log, kind).request
            method = methods.CLASSIFY if kind == "classify_log" else methods.REGRESS
            given, tasks = one.input, [(one.model_spec, method)]
        case _:
            raise unimplemented(
                "Unsupported log_type for warmup; log Predict, Classify, Regress or MultiInference"
            )
    examples = methods.serialize_examples(given)
    return [
        methods.on_examples(version, spec.signature_name, method, examples, False) for spec, method in tasks
    ]


def _records(file: File) -> Iterator[bytes]:
    offset = 0
    while offset < file.size:
        if offset + _HEADER.size > file.size:
            raise _corrupt(file, offset)
        header = file.read(offset, _HEADER.size)
        size, checksum = _HEADER.unpack(header)
        end = offset + _HEADER.size + size + _FOOTER.size
        if checksum != mask(extend_crc(0, header[:8])) or end > file.size:
            raise _corrupt(file, offset)
        record = file.read(offset + _HEADER.size, size)
        if _FOOTER.unpack(file.read(end - _FOOTER.size, _FOOTER.size)) != (mask(extend_crc(0, record)),):
            raise _corrupt(file, offset)
        yield record
        offset = end


def _corrupt(file: File, offset: int) -> Error:
    return data_loss(
        f"{file.label} has a corrupted record at {offset}; write it as a TFRecord file without compression"
    )
