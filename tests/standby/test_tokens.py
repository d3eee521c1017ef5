"""Roles, quotas and backups work as before on the coordinator that takes over."""

import contextlib
import shutil

import numpy as np

import fnmesh
from tests.models.support import command
from tests.server.functions import ONE, add, register
from tests.server.support import await_workers, eventually, long_test, refused, run_to_end
from tests.standby.support import Coordinator, Steps, Worker


def run(*args):
    result = command(*args)
    assert result.exit_code == 0, result.output
    return result.stdout.strip()


@long_test
def test_tokens_and_a_backup_outlive_the_leader(postgres, tmp_path, monkeypatch):
    url, files = postgres.new_database(), [tmp_path / "a.json", tmp_path / "b.json"]
    run("quota", "set", "default", "--memory", "1MiB", "--tokens", files[0])
    shutil.copy(*files)
    roles = {"ops": "admin", "team": "write", "gone": "write", "reader": "call", "machine": "worker"}
    tokens = {
        name: run("token", "create", name, "--role", roles[name], "--tokens", files[0]) for name in roles
    }
    with contextlib.ExitStack() as stack:
        leader, standby = (Coordinator(url, "--tokens", file, "--lease", 1) for file in files)
        stack.enter_context(leader).becomes("leader")
        stack.enter_context(standby).becomes("standby")
        # The standby is asked first, and has yet to be given these tokens.
        address = f"{standby.address},{leader.address}"
        for worker in (Worker(address, 0), Worker(address, 1)):
            worker.variables = {"FNMESH_TOKEN": tokens["machine"]}
            stack.enter_context(worker)
        team, gone, reader = (
            stack.enter_context(fnmesh.connect(address, token=tokens[name]))
            for name in ("team", "gone", "reader")
        )
        await_workers(team, 2)
        steps, count = Steps(team), team.variable("count", np.int64(0))
        adding = register(team, add, count, ONE).name
        assert [mesh.call(adding, count, ONE, call_id="same") for mesh in (team, gone)] == [[1], [2]]
        steps.take()

        run("token", "revoke", "gone", "--tokens", files[0])
        shutil.copy(*files)
        leader.kill()
        standby.becomes("leader")
        assert team.call(adding, count, ONE, call_id="same") == [1]
        with refused("UNAUTHENTICATED"):
            gone.call(adding, count, ONE, call_id="same")
        with refused("PERMISSION_DENIED", "reader"):
            reader.call(adding, count, ONE, call_id="same")
        with refused("RESOURCE_EXHAUSTED", "holds 4,0.. of its quota"):
            team.variable("large", np.zeros((1 << 20) - 100, np.int8))
        steps.take()
        assert team.variables["total"].info.copies

        monkeypatch.setenv("FNMESH_TOKEN", tokens["ops"])
        run("backup", tmp_path / "backup", "--address", address)
        eventually(lambda: any(record["action"] == "Backup" for record in standby.logged("changed")))
        steps.take()
        standby.stop()
        # The workers are still running, with later values than the backup's.
        restored = postgres.new_database()
        assert run_to_end("copy-state", tmp_path / "backup", restored).returncode == 0
        leader.args = tuple(restored if arg == url else arg for arg in leader.args)
        leader.start()
        steps.count -= 1
        steps.check()
        steps.take()
        assert reader.variables["count"].read() == 2
