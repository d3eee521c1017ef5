"""Models with no device names, on workers that cannot hold them."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import fnmesh
from tests.functions import fails
from tests.keras_front_end.support import assert_same_weights, built_on

DATA = np.ones((4, 512), np.float32), np.zeros((4, 512), np.float32)


@pytest.fixture(scope="module")
def small_workers():
    with fnmesh.local(workers=2, memory=6 << 20) as mesh:
        yield mesh


@pytest.fixture
def mesh(small_workers):
    with fnmesh.connect(small_workers.address) as mesh:
        yield mesh
        for variable in mesh.variables.values():
            variable.delete()


def stack(*widths):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((512,)), *(keras.layers.Dense(width, "tanh") for width in widths)])
    model.compile(keras.optimizers.SGD(momentum=0.9), "mse", jit_compile=False)
    return model


@pytest.mark.parametrize("scoped", [True, False])
def test_a_model_is_cut_where_it_is_narrow(mesh, scoped):
    def build():
        return stack(512, 512, 8, 512, 512, 512)

    ours, theirs = built_on(mesh, build)[0] if scoped else build(), build()
    step, reference = mesh.function(ours.train_step), tf.function(theirs.train_step)
    for _ in range(2):
        assert float(step(DATA)["loss"]) == pytest.approx(float(reference(DATA)["loss"]), rel=1e-4)
    step.pull()
    assert_same_weights(ours, theirs)
    assert all(worker.memory_used > 4 << 20 for worker in mesh.workers())
    # Nothing the size of a weight crosses.
    assert max(transfer.bytes or 0 for transfer in step.explain(DATA).transfers) <= DATA[0].nbytes


@pytest.mark.parametrize("scoped", [True, False])
def test_a_model_that_cannot_fit_leaves_nothing(mesh, scoped):
    model = built_on(mesh, lambda: stack(*[512] * 13))[0] if scoped else stack(*[512] * 13)
    words, functions = keras.layers.StringLookup(vocabulary=["a"]), set(mesh.functions)
    with fails("RESOURCE_EXHAUSTED", r"\d"):
        mesh.function(lambda x, word: (model(x), words(word)))(DATA[0], np.array(["a"]))
    assert (len(mesh.variables), set(mesh.functions)) == (0, functions)
    assert [worker.memory_used for worker in mesh.workers()] == [0, 0]
