import asyncio

import numpy as np
import pytest
import tensorflow as tf

import fnmesh
from tests.models import exports
from tests.models.exports import v1
from tests.models.support import X, memory_used, scale_of
from tests.storage.support import fails


def assert_close(got, want):
    assert got.keys() == want.keys()
    for name, value in want.items():
        if got[name].dtype == object:
            assert got[name].tolist() == np.asarray(value).tolist()
        else:
            np.testing.assert_allclose(got[name], value, rtol=1e-4, atol=1e-5, strict=True)


def test_a_signature_describes_itself_and_can_be_called_submitted_and_explained(mesh, doubler):
    model = mesh.load(doubler)
    serve = model.signatures["serving_default"]
    assert (model.name, model.version, list(mesh.models)) == ("doubler", 1, ["doubler"])
    assert list(model.signatures) == ["count", "serving_default", "spin"]
    assert serve.inputs == {"x": fnmesh.TensorSpec(np.float32, (-1, 3))}
    assert repr(serve.outputs) == "{'total': float32[], 'y': float32[?, 3]}"
    assert serve(x=[[1, 2, 3]])["y"].tolist() == [[3, 5, 7]]
    assert serve.submit({"x": X}).result()["total"] == 6
    assert "Mul" in {node.op for node in serve.explain().nodes}
    assert not mesh.variables and not mesh.functions


def test_a_signature_takes_a_deadline_a_call_id_and_a_cancellation(mesh, doubler):
    signatures = mesh.load(doubler).signatures
    with fails("DEADLINE_EXCEEDED"):
        signatures["spin"](steps=1 << 50, timeout=0.2)
    assert signatures["spin"].submit(steps=1 << 50).cancel()
    assert [signatures["count"](call_id=id)["count"] for id in "aab"] == [1, 1, 2]


def test_two_models_share_no_state_and_unloading_frees_it(mesh, doubler, tripler):
    before = memory_used(mesh)
    first, second, third = mesh.load(doubler), mesh.load(doubler, name="again"), mesh.load(tripler)
    assert [model.signatures["count"]()["count"] for model in (first, first, second)] == [1, 2, 1]
    assert (scale_of(first), scale_of(third)) == (2, 3)
    with fails("ALREADY_EXISTS", "replace=True"):
        mesh.load(tripler, name="again")
    for model in (first, second, third):
        model.unload()
    assert memory_used(mesh) == before and not mesh.models
    with fails("NOT_FOUND", "no model is named 'doubler'"):
        scale_of(first)


def test_a_folder_of_versions_loads_the_newest(mesh, doubler, tripler, tmp_path):
    (tmp_path / "ranker").mkdir()
    (tmp_path / "ranker/9").symlink_to(doubler)
    (tmp_path / "ranker/10").symlink_to(tripler)
    model = mesh.load(tmp_path / "ranker")
    assert (model.name, model.version, scale_of(model)) == ("ranker", 10, 3)
    model = mesh.load(tmp_path / "ranker/9", replace=True)
    assert (model.name, model.version, scale_of(model)) == ("ranker", 9, 2)


@pytest.mark.parametrize("use_resource", [False, True])
def test_feature_columns(mesh, tmp_path, use_resource):
    vocabulary = tmp_path / "colours #1?.txt"
    vocabulary.write_text("red\ngreen\nblue\n")
    path = exports.wide_and_deep(tmp_path / "census", vocabulary, use_resource)
    vocabulary.unlink()
    batch = exports.examples(
        {"age": [41.0], "colour": [b"red", b"teal"], "size": [b"M"], "job": [b"cook"], "hours": [0.5]},
        {"job": [b"pilot", b"poet"], "hours": [1.0, 2.0], "floor": [7], "size": [b"XXL"]},
        {},
    )
    signatures = mesh.load(path).signatures
    for key, inputs in (("serving_default", {"inputs": batch}), ("predict", {"examples": batch})):
        assert_close(signatures[key](**inputs), exports.run_in_session(path, key, **inputs))


def test_sparse_inputs_column_slices_and_strings(mesh, tmp_path):
    def build():
        sparse = v1.sparse_placeholder(tf.float32, [None, 4])
        weights = v1.get_variable(
            "weights",
            [4, 6],
            initializer=v1.ones_initializer(),
            partitioner=v1.fixed_size_partitioner(3, axis=1),
        )
        labels = v1.Variable([b"a\0", b""], use_resource=False)
        return {"x": sparse}, {"y": tf.sparse.sparse_dense_matmul(sparse, weights), "labels": labels + "!"}

    serve = mesh.load(exports.version_one(tmp_path / "sparse", build)).signatures["serving_default"]
    got = serve({"x/indices": [[0, 1], [0, 3]], "x/values": [2, 3], "x/dense_shape": [1, 4]})
    assert (got["y"].tolist(), got["labels"].tolist()) == ([[5] * 6], [b"a\0!", b"!"])


def test_an_input_may_be_named_like_an_option(mesh, tmp_path):
    def build():
        timeout = v1.placeholder(tf.int32, [])
        return {"timeout": timeout}, {"y": timeout + 1}

    serve = mesh.load(exports.version_one(tmp_path / "plain", build)).signatures["serving_default"]
    assert serve(timeout=4)["y"] == serve({"timeout": 4}, timeout=30)["y"] == 5


def test_keras(mesh, tmp_path):
    import keras

    words = keras.Input((2,), dtype="string", name="words")
    ids = keras.layers.StringLookup(vocabulary=["ant", "bee"])(words)
    model = keras.Model(words, keras.layers.Dense(2)(keras.layers.Embedding(3, 4)(ids)))
    model.export(str(tmp_path / "keras"), verbose=False)
    batch = np.array([[b"bee", b"cat"]], object)
    got = mesh.load(tmp_path / "keras").signatures["serving_default"](words=batch)
    assert_close(got, {"output_0": model(tf.constant(batch)).numpy()})


def test_a_graph_with_a_loop_and_a_ref_variable(mesh):
    with tf.Graph().as_default() as graph:
        total = v1.Variable(10, name="total", use_resource=False)
        v1.disable_control_flow_v2()
        try:
            n = v1.placeholder(tf.int32, [], "n")
            _, added = tf.while_loop(lambda i, _: i < n, lambda i, sum: (i + 1, sum + i), (0, 0))
        finally:
            v1.enable_control_flow_v2()
        tf.identity(v1.assign_add(total, added), "out")
    definition = graph.as_graph_def()
    mesh.register_graph(definition, name="init", inputs=[], outputs=[], targets=["total/Assign"])()
    add = mesh.register_graph(str(definition).encode(), name="add", inputs=["n:0"], outputs=["out:0"])
    assert (add(4), add(3), mesh.variables["total"].read()) == ([16], [19], 19)


def test_asyncio(mesh, doubler, tmp_path):
    async def main():
        async with fnmesh.aio.connect(mesh.address, namespace=mesh.namespace) as twin:
            model = await twin.load(doubler)
            assert list(await twin.models) == ["doubler"]
            assert (await model.signatures["serving_default"](x=X))["total"] == 6
            await model.unload()
            await twin.variable("v", 1)
            assert await twin.save(tmp_path / "saved") == await twin.restore(tmp_path / "saved") == ["v"]

    asyncio.run(main())
    assert not mesh.models
