"""The forest's ops on a model that `ydf` trains. In `tests/models/test_forests.py`, TensorFlow judges."""

import numpy as np
import pytest
import ydf

from fnmesh_graph.asset_ops import LOAD_FOREST
from fnmesh_protos import tensors
from fnmesh_worker.kernels.forests import inference
from fnmesh_worker.kernels.registry import BoundKernel
from fnmesh_worker.values.opaque import MISSING, from_portable, to_portable
from tests.kernels.oracle import assert_same, normal
from tests.server.support import refused

PREDICT, FIND_LEAVES = "SimpleMLInferenceOpWithHandle", "SimpleMLInferenceLeafIndexOpWithHandle"
ALSO_TESTED = [PREDICT, FIND_LEAVES]
DATA = {"size": normal(60), "flag": normal(60, seed=1) > 0}
NO_CATEGORIES = [
    np.zeros((0, 0), np.int32),
    np.zeros(0, np.int32),
    np.zeros(1, np.int64),
    np.zeros(1, np.int64),
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    labels = np.where((DATA["size"] > 0) ^ DATA["flag"], "yes", "no")
    model = ydf.RandomForestLearner(label="y", num_trees=3).train(DATA | {"y": labels}, verbose=0)
    model.save(str(folder := tmp_path_factory.mktemp("forest")))
    files = {path.name: tensors.strings([path.read_bytes()], ()) for path in folder.iterdir()}
    (state,) = BoundKernel(LOAD_FOREST, {"N": len(files), "names": tuple(files)})(
        np, [MISSING, *files.values()]
    )
    return model, from_portable(to_portable(state))


def apply(op, state, sizes=DATA["size"][:, None], flags=DATA["flag"][:, None], outputs=2):
    return BoundKernel(op, {"dense_output_dim": outputs})(
        np, [sizes, np.float32(flags), *NO_CATEGORIES, state]
    )


def test_the_ops_give_what_the_library_does(trained):
    model, state = trained
    scores, classes = apply(PREDICT, state)
    assert_same(scores, np.stack([1 - model.predict(DATA), model.predict(DATA)], 1))
    assert classes.tolist() == [b"no", b"yes"]
    assert_same(apply(FIND_LEAVES, state)[0], model.predict_leaves(DATA | {"y": np.full(60, "no")}))


def stored(model, folder):
    """The state of a forest that was loaded before, which spares the trial in a process of its own."""
    model.save(str(folder))
    paths = list(folder.iterdir())
    names, contents = [path.name.encode() for path in paths], [path.read_bytes() for path in paths]
    return inference._Files.from_parts(tensors.strings(names), tensors.strings(contents))


@pytest.mark.parametrize(("policy", "is_fast"), [("GLOBAL_IMPUTATION", True), ("LOCAL_IMPUTATION", False)])
def test_a_forest_runs_with_or_without_a_fast_engine_and_reads_booleans_to_suit(tmp_path, policy, is_fast):
    data = DATA | {"size": np.where(np.arange(60) % 5, DATA["size"], np.nan)}
    labels = DATA["size"] ** 2 + DATA["flag"]
    learner = ydf.RandomForestLearner("y", ydf.Task.REGRESSION, num_trees=5, missing_value_policy=policy)
    model = learner.train(data | {"y": labels}, verbose=0)
    assert bool(model.list_compatible_engines()) == is_fast
    flags = np.resize([0, 1, 0.3, 0.7, -1], 60)
    scores, _ = apply(PREDICT, stored(model, tmp_path), data["size"][:, None], flags[:, None], outputs=1)
    data["flag"] = flags != 0 if is_fast else flags >= 0.5
    assert_same(scores[:, 0], model.predict(data, use_slow_engine=True))


def test_a_forest_that_saw_one_class_gives_no_chance_to_another(tmp_path):
    model = ydf.RandomForestLearner(label="y", num_trees=3).train(DATA | {"y": np.zeros(60, int)}, verbose=0)
    assert_same(apply(PREDICT, stored(model, tmp_path), outputs=1)[0], np.zeros((60, 1), np.float32))


def test_an_empty_word_within_a_set_is_no_unknown_word(tmp_path):
    data = {"words": [["common", f"rare{i}"][: 1 + i % 2] for i in range(60)], "y": np.arange(60) % 2.0}
    columns = [("words", ydf.Semantic.CATEGORICAL_SET)]
    learner = ydf.RandomForestLearner(
        "y", ydf.Task.REGRESSION, features=columns, num_trees=3, categorical_set_split_greedy_sampling=1.0
    )
    state = stored(learner.train(data, verbose=0), tmp_path)
    dense = [np.zeros((0, 0), dtype) for dtype in (np.float32, np.float32, np.int32)]
    sets = [np.int32([1, 1, -1, 1, 0]), np.int64([0, 1, 3, 5]), np.arange(4)]
    scores, _ = BoundKernel(PREDICT, {"dense_output_dim": 1})(np, [*dense, *sets, state])
    alone, with_empty, with_unknown = scores.ravel()
    assert alone == with_empty != with_unknown


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sizes": normal(60, 2)}, "numerical, boolean"),
        ({"sizes": normal(3, 1)}, "batch size"),
        ({"outputs": 3}, "has 2"),
    ],
)
def test_inputs_that_do_not_suit_the_forest_are_refused(trained, change, message):
    with refused("INVALID_ARGUMENT", message):
        apply(PREDICT, trained[1], **change)


def test_a_resource_without_a_forest_is_refused():
    with refused("FAILED_PRECONDITION", "holds no decision forest"):
        apply(PREDICT, MISSING)
