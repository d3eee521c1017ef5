"""What Keras does with a whole embedding, it does with a sharded one."""

import keras
import numpy as np
import pytest
from keras import layers

from tests.server.support import long_test
from tests.training import models
from tests.training.models import TOKENS
from tests.training.support import assert_same_training, assert_same_weights, fit, on_mesh


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=long_test)])
def test_lora_is_trained_and_saved(mesh, replicas, tmp_path):
    def kind():
        model, data = models.recommender()
        model.layers[0].enable_lora(3, b_initializer="he_uniform")
        optimizer = keras.optimizers.Adam(0.01, global_clipnorm=0.1)
        return models.compiled(model, optimizer, "binary_crossentropy"), data

    (theirs, data), ours = models.build(kind), on_mesh(mesh, kind, shards=2, replicas=replicas)
    assert_same_training(ours, theirs, data, batch_size=7)
    assert len(mesh.variables["net/model/layers/0/lora_embeddings_a"].shards) == 2
    ours.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    np.testing.assert_allclose(loaded(TOKENS), theirs(TOKENS), atol=1e-5)


@pytest.mark.parametrize("replicas", [pytest.param(1, marks=long_test), 2])
def test_the_output_layer_shares_the_table(mesh, replicas):
    def kind():
        inputs, table = keras.Input([6], dtype="int32"), layers.ReversibleEmbedding(40, 4)
        scores = table(layers.Dense(4)(table(inputs)), reverse=True)
        return models.compiled(keras.Model(inputs, keras.ops.softmax(scores))), (TOKENS, TOKENS[::-1])

    theirs, data = models.build(kind)
    with mesh.scope("net", replicas=replicas) as scope:
        scope.track(model=(ours := models.build(kind)[0]))
        scope.shard(ours.layers[1], 2)
    assert_same_training(ours, theirs, data, batch_size=7)
    assert len(mesh.variables["net/model/layers/1/embeddings"].shards) == 2


class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight((9, shape[-1]), name="table")

    def call(self, x):
        return x + self.table[1 : keras.ops.shape(x)[1] + 1]


@pytest.mark.parametrize("replicas", [pytest.param(1, marks=long_test), 2])
def test_layers_slice_their_tables_and_use_them_in_einsums(mesh, replicas):
    def kind():
        inputs, table = keras.Input([6], dtype="int32"), layers.Embedding(40, 4)
        hidden = layers.EinsumDense("abc,cd->abd", (6, 4))(Positions()(table(inputs)))
        tied = layers.Lambda(lambda x: keras.ops.einsum("...d,vd->...v", x, table.embeddings), (6, 40))
        return models.compiled(keras.Model(inputs, keras.ops.softmax(tied(hidden)))), (TOKENS, TOKENS[::-1])

    theirs, data = models.build(kind)
    with mesh.scope("net", replicas=replicas) as scope:
        scope.track(model=(ours := models.build(kind)[0]))
        for layer in ours.layers[1:4]:
            scope.shard(layer, 2)
    assert_same_training(ours, theirs, data, batch_size=7)
    assert sum(len(variable.shards) == 2 for variable in scope.variables().values()) >= 3


def test_callbacks_swap_in_its_average_and_log_its_histogram(mesh, tmp_path):
    def kind():
        model, data = models.recommender()
        return models.compiled(model, models.sgd(use_ema=True, ema_momentum=0.5), "mse"), data

    def losses(model, *others):
        callbacks = [keras.callbacks.SwapEMAWeights(swap_on_epoch=True), *others]
        return fit(model, data, batch_size=7, validation_data=data, callbacks=callbacks)["val_loss"]

    (theirs, data), ours = models.build(kind), on_mesh(mesh, kind, shards=2)
    got = losses(ours, keras.callbacks.TensorBoard(tmp_path, histogram_freq=1))
    np.testing.assert_allclose(got, losses(theirs), atol=1e-6)
    assert_same_weights(ours, theirs)
    assert any(b"embeddings/histogram" in file.read_bytes() for file in (tmp_path / "train").iterdir())
