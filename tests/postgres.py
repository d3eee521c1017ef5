"""A real PostgreSQL on loopback, which a test can stop and start. `make` installs it in build/postgres."""

import contextlib
import os
import shutil
import signal
import stat
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg
import pytest

from tests.server.support import PATIENCE, ROOT, eventually, free_port

PROGRAMS = ROOT / "build/postgres/bin"
# It refuses to run as root. Popen's own `user` would fork this process, which gRPC's threads do not survive.
_AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] if os.geteuid() == 0 else []


class Postgres:
    def __init__(self, host="127.0.0.1", port=None):
        if not PROGRAMS.exists():
            pytest.skip(
                "PostgreSQL is not installed; install micromamba, and run `make build/postgres/ready`"
            )
        self.host, self.port = host, port or free_port()
        self._programs, self._process = PROGRAMS.resolve(), None

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="fnmesh-postgres-"))
        if _AS_NOBODY:
            os.chown(self._folder, 65534, 65534)
            if not all(folder.stat().st_mode & stat.S_IXOTH for folder in self._programs.parents):
                # The checkout is in a folder that only root can enter.
                self._programs = shutil.copytree(self._programs.parent, self._folder / "own", True) / "bin"
        options = ["--username=fnmesh", "--auth=trust", "--no-sync", "--no-locale", "--encoding=UTF8"]
        assert self._run("initdb", *options).wait(PATIENCE) == 0, self.log
        with (self._folder / "data/pg_hba.conf").open("a") as rules:
            rules.write("host all all samenet trust\n")
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop(crashing=True)
        shutil.rmtree(self._folder)

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def start(self):
        self._process = self._run("postgres", "-h", self.host, "-p", str(self.port), "-k", "")
        eventually(self._answers)

    def stop(self, crashing=False):
        """A crash ends every process at once, and the next start recovers from the log."""
        self._process.send_signal(signal.SIGQUIT if crashing else signal.SIGINT)
        self._process.wait(PATIENCE)

    @contextlib.contextmanager
    def stopped(self, crashing=False):
        self.stop(crashing)
        try:
            yield
        finally:
            self.start()

    def new_database(self):
        """Returns the URL of a place for one mesh. It is a schema, since that is quicker to make."""
        name = f"mesh_{uuid.uuid4().hex}"
        run(self.url, f"CREATE SCHEMA {name}")
        return f"{self.url}?options=-csearch_path%3D{name}"

    @property
    def url(self):
        return f"postgresql://fnmesh@{self.host}:{self.port}/postgres"

    def _run(self, program, *args):
        with (self._folder / "log").open("a") as log:
            command = [*_AS_NOBODY, self._programs / program, "-D", self._folder / "data", *args]
            return subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)

    def _answers(self):
        assert self._process.poll() is None, self.log
        with contextlib.suppress(psycopg.OperationalError):
            return run(self.url, "SELECT 1")


def run(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None
