"""The options and the output that commands share."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

import fnmesh

DEFAULT_ADDRESS = "127.0.0.1:7420"

output = Console(highlight=False)
errors = Console(stderr=True, highlight=False)

_TLS = "TLS (the token is read from FNMESH_TOKEN)"
Address = Annotated[str, typer.Option(envvar="FNMESH_ADDRESS", metavar="HOST:PORT", help="The coordinator.")]
OptionalAddress = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Use this coordinator, and not a private mesh.")
]
Namespace = Annotated[str, typer.Option(help="The namespace of functions, variables and models.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Plugins = Annotated[
    list[str] | None, typer.Option("--plugin", metavar="MODULE", help="Import this plugin. Repeatable.")
]
TlsCa = Annotated[
    Path | None, typer.Option(exists=True, help="The authority to trust.", rich_help_panel=_TLS)
]
TlsCert = Annotated[
    Path | None, typer.Option(exists=True, help="This process's certificate.", rich_help_panel=_TLS)
]
TlsKey = Annotated[
    Path | None, typer.Option(exists=True, help="The certificate's key.", rich_help_panel=_TLS)
]
MutualTls = Annotated[
    bool, typer.Option("--mutual-tls", help="Require a certificate of every peer.", rich_help_panel=_TLS)
]

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes, or a number with a unit: 1GB is 1000**3, and 1GiB is 1024**3."""
    found = _SIZE.fullmatch(text.strip())
    if found is None or not float(found[1]):
        raise typer.BadParameter(f"{text!r} is not a size; write one such as 512MiB or 8GB")
    power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


Memory = Annotated[
    int | None,
    typer.Option(parser=parse_size, metavar="SIZE", help="The limit for each worker, such as 8GiB."),
]


def tls_of(ca: Path | None, cert: Path | None, key: Path | None) -> fnmesh.TLS | None:
    return fnmesh.TLS(ca, cert, key) if ca or cert or key else None


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
