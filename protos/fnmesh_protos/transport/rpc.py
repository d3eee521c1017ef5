"""What both ends of the gRPC service agree on: channel options, the token, and failures."""

import os
from collections.abc import Sequence
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor

from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.transport.tls import TLS
from fnmesh_protos.v1.mesh_pb2 import Failure

# Or gRPC prints a line whenever a coordinator goes away. It reads this when first used.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

TOKEN_VARIABLE = "FNMESH_TOKEN"
FAILURE_TRAILER = "fnmesh-error-bin"
# Sent as a stream opens, so that its client can tell one that broke from one that never worked.
OPENED_HEADER = ("fnmesh-stream", "open")
# A tensor larger than this travels in chunks of this size.
CHUNK_BYTES = 1 << 20
MAX_MESSAGE_BYTES = (1 << 31) - 1
# Stock clients allow 8 KiB of trailers. The details are percent-encoded, which can triple them.
_TRAILER_BYTES = {"message": 3000, "function": 200, "node": 200, "source": 600}
_DETAILS_BYTES = 1200
_KEEPALIVE_MS = 5000

OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_metadata_size", 1 << 17),
    ("grpc.keepalive_time_ms", _KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", 2 * _KEEPALIVE_MS),
    ("grpc.http2.ping_timeout_ms", 2 * _KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
]
SERVER_OPTIONS = [
    *OPTIONS,
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", _KEEPALIVE_MS // 2),
    ("grpc.keepalive_permit_without_calls", 1),
]
_CLIENT_OPTIONS = [
    *OPTIONS,
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),  # or http_proxy would apply even to loopback
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, the time allowed for connecting
    ("grpc.max_reconnect_backoff_ms", 1000),
]
_CODES = {code.value[0]: code for code in grpc.StatusCode}


def open_channel(address: str, tls: TLS | None, api: Any = grpc) -> Any:
    """Opens a channel through `grpc` or `grpc.aio`. It connects when it is first used."""
    if tls is None:
        return api.insecure_channel(address, _CLIENT_OPTIONS)
    return api.secure_channel(address, tls.channel_credentials(), _CLIENT_OPTIONS)


def bind_method(channel: Any, method: MethodDescriptor) -> Any:
    """Returns what a generated stub would hold for the method."""
    arity = {False: "unary", True: "stream"}
    return getattr(channel, f"{arity[method.client_streaming]}_{arity[method.server_streaming]}")(
        f"/{method.containing_service.full_name}/{method.name}",
        request_serializer=message_factory.GetMessageClass(method.input_type).SerializeToString,
        response_deserializer=message_factory.GetMessageClass(method.output_type).FromString,
    )


def credentials(token: str | None) -> Sequence[tuple[str, str]]:
    if token and not (token.isascii() and token.isprintable() and token == token.strip()):
        raise invalid("the token must be printable ASCII, with no space or line break at its ends")
    return [("authorization", f"Bearer {token}")] if token else []


def to_failure(error: Error) -> Failure:
    texts = {name: getattr(error, name) or "" for name in ("message", "function", "node", "worker", "source")}
    # An attribute's bytes may have brought lone surrogates into a message.
    return Failure(
        code=error.code.value[0],
        **{name: text.encode(errors="replace").decode() for name, text in texts.items()},
    )


def from_failure(failure: Failure) -> Error:
    code = _CODES.get(failure.code, grpc.StatusCode.UNKNOWN)
    error = Error(
        code, failure.message, failure.function or None, failure.node or None, failure.worker or None
    )
    error.source = failure.source or None
    return error


def to_status(error: Error) -> tuple[grpc.StatusCode, str, tuple[tuple[str, bytes], ...]]:
    """Returns the code, details and trailers with which to end an RPC."""
    failure = to_failure(error)
    for name, size in _TRAILER_BYTES.items():
        setattr(failure, name, _cut(getattr(failure, name), size))
    details = _cut(str(from_failure(failure)), _DETAILS_BYTES)
    return error.code, details, ((FAILURE_TRAILER, failure.SerializeToString()),)


def _cut(text: str, size: int) -> str:
    return text.encode()[:size].decode(errors="ignore")


def reported_error(error: Any) -> Error | None:
    """Returns the error with which the coordinator ended an RPC, or None if the connection is to blame."""
    trailers = dict(iter(error.trailing_metadata() or ()))
    return (
        from_failure(Failure.FromString(trailers[FAILURE_TRAILER])) if FAILURE_TRAILER in trailers else None
    )
