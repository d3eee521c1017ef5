"""Reads and checks TensorFlow Serving's config files, which are in protobuf's text format."""

import os
import re
from collections.abc import Sequence
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from fnmesh_graph.library import check_name
from fnmesh_protos import model_files, text_messages
from fnmesh_protos.errors import failed_precondition, invalid
from fnmesh_protos.settings import ServingSettings
from fnmesh_protos.v1 import serving_config_pb2 as pb
from fnmesh_server.serving.batching import BatchingPolicy
from fnmesh_storage.files import Access, Folder

M = TypeVar("M", bound=Message)

_METRICS_PATH = "/monitoring/prometheus/metrics"


def read(kind: type[M], path_or_url: str) -> M:
    """Reads a file that the operator named, wherever it is."""
    return read_from(kind, *Access(["/", path_or_url.rpartition("/")[0] or "/"]).split(path_or_url))


def read_from(kind: type[M], folder: Folder, name: str) -> M:
    message = kind()
    try:
        text_messages.parse(text_messages.decode(folder.read(name)), message)
    except ValueError as error:
        raise invalid(
            f"Invalid protobuf file: '{folder.describe(name)}'. "
            f"Error parsing text-format tensorflow.serving.{kind.DESCRIPTOR.name}: {error}"
        ) from None
    return message


def read_models(settings: ServingSettings) -> list[pb.ModelConfig] | None:
    """Returns the models that the flags or the config file ask for, or None if neither says anything."""
    if settings.config_file:
        config = read(pb.ModelServerConfig, settings.config_file)
        # An editor may have emptied the file to write it anew, which must not unload everything.
        if not config.HasField("model_config_list"):
            return None
        models = list(config.model_config_list.config)
    elif settings.base_path:
        models = [pb.ModelConfig(name=settings.model_name, base_path=settings.base_path)]
    else:
        return None
    for model in models:
        if model.base_path and not model_files.is_url(model.base_path):
            model.base_path = os.path.abspath(model.base_path)
    check_models(models)
    return models


def check_models(models: Sequence[pb.ModelConfig]) -> None:
    names = set()
    for model in models:
        check_name("model", model.name)
        if model.name in names:
            raise invalid(f"Illegal to list model {model.name} multiple times in config list; keep one")
        names.add(model.name)
        if not (model_files.is_url(model.base_path) or os.path.isabs(model.base_path)):
            raise invalid(
                f"Expected model {model.name} to have an absolute path or URI; "
                f"got base_path()={model.base_path}"
            )
        if model.model_platform not in ("", "tensorflow") or model.model_type == model.OTHER:
            raise invalid(
                f"Model {model.name} requests unsupported platform {model.model_platform or 'OTHER'}; "
                'write model_platform: "tensorflow"'
            )


def read_batching(settings: ServingSettings) -> pb.BatchingParameters | None:
    """Returns the parameters for models that have none of their own, or None if those are not batched."""
    if not settings.batches:
        if settings.batching_file:
            raise failed_precondition("--batching_parameters_file is set without --enable_batching; add that")
        return None
    given = read(pb.BatchingParameters, settings.batching_file) if settings.batching_file else None
    BatchingPolicy.of(parameters := given or pb.BatchingParameters())
    return parameters


def read_metrics_path(settings: ServingSettings) -> str:
    """Returns the path of the metrics on the REST port, or nothing if they are not served there."""
    if not settings.monitoring_file:
        return ""
    prometheus = read(pb.MonitoringConfig, settings.monitoring_file).prometheus_config
    return prometheus.path or _METRICS_PATH if prometheus.enable else ""


def read_credentials(settings: ServingSettings) -> grpc.ServerCredentials | None:
    if not settings.ssl_file:
        return None
    given = read(pb.SSLConfig, settings.ssl_file)
    needed = ["server_key", "server_cert", *(["custom_ca"] if given.client_verify else [])]
    for name in needed:
        if "-----BEGIN " not in getattr(given, name):
            raise invalid(
                f"{name} in {settings.ssl_file} is not PEM text; give the file's contents, not its path"
            )
    identity = given.server_key.encode(), given.server_cert.encode()
    return grpc.ssl_server_credentials([identity], given.custom_ca.encode() or None, given.client_verify)


def grpc_options(settings: ServingSettings) -> dict[str, str | int]:
    options: dict[str, str | int] = {}
    for pair in filter(None, settings.grpc_options.split(",")):
        name, equals, value = pair.partition("=")
        if not equals:
            raise invalid(
                f"--grpc_channel_arguments has {pair!r}; write each as NAME=VALUE, with commas between"
            )
        options[name] = (
            int(value) if re.fullmatch(r"-?[0-9]{1,10}", value) and abs(int(value)) < 1 << 31 else value
        )
    return options


def check_front_end(settings: ServingSettings) -> None:
    """Raises now what a front end would find wrong once the models are loaded."""
    read_metrics_path(settings)
    read_credentials(settings)
    grpc_options(settings)
