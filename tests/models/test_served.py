"""A server that reads URLs, and the command line."""

import json
import os
import shutil
import uuid

import pytest
import s3fs
import tensorflow as tf

import fnmesh
from tests.models.exports import v1
from tests.models.support import command, scale_of, serving
from tests.storage.support import fails


@pytest.mark.usefixtures("no_proxies")
def test_a_server_touches_only_the_allowed_prefixes(doubler, tripler, web, s3_endpoint, tmp_path):
    shutil.copytree(doubler, web.root / "public/doubler")
    shutil.copytree(doubler, web.root / "private/doubler")
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": s3_endpoint}
    store, bucket = s3fs.S3FileSystem(**options, client_kwargs={"region_name": "eu-west-1"}), uuid.uuid4().hex
    store.mkdir(bucket)
    store.put(str(tripler), f"{bucket}/ranker/7", recursive=True)
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "FSSPEC_S3": json.dumps(options),
        "AWS_DEFAULT_REGION": "eu-west-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    allowed = [f"--allow={prefix}" for prefix in (f"{web.url}/public", f"s3://{bucket}", tmp_path / "saves")]
    with serving(*allowed, "--cache-block=4KiB", env=env) as address, fnmesh.connect(address) as mesh:
        assert scale_of(mesh.load(f"{web.url}/public/doubler")) == 2
        model = mesh.load(f"s3://{bucket}/ranker")
        assert (model.name, model.version, scale_of(model)) == ("ranker", 7, 3)
        assert scale_of(mesh.load(tripler, name="uploaded")) == 3
        for url in (f"{web.url}/private/doubler", f"{web.url}/public/../private/doubler", doubler.as_uri()):
            with fails("PERMISSION_DENIED"):
                mesh.load(url, name="refused")
        assert not any("private" in path for path in web.requests)

        variable = mesh.variable("v", 0)
        for value, prefix in enumerate((f"s3://{bucket}/saves/step", tmp_path / "saves/step"), 1):
            variable.assign(value)
            mesh.save(prefix)
            variable.assign(0)
            mesh.restore(prefix)
            assert variable.read() == value
        for action in (mesh.save, mesh.restore):
            with fails("PERMISSION_DENIED", "--allow"):
                action(tmp_path / "step")


def test_commands_for_a_running_mesh(mesh, doubler):
    def run(*args):
        done = command(*args, "--address", mesh.address, "--namespace", mesh.namespace)
        assert done.exit_code == 0, done.stderr
        return done.stdout

    assert "float32[?, 3]" in run("load", doubler, "--name", "m", "--warmup", "x=[[1,2,3]]")
    (listed,) = json.loads(run("ls", "--json"))["models"]
    assert listed == json.loads(run("show", "m", "--json"))
    assert listed["signatures"]["spin"]["inputs"] == {"steps": {"dtype": "int64", "shape": []}}
    assert json.loads(run("run", "m", "--signature", "count", "--json"))["count"]["value"] == 1
    assert json.loads(run("run", doubler, "[[1,2,3]]", "--json"))["y"]["value"] == [[3, 5, 7]]
    assert run("unload", "m") == "unloaded m\n" and not mesh.models


@pytest.mark.long
def test_commands_that_need_no_mesh(doubler, tmp_path):
    ran = command("run", doubler, "x=[[1,2,3]]", "--workers", 1)
    assert "[[3., 5., 7.]]" in ran.stdout, ran.stderr
    assert "Signature spin" in command("show", doubler).stdout
    assert "everything is supported" in command("check", doubler).stdout
    (tmp_path / "model.keras").write_bytes(b"PK")
    with fails("INVALID_ARGUMENT", r"model\.export"):
        command("show", tmp_path / "model.keras")

    with tf.Graph().as_default() as graph:
        name = v1.placeholder(tf.string, [], "name")
        tf.io.read_file(name)
        tf.identity(name, "same")
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    whole = command("check", tmp_path / "graph.pb")
    assert whole.exit_code == 1 and "op ReadFile" in whole.stdout
    assert command("check", tmp_path / "graph.pb", "--output", "same").exit_code == 0
