"""The command that stands in for `tensorflow_model_server`.

Its flags are read with argparse, since Typer cannot take both `--flag` and `--flag=false`.
"""

import argparse
import os
import sys
from typing import Any

import typer

import fnmesh
from fnmesh.cli.common import parse_size
from fnmesh_protos import machine
from fnmesh_protos.errors import invalid
from fnmesh_protos.settings import ServerSettings, ServingSettings
from fnmesh_protos.transport import link

app = typer.Typer()

_LOOPBACK = "127.0.0.1"


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "1", "false", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "1")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 0")
    return int(text)


# Each flag with its default, whose type is the flag's own, and its meaning.
_THEIRS: dict[str, tuple[Any, str]] = {
    "port": (8500, "the port for gRPC, or 0 for none"),
    "grpc_socket_path": ("", "a Unix socket for gRPC"),
    "grpc_channel_arguments": ("", "options for the gRPC server, as NAME=VALUE with commas"),
    "ssl_config_file": ("", "an SSLConfig, for gRPC"),
    "rest_api_port": (0, "the port for REST, or 0 for none"),
    "rest_api_timeout_in_ms": (30_000, "the time that a REST request may take"),
    "rest_api_enable_cors_support": (False, "let pages of any site call the REST API"),
    "monitoring_config_file": ("", "a MonitoringConfig, for metrics on the REST port"),
    "model_name": ("default", "the name of the one model"),
    "model_base_path": ("", "its folder of numbered versions, or a URL"),
    "model_config_file": ("", "a ModelServerConfig, in place of those two"),
    "model_config_file_poll_wait_seconds": (0.0, "how often to read it again, or 0 for never"),
    "file_system_poll_wait_seconds": (1.0, "how often to look for versions, or 0 for once"),
    "saved_model_tags": ("", "the tags of the graph to load, with commas"),
    "allow_version_labels_for_unavailable_models": (
        False,
        "let a new label name a version that is not loaded",
    ),
    "max_num_load_retries": (5, "how often to try a version again whose files have not changed"),
    "load_retry_interval_micros": (60_000_000, "the time between those tries"),
    "enable_model_warmup": (True, "replay each version's warm-up file"),
    "num_request_iterations_for_warmup": (1, "how often"),
    "enable_signature_method_name_check": (False, "hold Classify and Regress to their own signatures"),
    "enable_batching": (False, "run concurrent requests in batches"),
    "batching_parameters_file": ("", "the BatchingParameters for that"),
    "enable_per_model_batching_parameters": (False, "prefer a model's assets.extra/batching_params.pbtxt"),
    "tensorflow_intra_op_parallelism": (
        0,
        "threads for each worker; by default, they share the cores evenly",
    ),
    "tensorflow_session_parallelism": (0, "the same"),
}
_OURS: dict[str, tuple[Any, str]] = {
    "host": (_LOOPBACK, "where the two ports listen; 0.0.0.0 for every interface"),
    "workers": (1, "how many workers to start"),
    "replicas": (0, "of each model that only reads; by default, one on every worker"),
    "front-ends": (0, "processes that take the requests; by default, one to every two workers"),
    "gpus": (0, "for each worker"),
    "allow-tf32": (True, "let GPUs multiply float32 faster and less precisely"),
    "deterministic": (False, "make equal requests give equal bits on GPUs too, which is slower"),
    "memory": ("", "the most that each worker may hold, such as 8GiB"),
    "http": ("", "HOST:PORT for the status page, the probes and the metrics"),
    "listen": ("", "HOST:PORT for the coordinator, so that workers and front ends can join"),
    "state": ("", "a folder that keeps the models, and what they write, across crashes"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "fnmesh model-server",
        description="Serves models as tensorflow_model_server does. Its other flags are ignored.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"fnmesh {fnmesh.__version__}")
    theirs, ours = (
        parser.add_argument_group(f"{owner} flags") for owner in ("TensorFlow Serving's", "fnmesh's")
    )
    for group, flags in ((theirs, _THEIRS), (ours, _OURS)):
        for name, (default, meaning) in flags.items():
            kind: dict[str, Any] = {
                "type": _count if group is ours and isinstance(default, int) else type(default)
            }
            if isinstance(default, bool):
                kind = {"type": _truth, "nargs": "?", "const": True}
            shown = f" (default: {default})" if default else ""
            metavar = {bool: "BOOL", str: "TEXT"}.get(type(default), "N")
            group.add_argument(f"--{name}", default=default, metavar=metavar, help=meaning + shown, **kind)
    ours.add_argument(
        "--allow", action="append", default=[], metavar="PREFIX", help="a URL that a reload may name"
    )
    ours.add_argument("--plugin", action="append", default=[], metavar="MODULE", help="a module to import")
    ours.add_argument("--log-format", choices=["text", "json"], default="text")
    ours.add_argument("--log-level", choices=["debug", "info", "warning", "error"], default="warning")
    return parser


@app.command(
    "model-server",
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def model_server(context: typer.Context) -> None:
    """Serve models as tensorflow_model_server does, with its flags."""
    given, ignored = _parser().parse_known_args(context.args)
    serving = _serving(given, ignored)
    if not (given.workers or given.listen):
        raise invalid("a model server needs a worker; start one, or pass --listen so that some can join")
    shared = max(machine.cores() // given.workers, 1) if given.workers else 0
    settings = ServerSettings(
        workers=given.workers,
        threads=max(given.tensorflow_intra_op_parallelism, 0)
        or max(given.tensorflow_session_parallelism, 0)
        or shared,
        gpus=given.gpus,
        allow_tf32=given.allow_tf32,
        deterministic=given.deterministic,
        memory=parse_size(given.memory) if given.memory else 0,
        listen=given.listen,
        http=given.http,
        state=given.state or None,
        allow=tuple(given.allow),
        plugins=tuple(given.plugin),
        log_format=given.log_format,
        log_level=given.log_level,
        serving=serving,
    )
    os.execv(sys.executable, settings.command())


def _serving(given: argparse.Namespace, ignored: list[str]) -> ServingSettings:
    if not (given.model_base_path or given.model_config_file):
        raise invalid("Both --model_base_path and --model_config_file are empty; give one of them")
    if not (given.port or given.grpc_socket_path):
        raise invalid("At least one of --port or --grpc_socket_path must be set")
    if given.port and given.port == given.rest_api_port:
        raise invalid("--rest_api_port cannot be same as --port; choose another")
    grpc, rest = (
        link.join_address(given.host.strip("[]"), port) if port else ""
        for port in (given.port, given.rest_api_port)
    )
    for address in filter(None, (grpc, rest, given.listen, given.http)):
        link.split_address(address)
    notes = [f"{flag} means nothing here, and is ignored" for flag in _with_values(ignored)]
    if given.host == _LOOPBACK:
        notes.append("only this machine can connect; pass --host=0.0.0.0 to listen on every interface")
    return ServingSettings(
        grpc=grpc,
        rest=rest,
        socket_path=given.grpc_socket_path and os.path.abspath(given.grpc_socket_path),
        front_ends=given.front_ends,
        is_model_server=True,
        notes=notes,
        rest_seconds=given.rest_api_timeout_in_ms / 1000,
        allows_cors=given.rest_api_enable_cors_support,
        grpc_options=given.grpc_channel_arguments,
        ssl_file=given.ssl_config_file,
        monitoring_file=given.monitoring_config_file,
        checks_methods=given.enable_signature_method_name_check,
        model_name=given.model_name,
        base_path=given.model_base_path,
        config_file=given.model_config_file,
        config_poll_seconds=given.model_config_file_poll_wait_seconds,
        poll_seconds=given.file_system_poll_wait_seconds,
        tags=given.saved_model_tags,
        replicas=given.replicas,
        allows_early_labels=given.allow_version_labels_for_unavailable_models,
        warm_up_rounds=max(given.num_request_iterations_for_warmup, 1) if given.enable_model_warmup else 0,
        load_retries=given.max_num_load_retries,
        load_retry_seconds=given.load_retry_interval_micros / 1e6,
        batches=given.enable_batching,
        batching_file=given.batching_parameters_file,
        batches_per_model=given.enable_per_model_batching_parameters,
    )


def _with_values(words: list[str]) -> list[str]:
    """Joins each flag with the words that follow it."""
    flags: list[str] = []
    for word in words:
        if flags and not word.startswith("-"):
            flags[-1] += f" {word}"
        else:
            flags.append(word)
    return flags
