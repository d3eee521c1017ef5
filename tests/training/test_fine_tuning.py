"""A model that has been trained goes on with only some of its weights, as it does in Keras."""

import keras
import pytest

from tests.training import models
from tests.training.support import assert_same_training, on_mesh


@pytest.mark.parametrize("replicas", [1, 2])
def test_lora_trains_on_a_sharded_table(mesh, replicas):
    def kind():
        model, data = models.recommender()
        model.layers[0].enable_lora(3, b_initializer="he_uniform")
        optimizer = keras.optimizers.Adam(0.01, global_clipnorm=0.1)
        return models.compiled(model, optimizer, "binary_crossentropy"), data

    (theirs, data), ours = models.build(kind), on_mesh(mesh, kind, shards=2, replicas=replicas)
    assert_same_training(ours, theirs, data, batch_size=7)
    assert len(mesh.variables["net/model/layers/0/lora_embeddings_a"].shards) == 2
