"""Watched folders, version policies, labels, and configs that change."""

import shutil
import uuid

import numpy as np
import pytest
from tensorflow_serving.apis import regression_pb2

import fnmesh
from tests.models.conftest import doubler  # noqa: F401
from tests.models.support import memory_used
from tests.server.support import eventually, refused
from tests.serving import exports
from tests.serving.support import ModelServer, predict_request, under_load


@pytest.fixture(scope="module")
def own_server(tmp_path_factory, plus):
    folder = tmp_path_factory.mktemp("own")
    exports.publish(plus[2], folder / "first/1")
    (folder / "models").write_text(
        f'model_config_list {{ config {{ name: "first" base_path: "{folder}/first" }} }}'
    )
    polls = ("--model_config_file_poll_wait_seconds=0.1", "--file_system_poll_wait_seconds=0.1")
    with ModelServer(f"--model_config_file={folder}/models", *polls) as server:
        server.folder = folder
        yield server


@pytest.fixture
def watched(own_server, tmp_path, plus):
    """The config of a model with version 1 in service."""
    config = {"name": uuid.uuid4().hex, "base_path": str(tmp_path / "base")}
    exports.publish(plus[2], tmp_path / "base/1")
    assert own_server.reload(config)[0] == "OK"
    return config


def test_the_config_file_is_followed_unless_it_is_wrong(own_server, plus):
    server, file = own_server, own_server.folder / "models"
    assert server.predict("first") == (1, {"y": [3]})
    exports.publish(plus[3], server.folder / "second/7")
    good = file.read_text().replace("first", "second")
    file.write_text(good)
    eventually(lambda: (server.states("first"), server.states("second")) == ({1: "END"}, {7: "AVAILABLE"}))
    for text in ("", "model_config_list {"):
        file.write_text(text)
        exports.publish(plus[2], server.folder / f"second/{len(text) + 8}")
        eventually(lambda text=text: server.predict("second")[0] == len(text) + 8)


def test_a_rollout_and_a_rollback_fail_no_request(own_server, watched, tmp_path, plus):
    server, name = own_server, watched["name"]
    with server.mesh() as mesh:
        one_version, signature = memory_used(mesh), mesh.models[name].signatures["serving_default"]
        with under_load(
            lambda: server.predict(name)[1]["y"][0],
            lambda: server.rest(f"{name}:predict", {"instances": [2]})[1]["predictions"][0],
            lambda: signature(x=[[2]])["y"].item(),
        ) as answers:
            exports.publish(plus[3], tmp_path / "base/2")
            eventually(lambda: server.states(name) == {2: "AVAILABLE", 1: "END"} and answers[-1] == 4)
            shutil.rmtree(tmp_path / "base/2")
            eventually(lambda: server.states(name) == {2: "END", 1: "AVAILABLE"} and answers[-1] == 3)
        assert set(answers) == {3, 4}
        eventually(lambda: memory_used(mesh) == one_version)


def test_a_half_copied_version_waits_and_says_why(own_server, watched, tmp_path, plus):
    server, name, new = own_server, watched["name"], tmp_path / "base/2"
    data = "variables/variables.data-00000-of-00001"

    def fails_with(words):
        eventually(lambda: 2 in (known := server.statuses(name)) and words in known[2].status.error_message)
        assert server.predict(name)[0] == 1

    new.mkdir()
    fails_with("has no saved_model.pb")
    shutil.copy(plus[3] / "saved_model.pb", new)
    fails_with("variables.index is missing")
    shutil.copytree(plus[3] / "variables", tmp_path / "variables")
    (tmp_path / data).write_bytes(bytes((plus[3] / data).stat().st_size))
    (tmp_path / "variables").rename(new / "variables")
    fails_with("checksum")
    assert server.rest(name)[1]["model_version_status"][0]["status"]["error_code"] == "DATA_LOSS"
    shutil.copy(plus[3] / data, new / data)
    eventually(lambda: server.predict(name) == (2, {"y": [4]}))


def test_an_asset_that_was_cut_short_is_read_again(own_server, tmp_path):
    (tmp_path / "words.txt").write_text("a\nb\nc\n")
    asset = exports.with_vocabulary(tmp_path / "base/1", tmp_path / "words.txt") / "assets/words.txt"
    asset.write_text("a\n")
    assert own_server.reload({"name": "words", "base_path": str(tmp_path / "base")})[0] == "OK"
    asset.write_text("a\nb\nc\n")
    eventually(lambda: own_server.predict("words", {"word": [b"c"]}) == (1, {"id": [2]}))


def test_warm_up_files_are_replayed_first(own_server, watched, tmp_path, plus, doubler):  # noqa: F811
    server, name = own_server, watched["name"]
    draft = shutil.copytree(plus[3], tmp_path / "draft")
    beyond = predict_request("", {"ids": np.int32([5])}, signature_name="heads")
    exports.write_warm_up(draft, ("predict_log", beyond))
    exports.publish(draft, tmp_path / "base/2")
    (draft / "assets.extra/tf_serving_warmup_requests").write_text("not a record, but long enough for one")
    exports.publish(draft, tmp_path / "base/3")
    for version, words in ((2, "not in [0, 2)"), (3, "corrupted record")):
        eventually(
            lambda v=version, w=words: (
                v in (own := server.statuses(name)) and w in own[v].status.error_message
            )
        )
    with server.mesh() as mesh:
        mesh.load(draft, name="lenient").unload()

    given = {"example_list": {"examples": [{"features": {"feature": {"x": {"float_list": {"value": [1]}}}}}]}}
    regress = regression_pb2.RegressionRequest(model_spec={"signature_name": "regress"}, input=given)
    exports.write_warm_up(draft, ("regress_log", regress), ("predict_log", predict_request("")))
    exports.publish(draft, tmp_path / "base/4")
    eventually(lambda: server.predict(name)[0] == 4)

    counting = shutil.copytree(doubler, tmp_path / "counter/1")
    count = predict_request("", signature_name="count")
    count.ClearField("inputs")
    exports.write_warm_up(counting, ("predict_log", count), ("predict_log", count))
    assert server.reload({"name": "counter", "base_path": str(counting.parent)})[0] == "OK"
    assert server.rest("counter:predict", {"signature_name": "count", "inputs": {}}) == (200, {"outputs": 3})


def test_policies_and_labels(own_server, watched, tmp_path, plus):
    server, name = own_server, watched["name"]
    for number in (2, 3):
        exports.publish(plus[3], tmp_path / f"base/{number}")

    def served_under(policy, **labels):
        assert server.reload(watched | {"model_version_policy": policy, "version_labels": labels})[0] == "OK"
        return {version for version, state in server.states(name).items() if state == "AVAILABLE"}

    assert served_under({"latest": {"num_versions": 2}}) == {2, 3}
    code, details = server.reload(watched | {"version_labels": {"stable": 1}})
    assert (code, "not currently available" in details) == ("FAILED_PRECONDITION", True)
    assert served_under({"all": {}}) == {1, 2, 3}
    assert served_under({"specific": {"versions": [1, 9]}}, stable=1) == {1}
    assert server.predict(name, version_label="stable") == (1, {"y": [3]})
    assert server.statuses(name)[9].status.error_code == 5


def test_a_wrong_reload_changes_nothing(own_server, watched, tmp_path):
    for configs, code, words in (
        ([watched, watched], "INVALID_ARGUMENT", "multiple times"),
        ([watched | {"base_path": "relative"}], "INVALID_ARGUMENT", "absolute path"),
        ([watched | {"model_platform": "caffe"}], "INVALID_ARGUMENT", "unsupported platform"),
        ([watched | {"base_path": "http://127.0.0.1:1/models"}], "PERMISSION_DENIED", "--allow"),
        (
            [watched, {"name": "empty", "base_path": str(tmp_path)}],
            "UNKNOWN",
            "No versions of servable empty",
        ),
    ):
        got, details = own_server.reload(*configs)
        assert (got, words in details) == (code, True), details
        assert own_server.predict(watched["name"])[0] == 1


@pytest.mark.long
def test_a_watch_from_python_outlives_a_restart(tmp_path, plus):
    def answer(mesh):
        return mesh.models["base"].signatures["serving_default"](x=[[2]])["y"].item()

    exports.publish(plus[2], tmp_path / "base/1")
    with fnmesh.local(workers=2, state=tmp_path / "state") as mesh:
        with refused("NOT_FOUND", "no numbered versions"):
            mesh.load(tmp_path / "base/1", watch=True)
        assert mesh.load(tmp_path / "base", watch=True, replicas=2).version == 1
    with fnmesh.local(workers=2, state=tmp_path / "state") as mesh:
        assert (answer(mesh), mesh.models["base"].replicas) == (3, 2)
        exports.publish(plus[3], tmp_path / "base/2")
        eventually(lambda: answer(mesh) == 4)
        mesh.models["base"].unload()
        assert (list(mesh.models), memory_used(mesh)) == ([], 0)
