"""The bytes in a plan, and the trace of a profile."""

import json
from collections import defaultdict

import numpy as np
import pytest
import tensorflow as tf

import fnmesh
from tests import traced


def two_stages(x, size):
    with traced.on(0):
        hidden = tf.nn.conv2d(x, tf.ones([3, 3, 2, 4]), 2, "SAME")
        filled = tf.fill([size], 1.0)
        chosen = tf.boolean_mask(x, x > 0)
    with traced.on(1):
        for _ in tf.range(3):
            hidden = tf.tanh(hidden)
        return tf.reduce_sum(hidden) + tf.reduce_sum(filled) + tf.reduce_sum(chosen)


@pytest.fixture
def function(mesh):
    return traced.register(mesh, two_stages, tf.TensorSpec([None, 8, 8, 2]), tf.TensorSpec([], tf.int32))[0]


def test_a_plan_has_the_bytes_that_shapes_and_small_values_decide(function):
    plan = function.explain(np.ones((5, 8, 8, 2), np.float32), 7)
    assert {transfer.bytes for transfer in plan.transfers} == {5 * 4 * 4 * 4 * 4, 7 * 4, None}
    assert {transfer.bytes for transfer in function.explain().transfers} == {None}


def test_a_profile_shows_each_step_on_each_worker(mesh, function, tmp_path):
    x = np.ones((5, 8, 8, 2), np.float32)
    with fnmesh.connect(mesh.address) as stranger, mesh.profile(tmp_path / "trace.json"):
        stranger.run_op("Neg", 1.0)
        total = mesh.variable("total", 0.0, "/task:2")
        for call in [function.submit(x, 7) for _ in range(4)]:
            call.result()
        total.assign(1.0)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    spans = [event for event in events if event["ph"] == "X"]
    kinds, tracks = defaultdict(set), defaultdict(list)
    for span in spans:
        kinds[names[span["pid"]][-6:]].add(span["cat"])
        tracks[span["tid"]].append((round(span["ts"], 3), round(span["ts"] + span["dur"], 3)))
    assert kinds["inator"] == {"call", "queue", "plan", "wait", "commit"}
    assert kinds["task:0"] >= {"compile", "run", "transfer"}
    assert kinds["task:1"] >= {"wait", "run"}
    assert "commit" in kinds["task:2"]
    assert sum(span["cat"] == "call" for span in spans) == 6
    for track in tracks.values():
        assert not any(a < c < b < d for a, b in track for c, d in track), "spans must nest"


def test_a_profile_with_a_bad_path_fails_before_its_block(mesh, tmp_path):
    with pytest.raises(FileNotFoundError), mesh.profile(tmp_path / "absent" / "trace.json"):
        pytest.fail("the block ran")
