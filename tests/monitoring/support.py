"""A coordinator with an HTTP port, and ways to read it."""

import json
import shutil
import subprocess
import urllib.error
import urllib.request
from typing import NamedTuple

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.support import PATIENCE, Server, command, environment

TOKEN = "open:sesame"
WORKERS = [f"/job:worker/replica:0/task:{task}" for task in range(2)]


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


class Response(NamedTuple):
    status: int
    text: str
    headers: object


def get(url, headers=None, tls=None):
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
    )
    try:
        response = opener.open(urllib.request.Request(url, headers=headers or {}), timeout=PATIENCE)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return Response(response.status, response.read().decode(), response.headers)


class Watched(Server):
    """It logs every call, as JSON, to a file in `folder`."""

    def __init__(self, folder, *args, **options):
        self._log = folder / "log"
        super().__init__("--http=127.0.0.1:0", "--log-format=json", "--log-level=debug", *args, **options)

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                command(*self._args),
                env=environment(self.token),
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        assert self.process.stdout.readline() == f"listening on {self.address}\n", self._log.read_text()
        self.url = self.process.stdout.readline().removeprefix("status page at ").strip()

    def get(self, path, **options):
        return get(self.url + path, {"Authorization": f"Bearer {self.token}"}, **options)

    def metrics(self):
        return Metrics(self.get("metrics").text)

    def records(self):
        return [json.loads(line) for line in self._log.read_text().split("\n")[:-1] if line.startswith("{")]


class Metrics:
    def __init__(self, text):
        self.samples = [
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        ]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels."""
        found = [s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        assert found, f"there is no {name} with {labels}"
        return sum(found)

    def since(self, earlier):
        return lambda name, **labels: self(name, **labels) - earlier(name, **labels)
