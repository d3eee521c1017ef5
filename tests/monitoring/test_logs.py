import json
import subprocess
import sys

import numpy as np
import pytest

from tests.monitoring.support import WORKERS
from tests.server.functions import register
from tests.server.support import eventually, refused

FORGERY = '\n2026-01-01T00:00:00.000Z error fnmesh coordinator: forged\r\x1b[2J\u2028" code=OK'
SCRIPT = """
import logging, sys
from fnmesh_protos import logs, settings
logs.configure(settings.ServerSettings(log_format=sys.argv[1], log_level="info"), "coordinator")
logging.getLogger("fnmesh_server.example").debug("too fine")
logging.getLogger("library").info("not ours")
logging.getLogger("fnmesh_server.example").info(
    "%s", sys.argv[2], extra={"call_id": sys.argv[2], "code": "ABORTED"}, exc_info=ValueError(sys.argv[2])
)
"""


def logged(log_format):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, log_format, FORGERY], capture_output=True, check=True
    )
    return done.stderr.decode().splitlines()


def test_text_cannot_be_forged():
    first, *traceback = logged("text")
    assert first.isprintable() and first.endswith(r'\" code=OK" code=ABORTED')
    assert traceback and all(line.startswith("    ") and line.isprintable() for line in traceback)


def test_json_is_one_line_for_each_record():
    (record,) = map(json.loads, logged("json"))
    assert record["message"] == record["call_id"] == FORGERY
    assert (record["level"], record["process"], record["code"]) == ("info", "coordinator", "ABORTED")


@pytest.mark.parametrize(("divisor", "level", "code"), [(1, "debug", "OK"), (0, "info", "INVALID_ARGUMENT")])
def test_a_call_is_logged_under_its_id(server, mesh, divisor, level, code):
    def divide(x):
        return x // x

    function, call_id = register(mesh, divide, np.int32(1)), mesh.namespace + FORGERY
    if code == "OK":
        function(divisor, call_id=call_id)
    else:
        with refused(code):
            function(divisor, call_id=call_id)
    (record,) = eventually(
        lambda: [record for record in server.records() if record.get("call_id") == call_id]
    )
    wanted = {"level": level, "code": code, "namespace": mesh.namespace, "function": function.name}
    assert {**wanted, "worker": WORKERS[0]}.items() <= record.items()
    assert record["seconds"] > 0
