"""The forest's ops on a model that `ydf` trains. In `tests/models/test_forests.py`, TensorFlow judges."""

import numpy as np
import pytest
import ydf

from fnmesh_graph.asset_ops import LOAD_FOREST
from fnmesh_protos import tensors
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
