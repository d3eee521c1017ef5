"""The manual's steps for backup and restore, with a worker that joined and stays up through them."""

import re
import shlex
import subprocess

import numpy as np

from tests.server.support import (
    PATIENCE,
    PLUGIN,
    ROOT,
    Command,
    Server,
    await_workers,
    command,
    environment,
    long_test,
)


def follow_the_manual(step, folder, address):
    page = (ROOT / "docs" / "operations.md").read_text()
    (block,) = (block for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL) if step in block)
    script = block.replace("/var/lib/fnmesh", ".").replace("fnmesh ", f"{shlex.join(command())} ")
    variables = {**environment(), "FNMESH_ADDRESS": address}
    subprocess.run(["sh", "-ec", script], cwd=folder, env=variables, check=True)


@long_test
def test_a_restored_backup_replaces_what_a_running_worker_holds(tmp_path):
    with (
        Server("--state", tmp_path / "state", workers=0) as server,
        Command("worker", "--join", server.address, "--task", 0, *PLUGIN),
    ):
        with server.connect() as mesh:
            await_workers(mesh, 1)
            total = mesh.variable("total", np.int64(1))
            follow_the_manual("fnmesh backup", tmp_path, server.address)
            total.assign(np.int64(2))
            mesh.variable("later", np.int64(3))
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        follow_the_manual("state.old", tmp_path, server.address)
        server.restart()
        with server.connect() as mesh:
            assert {name: variable.read() for name, variable in mesh.variables.items()} == {"total": 1}
