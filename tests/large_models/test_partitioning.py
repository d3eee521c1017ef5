"""Variables that no one worker can hold are spread, and cut where few bytes cross."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from fnmesh.handles import placing
from fnmesh_graph.passes.partition import HOP_BYTES, divide
from tests import traced
from tests.large_models.conftest import MIB
from tests.server.support import refused

# Layers of 16, 16, 0.06, 0.06, 16 and 16 MiB. Filling one worker to the brim would not cut at the waist.
WIDTHS = [2048, 2048, 2048, 8, 2048, 2048, 2048]
BATCH = 64


class Hourglass(tf.Module):
    def __init__(self, widths=WIDTHS):
        random = np.random.default_rng(0)
        # A checkpoint sorts them by name, which here is not the order of their use.
        self.layers = {
            "fbdace"[i]: tf.Variable(random.normal(0, a**-0.5, (a, b)).astype(np.float32))
            for i, (a, b) in enumerate(itertools.pairwise(widths))
        }

    @tf.function(input_signature=[tf.TensorSpec([None, 2048])])
    def __call__(self, x):
        for name in "fbdace":
            x = tf.tanh(x @ self.layers[name])
        return {"y": x}


def test_a_loaded_model_is_cut_at_its_waist(mesh, tmp_path):
    module, x = Hourglass(), np.ones((BATCH, 2048), np.float32)
    tf.saved_model.save(module, str(tmp_path), signatures=module.__call__)
    signature = mesh.load(tmp_path).signatures["serving_default"]
    traced.assert_close(signature(x=x)["y"], module(x)["y"])
    assert [transfer.bytes for transfer in signature.explain(x=x).transfers] == [BATCH * 8 * 4]
    assert [transfer.bytes for transfer in signature.explain().transfers] == [None]


def test_slots_stay_with_their_weights_in_a_training_step(mesh):
    weights = [tf.Variable(tf.random.normal([1024, 1024]) / 32) for _ in range(6)]
    optimizer = tf.keras.optimizers.Adam()
    optimizer.build(weights)

    def step(x):
        with tf.GradientTape() as tape:
            for weight in weights:
                x = tf.tanh(x @ weight)
            loss = tf.reduce_mean(x**2)
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    x = np.ones((8, 1024), np.float32)
    concrete = traced.trace(step, tf.TensorSpec(x.shape))
    by_handle = {id(variable.handle): variable.numpy() for variable in concrete.variables}
    values = [np.asarray(by_handle[id(tensor)]) for tensor in concrete.captured_inputs]
    new = [
        placing.NewVariable(f"v{i}", value.dtype, value.shape, value=value) for i, value in enumerate(values)
    ]
    function = mesh.register(traced.library_of(concrete))
    variables = placing.create(mesh, new, function, [x, *new])
    assert max(worker.memory_used for worker in mesh.workers()) < 0.8 * 48 * MIB
    assert max(transfer.bytes for transfer in function.explain(x, *variables).transfers) == x.nbytes
    for _ in range(2):
        traced.assert_close(function(x, *variables)[0], concrete(tf.constant(x)))


def zeros(name, mebibytes, **options):
    value = np.zeros((mebibytes, MIB), np.uint8)
    return placing.NewVariable(name, value.dtype, value.shape, value=value, **options)


def test_requests_shards_and_followers_take_their_room_first(mesh):
    new = [
        zeros("slot", 30, beside="table"),
        zeros("loose", 12),
        zeros("follower", 12, beside="loose"),
        zeros("table", 30, shards=3),
        zeros("pinned", 20, device="/task:0"),
    ]
    slot, loose, follower, table, pinned = placing.create(mesh, new)
    assert slot.shards == table.shards
    assert loose.device == follower.device != pinned.device


@pytest.mark.parametrize(
    ("new", "match"),
    [
        ([zeros(name, 40) for name in "abcd"], f"which is {16 * MIB:,} too few"),
        ([zeros("a", 1), zeros("b", 50)], f"'b' needs .* which is {2 * MIB:,} too few"),
        ([zeros(name, 30) for name in "abcd"], f"need {12 * MIB:,} bytes more"),
        ([zeros(name, 30, device="/task:1") for name in "ab"], f"task:1 needs {12 * MIB:,} bytes more"),
    ],
)
def test_what_cannot_fit_says_by_how_much(mesh, new, match):
    with refused("RESOURCE_EXHAUSTED", match):
        placing.create(mesh, new)
    assert not mesh.variables


def test_a_failure_midway_leaves_nothing_and_attaching_checks_shapes(mesh):
    taken = mesh.variable("taken", np.zeros((1, MIB), np.uint8))
    with refused("ALREADY_EXISTS"):
        placing.create(mesh, [zeros("a", 1), zeros("taken", 1)])
    with refused("INVALID_ARGUMENT", "'taken' is uint8"):
        placing.create(mesh, [zeros("a", 1), zeros("taken", 2)], attach=True)
    with refused("INVALID_ARGUMENT", "circle"):
        placing.create(mesh, [zeros("a", 1, beside="b"), zeros("b", 1, beside="a")])
    assert list(mesh.variables) == ["taken"]
    assert placing.create(mesh, [zeros("a", 1), zeros("taken", 1)], attach=True)[1] == taken


def test_the_division_is_the_cheapest_of_all():
    random = np.random.default_rng(3)
    for _ in range(300):
        count = int(random.integers(1, 7))
        sizes, costs = (
            random.integers(0, 10, count).tolist(),
            (random.integers(0, 9, count) * HOP_BYTES).tolist(),
        )
        rooms = random.integers(5, 20, 3).tolist()

        def cost(chosen, sizes=sizes, costs=costs, rooms=rooms):
            if any(np.bincount(chosen, sizes, 3) > rooms):
                return np.inf
            return sum(costs[i] + HOP_BYTES for i in range(1, len(chosen)) if chosen[i] != chosen[i - 1])

        least = min(map(cost, itertools.combinations_with_replacement(range(3), count)))
        chosen = divide(sizes, costs, rooms)
        assert (np.inf if chosen is None else cost(chosen)) == least
