import numpy as np

from tests.training import models


def on_mesh(mesh, kind, shards=1, **options):
    with mesh.scope("net", **options) as scope:
        model, _ = models.build(kind)
        scope.track(model=model)
        if shards > 1:
            scope.shard(model.layers[0], shards)
    return model


def fit(model, data, **options):
    options = {"batch_size": 10, "epochs": 2, "shuffle": False, "verbose": 0, **options}
    return model.fit(*data[:2], sample_weight=data[2] if data[2:] else None, **options).history


def assert_same_weights(ours, theirs):
    for got, want in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5)


def assert_same_training(ours, theirs, data, **options):
    got, want = fit(ours, data, **options), fit(theirs, data, **options)
    assert got.keys() == want.keys()
    np.testing.assert_allclose(list(got.values()), list(want.values()), atol=2e-5)
    assert_same_weights(ours, theirs)


def gathers(mesh, model, data):
    """Returns the nodes at which the replicas put the whole batch together."""
    plan = mesh.function(model.train_step).explain(tuple(part[:10] for part in data))
    return [node.name for node in plan.nodes if "all_gather" in node.name]
