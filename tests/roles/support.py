"""A mesh with a file of tokens, every port open, and its log in a file."""

import contextlib
import http.client
import json
import subprocess

from fnmesh import op
from fnmesh_protos.settings import READY_PREFIX
from tests.models.support import command as cli
from tests.server.functions import ONE
from tests.server.support import PATIENCE, Server, command, environment, free_port

ROOT_TOKEN = "correct horse"


class Guarded(Server):
    def __init__(self, folder, *args, workers=1):
        self.file, self.files, self._log = folder / "tokens.json", folder / "files", folder / "log"
        self.page, self.serving, self.rest = (f"127.0.0.1:{free_port()}" for _ in range(3))
        ports = ("--http", self.page, "--serving", self.serving, "--rest", self.rest)
        flags = ("--tokens", self.file, "--allow", self.files, "--log-format", "json", *ports, *args)
        super().__init__(*flags, workers=workers, token=ROOT_TOKEN)
        self.new_token("first", "call")

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                command(*self._args),
                env=environment(self.token),
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        assert self.process.stdout.readline() == f"{READY_PREFIX}{self.address}\n", self._log.read_text()

    def edit(self, *args):
        result = cli(*args, "--tokens", self.file)
        assert result.exit_code == 0, result.output
        return result.stdout.strip()

    def new_token(self, name, role, *namespaces):
        return self.edit("token", "create", name, "--role", role, *(f"--namespace={x}" for x in namespaces))

    def logged(self, **wanted):
        """Returns the records that have all these fields."""
        lines = (line for line in self._log.read_text().splitlines(True) if line.endswith("}\n"))
        return [record for record in map(json.loads, lines) if wanted.items() <= record.items()]


def wait_at(gate):
    return op.TestGate(ONE, gate)


def fetch(address, path, token, namespace="default", body=None):
    """Returns the status and the text."""
    headers = {"fnmesh-namespace": namespace, **({"Authorization": f"Bearer {token}"} if token else {})}
    with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request("GET" if body is None else "POST", path, body and json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
