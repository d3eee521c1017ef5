"""The options and the output that commands share."""

import json
import re
from typing import Annotated, Any

import typer
from rich.console import Console

output = Console(highlight=False)
errors = Console(stderr=True, highlight=False)

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Plugins = Annotated[
    list[str] | None, typer.Option("--plugin", metavar="MODULE", help="Import this plugin. Repeatable.")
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
    typer.Option(parser=parse_size, metavar="SIZE", help="Room for variables on each worker, such as 8GiB."),
]


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
