import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fnmesh.cli.common import parse_size
from tests.functions import function, node, unary

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/variable_add.pbtxt"


def fnmesh(*args, status=0, **environment):
    done = subprocess.run(
        [sys.executable, "-m", "fnmesh", *map(str, args)],
        capture_output=True,
        text=True,
        env={**os.environ, "COLUMNS": "200", **environment},
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def there(mesh):
    return "--address", mesh.address, "--namespace", mesh.namespace


def test_run_starts_its_own_mesh_and_shows_what_ran_where():
    lines = [" ".join(line.split()) for line in fnmesh("run", EXAMPLE, 1, 2, "--explain").splitlines()]
    assert "identity float32[] 9." in lines
    assert "total task:1 CPU:0 3." in lines
    assert "mul Mul task:0 CPU:0 as requested 4 B, 4 B" in lines


def test_run_takes_literals_files_and_variables_and_leaves_the_mesh_as_it_was(mesh, there, tmp_path):
    np.save(tmp_path / "x.npy", np.float64(4))
    total = mesh.variable("total", 1.0)
    for args, wanted in (([-1.5, "2@/task:0"], 1.5), ([tmp_path / "x.npy", "@total"], 15)):
        assert json.loads(fnmesh("run", EXAMPLE, *args, "--json", *there))["identity"]["value"] == wanted
    assert (total.read(), list(mesh.variables), len(mesh.functions)) == (5, ["total"], 0)


@pytest.mark.parametrize(
    ("args", "message"),
    [([1], "takes 2 arguments"), (["one", 2], "'one' is not a literal"), (["absent.npy", 2], "absent.npy")],
)
def test_run_says_what_is_wrong(there, args, message):
    assert message in fnmesh("run", EXAMPLE, *args, *there, status=1)


def test_explain_needs_no_arguments(there, tmp_path):
    assert "its resource lives here" in fnmesh("explain", EXAMPLE, "--svg", tmp_path / "plan.svg", *there)
    assert "task:1 CPU:0" in (tmp_path / "plan.svg").read_text()


def test_ls_show_and_rm(mesh, there):
    name = "[red]<lambda>"
    mesh.register(unary(name))
    mesh.variable("v", [1.0, 2.0])
    assert name in fnmesh("ls", *there)
    assert "add --variable" in fnmesh("rm", "v", *there, status=1)
    listed = json.loads(fnmesh("ls", "--json", *there))
    assert (listed["functions"][0]["inputs"], listed["variables"][0]["shape"]) == (["x: float32"], [2])
    assert "Neg" in fnmesh("show", name, *there)
    assert json.loads(fnmesh("show", name, "--json", *there))["node_def"][0]["op"] == "Neg"
    assert "'absent'" in fnmesh("rm", name, "absent", *there, status=1)
    assert json.loads(fnmesh("rm", name, "--json", *there)) == {"removed": [name]}
    fnmesh("rm", "--variable", "v", *there)
    assert (len(mesh.functions), len(mesh.variables)) == (0, 0)


def test_ls_shows_shards(mesh, there):
    assert "is empty" in fnmesh("ls", *there)
    mesh.variable("table", np.zeros((5, 2), np.float32), ["/task:0", "/task:1"], shards=2)
    assert "2 shards on task:0 CPU:0, task:1 CPU:0" in fnmesh("ls", *there)
    (listed,) = json.loads(fnmesh("ls", "--json", *there))["variables"]
    assert [shard["rows"] for shard in listed["shards"]] == [3, 2]


def test_the_address_and_tls_come_from_the_environment(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert f"{address}: nothing listens there" in fnmesh("ls", status=1, FNMESH_ADDRESS=address)
        (tmp_path / "ca.pem").write_text("not a certificate")
        said = fnmesh("status", status=1, FNMESH_ADDRESS=address, FNMESH_TLS_CA=str(tmp_path / "ca.pem"))
        assert "cannot use the TLS files" in said


def test_a_missing_file_is_not_sought_on_a_mesh():
    assert "no file or folder 'absent'" in fnmesh("run", "absent", status=1)


def test_ops_and_check_need_no_server(tmp_path):
    assert len(fnmesh("ops").split()) > 500
    assert "everything is supported" in fnmesh("check", EXAMPLE)
    needy = function("f", node("a", "Frobnicate", "x"), node("b", "ReadFile", "a:y:0"), result="b:contents:0")
    (tmp_path / "f.pb").write_bytes(needy.SerializeToString())
    missing = json.loads(fnmesh("check", tmp_path / "f.pb", "--json", status=1))["missing"]
    assert [(item["node"], item["problem"].split()[-1]) for item in missing] == [
        ("a", "Frobnicate"),
        ("b", "ReadFile"),
    ]


def test_sizes():
    assert [parse_size(text) for text in ("1024", "160MiB", "1.5 GB", "2k")] == [
        1024,
        160 << 20,
        1_500_000_000,
        2000,
    ]
