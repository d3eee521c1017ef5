"""Sets up a server's log: lines of text or of JSON, on standard error.

What a record is given as `extra` becomes its fields. Users choose names and call ids, and their data gets
into messages, so nothing in a record can start a line that looks like another record.
"""

import json
import logging
import re
from datetime import UTC, datetime
from typing import Any

from fnmesh_protos.settings import Settings

_PACKAGES = ("fnmesh_protos", "fnmesh_graph", "fnmesh_storage", "fnmesh_worker", "fnmesh_server")
_NOT_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_BARE_WORD = re.compile(r"[\w./:+-]+", re.ASCII)


def configure(settings: Settings, process_name: str) -> None:
    """Sets up the process's log. `process_name` is "coordinator", "worker" or "front end"."""
    handler = logging.StreamHandler()
    handler.setFormatter(_json(process_name) if settings.log_format == "json" else _Text(process_name))
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    # Below warnings, the libraries' chatter would drown ours.
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.captureWarnings(True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(level)


class _Text(logging.Formatter):
    def __init__(self, process_name: str) -> None:
        super().__init__()
        self._process_name = process_name

    def format(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={_quoted(value)}" for name, value in _fields(record).items())
        heading = f"{_time(record)} {record.levelname.lower()} fnmesh {self._process_name}"
        lines = [f"{heading}: {record.getMessage().rstrip()}{fields}"]
        if record.exc_info:
            lines += (f"    {line}" for line in self.formatException(record.exc_info).splitlines())
        return "\n".join(map(_escaped, lines))


def _json(process_name: str) -> logging.Formatter:
    from pythonjsonlogger.json import JsonFormatter

    class Json(JsonFormatter):
        def add_fields(self, data: dict[str, Any], record: logging.LogRecord, given: dict[str, Any]) -> None:
            data.update(time=_time(record), level=record.levelname.lower(), process=process_name)
            super().add_fields(data, record, given)

    return Json(["message"])


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if name not in _NOT_FIELDS}


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def _quoted(value: object) -> str:
    return text if _BARE_WORD.fullmatch(text := str(value)) else json.dumps(text, ensure_ascii=False)


def _escaped(line: str) -> str:
    return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
