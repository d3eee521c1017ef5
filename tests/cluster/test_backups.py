"""The manual's steps for backup and restore, with a worker that joined and stays up through them."""

import re
import subprocess

import numpy as np

from tests.server.support import PATIENCE, PLUGIN, ROOT, Command, Server, await_workers


def follow_the_manual(step, folder):
    page = (ROOT / "docs" / "operations.md").read_text()
    (block,) = (block for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL) if step in block)
    script = "\n".join(line for line in block.splitlines() if not line.startswith("kill"))
    subprocess.run(["sh", "-ec", script.replace("/var/lib/fnmesh", ".")], cwd=folder, check=True)


def test_a_restored_backup_replaces_what_a_running_worker_holds(tmp_path):
    def while_stopped(step):
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        follow_the_manual(step, tmp_path)
        server.restart()

    with (
        Server("--state", tmp_path / "state", workers=0) as server,
        Command("worker", "--join", server.address, "--task", 0, *PLUGIN),
    ):
        with server.connect() as mesh:
            await_workers(mesh, 1)
            total = mesh.variable("total", np.int64(1))
            while_stopped("-czf")
            total.assign(np.int64(2))
            mesh.variable("later", np.int64(3))
        while_stopped("-xzf")
        with server.connect() as mesh:
            assert {name: variable.read() for name, variable in mesh.variables.items()} == {"total": 1}
