"""Sessions skip the tokens that no result depends on, and still give TensorFlow's answers."""

import numpy as np
import pytest
import tensorflow as tf

from fnmesh_worker.onnx import runtime
from fnmesh_worker.onnx.unpadding import rewriting
from tests.execution.direct import Direct

WIDTH, HEADS = 16, 2
TOKENS, MASK = tf.TensorSpec([None, None, WIDTH]), tf.TensorSpec([None, None])


@pytest.fixture(autouse=True)
def _small_models_too(monkeypatch):
    monkeypatch.setattr(rewriting, "_LEAST_WEIGHTS", 1)


@pytest.fixture
def rows(monkeypatch):
    """The number of rows of each product with weights in the latest run, in the order of the layers."""
    seen = []
    make, run = runtime.Session.__init__, runtime.Session.run

    def making(self, model, *options, **named):
        graph = model.message.graph
        constants = {tensor.name for tensor in graph.initializer}
        products = [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in constants]
        self.own = len(graph.output)
        for node in sorted(products, key=lambda node: int(node.input[1][1:])):
            graph.output.add(name=node.input[0])
        make(self, model, *options, **named)

    def running(self, *args):
        outputs = run(self, *args)
        seen[:] = [int(np.prod(x.shape[:-1])) for x in outputs[self.own :]]
        return outputs[: self.own]

    monkeypatch.setattr(runtime.Session, "__init__", making)
    monkeypatch.setattr(runtime.Session, "run", running)
    return seen


class Layers:
    def __init__(self, seed=0, gain=1):
        self.rng, self.gain = np.random.default_rng(seed), gain

    def weights(self, *shape):
        return (self.rng.normal(size=shape) / shape[0] ** 0.5).astype(np.float32)

    def dense(self, x, width=WIDTH, gain=1):
        flat = tf.reshape(x, [-1, x.shape[-1]]) @ (gain * self.weights(x.shape[-1], width))
        return tf.reshape(flat, [*tf.unstack(tf.shape(x))[:-1], width]) + self.weights(width)

    def normalize(self, x):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return tf.nn.batch_normalization(
            x, mean, variance, self.weights(WIDTH), self.weights(WIDTH) + 1, 1e-3
        )

    def split(self, x):
        return tf.reshape(self.dense(x, gain=self.gain), [tf.shape(x)[0], -1, HEADS, WIDTH // HEADS])

    def heads(self, x):
        return tf.transpose(self.split(x), [0, 2, 1, 3])

    def merge(self, x, heads):
        joined = tf.reshape(tf.transpose(heads, [0, 2, 1, 3]), [tf.shape(x)[0], -1, WIDTH])
        return self.normalize(x + self.dense(joined))

    def scores(self, x, keys=None):
        return tf.matmul(self.heads(x), self.heads(x if keys is None else keys), transpose_b=True) / 3

    def attend(self, x, scores, values=None):
        return self.merge(x, tf.nn.softmax(scores) @ self.heads(x if values is None else values))

    def feed_forward(self, x, activation=tf.nn.gelu):
        return self.normalize(x + self.dense(activation(self.dense(x, 24))))

    def encode(self, x, mask, masking="lowered"):
        x = self.normalize(x)
        for _ in range(2):
            x = self.feed_forward(self.attend(x, MASKINGS[masking](self.scores(x), mask[:, None, None, :])))
        return x


def causal(mask):
    places = tf.range(tf.shape(mask)[-1])
    return (mask > 0) & (places[:, None] >= places)


MASKINGS = {
    "lowered": lambda scores, mask: scores + (1 - mask) * -10_000 + 1e-9,
    "subtracted": lambda scores, mask: scores - 1e30 * (1 - mask),
    "selected": lambda scores, mask: tf.where(mask > 0, scores, -1e9),
    "replaced": lambda scores, mask: tf.where(mask <= 0, -np.inf, scores),
    "causal": lambda scores, mask: tf.where(causal(mask), scores, -1e9),
    "of queries too": lambda scores, mask: tf.where(
        mask * tf.linalg.matrix_transpose(mask) > 0, scores, -1e9
    ),
    "soft": lambda scores, mask: scores + (1 - mask) * -3,
}
POOLINGS = {
    "sum": lambda x, mask: tf.reduce_sum(x * mask[..., None], 1),
    "broadcast": lambda x, mask: tf.cast(tf.broadcast_to(mask[..., None] > 0, tf.shape(x)), tf.float32) * x,
    "maximum": lambda x, mask: tf.reduce_max(tf.where(mask[..., None] > 0, x, -1e9), 1),
    "first": lambda x, mask: x[:, 0],
    "second": lambda x, mask: tf.gather(x, 1, axis=1),
    "last": lambda x, mask: x[:, -1],
    "padding": lambda x, mask: x * (1 - mask[..., None]),
    "all": lambda x, mask: x,
}
PADDED = np.float32([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [1, 1, 1, 0, 0]])
MASKS = [PADDED, PADDED[:, ::-1], np.float32([[0, 0, 0], [0, 1, 0]]), np.ones((1, 2), np.float32)]


def tokens(mask):
    return np.random.default_rng(mask.size).normal(size=(*mask.shape, WIDTH)).astype(np.float32)


def encoder(pooling="sum", masking="lowered", specs=(TOKENS, MASK), gain=1):
    return Direct(lambda x, mask: POOLINGS[pooling](Layers(gain=gain).encode(x, mask, masking), mask), *specs)


@pytest.mark.parametrize(
    ("pooling", "masking", "counts"),
    [
        *(("sum", masking, [10] * 12) for masking in ("lowered", "subtracted", "selected", "causal")),
        ("sum", "soft", [15] * 12),
        ("sum", "of queries too", [10] * 12),
        ("all", "of queries too", [15] * 12),
        ("broadcast", "lowered", [10] * 12),
        ("maximum", "lowered", [10] * 12),
        ("first", "lowered", [10] * 6 + [3, 10, 10, 3, 3, 3]),
        ("second", "selected", [10] * 6 + [6, 10, 10, 6, 6, 6]),
        ("last", "causal", [12] * 6 + [6, 12, 12, 6, 6, 6]),
        ("padding", "lowered", [15] * 12),
        ("all", "lowered", [15, 10, 10, 15, 15, 15] * 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_the_tokens_that_reach_a_result_are_computed(engines, rows, pooling, masking, counts):
    direct = encoder(pooling, masking)
    for mask in MASKS[::-1]:
        direct.check(tokens(mask), mask)
    engines.assert_one_session()
    assert rows == counts


def test_fixed_shapes_are_packed_too(rows):
    def model(x, mask):
        return POOLINGS["sum"](Layers().encode(x, mask), mask)

    for mask in (np.ones((1, 1), np.float32), PADDED[1:2], PADDED):
        x = tokens(mask)
        Direct(model, tf.TensorSpec(x.shape), tf.TensorSpec(mask.shape), engine="onnx").check(x, mask)
        assert rows == [mask.sum()] * 12


def test_scores_that_can_outweigh_their_mask_keep_every_key(rows):
    direct = encoder("first", gain=300)
    direct.check(tokens(PADDED), PADDED)
    other = np.where(PADDED[..., None], tokens(PADDED), -tokens(PADDED))
    assert not np.allclose(direct(other, PADDED)[0], direct(tokens(PADDED), PADDED)[0], atol=0.01)
    assert rows == [15] * 6 + [3, 15, 15, 3, 3, 3]


@pytest.mark.parametrize("masking", ["lowered", "replaced"])
def test_odd_inputs_give_tensorflows_answer_or_error(masking):
    direct, x = encoder("sum", masking), tokens(PADDED)
    for filler in (np.nan, np.inf, 1e9):
        direct.check(np.where(PADDED[..., None], x, np.float32(filler)), PADDED)
    for mask in (PADDED * 0, PADDED * np.nan, PADDED[1:2], PADDED[:, :1], PADDED[:2], PADDED[:, :3]):
        direct.check(x, mask)
    direct.check(x[:1], PADDED)
    direct.check(x[:0], PADDED[:0])
    direct.check(x[:, :0], PADDED[:, :0])


def normalized_with_no_epsilon(own, x, mask):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, own.weights(WIDTH), own.weights(WIDTH), 0.0)


def attended_with_no_keys(own, x, mask):
    x = own.normalize(x)
    return own.attend(x, tf.where(mask[:, None, None] * mask[:, None, :, None] > 0, own.scores(x), -np.inf))


def logarithm_after_attention(own, x, mask):
    x = attention_step("lowered")(own, own.normalize(x), None, mask)
    return tf.math.log(tf.abs(x) * mask[..., None])


@pytest.mark.parametrize(
    ("step", "filler"),
    [
        (lambda own, x, mask: tf.sqrt(x), -1),
        (lambda own, x, mask: tf.exp(x), 100),
        (lambda own, x, mask: tf.cast(tf.cast(x, tf.float16) * 2, tf.float32), 1e6),
        (normalized_with_no_epsilon, 0),
        (attended_with_no_keys, 1),
        (logarithm_after_attention, 1),
    ],
)
def test_a_nan_that_arises_in_the_padding_is_not_lost(step, filler):
    def model(x, mask):
        own = Layers()
        return own.dense(step(own, x @ np.abs(own.weights(WIDTH, WIDTH)), mask)) * mask[..., None]

    direct = Direct(model, TOKENS, MASK)
    x = np.where(PADDED[..., None], np.abs(tokens(PADDED)), np.float32(filler))
    direct.check(x, PADDED)
    assert np.isnan(direct(x, PADDED)[0]).any()


def test_a_reshape_of_packed_tokens_still_checks_its_target():
    def to_length(x, length):
        return tf.reshape(Layers().dense(x), [tf.shape(x)[0], length, WIDTH])[:, 0]

    def to_rows(x, mask):
        rows = tf.reshape(Layers().dense(x), [tf.size(mask), WIDTH])
        return tf.reshape(rows @ Layers().weights(WIDTH, WIDTH), tf.shape(x))[:, 0]

    direct = Direct(to_length, TOKENS, tf.TensorSpec([], tf.int32))
    for length in (5, -1, 4):
        direct.check(tokens(PADDED), length)
    direct = Direct(to_rows, TOKENS, MASK)
    for mask in (PADDED, PADDED[:2]):
        direct.check(tokens(PADDED), mask)


def test_an_operand_of_packed_tokens_must_still_fit_them():
    def model(x, y):
        rows = tf.reshape(x, [-1, WIDTH]) @ Layers().weights(WIDTH, WIDTH)
        return tf.reshape(rows + y, tf.shape(x))[:, 0]

    direct, x = Direct(model, TOKENS, tf.TensorSpec([None, WIDTH])), tokens(PADDED)
    for args in ((x[:1], x[1]), (x, x[0, :1]), (x[:1, :1], x[1])):
        direct.check(*args)


def queries_from_pairs(own, x, mask):
    pairs = own.normalize(own.dense(tf.reshape(x, [tf.shape(x)[0], -1, 2 * WIDTH])))
    return own.attend(pairs, MASKINGS["lowered"](own.scores(pairs, x), mask[:, None, None, :]), x)[:, 0]


def one_sequence_for_all_masks(own, x, mask):
    return tf.nn.softmax(MASKINGS["lowered"](own.scores(x), mask[:, None, None, :])) @ own.heads(x)


def one_token_for_two_lengths(own, x, mask):
    return [(x + own.weights(length, 1))[:, 0] for length in (5, 7)]


@pytest.mark.parametrize(
    ("step", "stated", "shape"),
    [
        (queries_from_pairs, (None, None), (3, 4)),
        (one_sequence_for_all_masks, (1, None), (1, 4)),
        (one_token_for_two_lengths, (None, None), (3, 1)),
    ],
)
def test_sizes_that_differ_by_design_stay_in_the_session(engines, step, stated, shape):
    def model(x, mask):
        own = Layers()
        return step(own, own.normalize(own.dense(x)), mask)

    Direct(model, tf.TensorSpec([*stated, WIDTH]), MASK).check(tokens(np.ones(shape)), PADDED[:, :4])
    engines.assert_one_session()


@pytest.mark.parametrize("meeting", ["pooled", "added", "attended"])
def test_two_batches_of_other_sizes_can_meet(engines, meeting):
    def model(query, query_mask, x, mask):
        layers = Layers()
        query, x = layers.encode(query, query_mask), layers.encode(x, mask)
        if meeting == "attended":
            scores = MASKINGS["lowered"](layers.scores(x, query), query_mask[:, None, None, :])
            return layers.attend(x, scores, query)[:, 0]
        return query[:, 0] * x[:, 0] if meeting == "pooled" else layers.feed_forward(x + query[:, :1])[:, 0]

    direct = Direct(model, TOKENS, MASK, TOKENS, MASK)
    for query_mask in (PADDED[1:2, :4], PADDED[::-1, :3]):
        direct.check(tokens(query_mask), query_mask, tokens(PADDED), PADDED)
    engines.assert_one_session()


def swapped(x):
    return tf.reshape(x, [tf.shape(x)[1], tf.shape(x)[0], WIDTH])


def attention_step(masking):
    return lambda own, x, y, mask: own.attend(x, MASKINGS[masking](own.scores(x), mask[:, None, None, :]))


def as_in_keras(own, x, y, mask):
    """It multiplies the keys by the queries, transposes the scores, and masks the weights again."""
    keys, queries, values = (own.split(x) for _ in range(3))
    product = tf.transpose(keys, [0, 2, 1, 3]) @ tf.transpose(queries / 3, [0, 2, 3, 1])
    visible = mask[:, None, None, :] * mask[:, None, :, None] > 0
    weights = tf.where(
        visible, tf.nn.softmax(tf.where(visible, tf.transpose(product, [0, 1, 3, 2]), -1e9)), 0
    )
    return own.merge(x, weights @ tf.transpose(values, [0, 2, 1, 3]))


def test_attention_as_keras_writes_it_is_packed_with_no_transposes_of_its_scores(engines, rows):
    def model(x, mask):
        return POOLINGS["sum"](as_in_keras(own := Layers(), own.normalize(x), None, mask), mask)

    direct = Direct(model, TOKENS, MASK)
    for mask in MASKS[::-1]:
        direct.check(tokens(mask), mask)
    assert rows == [10] * 4
    nodes = engines.models[-1].message.graph.node
    makers = {node.output[0]: node for node in nodes}
    (masked,) = (makers[node.input[0]] for node in nodes if node.op_type == "Softmax")
    assert makers[masked.input[0]].op_type == "MatMul"


def with_weights_seen(own, x, y, mask):
    scores = own.scores(x) + (1 - mask[:, None, None, :] * mask[:, None, :, None]) * -10_000
    return own.normalize(
        own.attend(x, scores) + tf.reduce_sum(tf.nn.softmax(scores)[..., 0]) * own.weights(WIDTH)
    )


STEPS = [
    as_in_keras,
    with_weights_seen,
    *(attention_step(masking) for masking in MASKINGS if masking != "replaced"),
    lambda own, x, y, mask: own.attend(x, MASKINGS["lowered"](own.scores(x, y), mask[:, None, None, :]), y),
    lambda own, x, y, mask: own.attend(x, own.scores(x) + (1 - mask[:, None, :, None]) * -1e30),
    lambda own, x, y, mask: own.attend(x, s := own.scores(x)) + tf.reduce_mean(s) / 9,
    lambda own, x, y, mask: own.feed_forward(x),
    lambda own, x, y, mask: own.feed_forward(x, tf.nn.relu6),
    lambda own, x, y, mask: own.feed_forward(x, tf.nn.silu),
    lambda own, x, y, mask: own.normalize(x * tf.tanh(own.dense(y, 1))),
    lambda own, x, y, mask: own.normalize(own.dense(x) + y[:, :1]),
    lambda own, x, y, mask: own.normalize(own.dense(x) + own.dense(y)[::-1]),
    lambda own, x, y, mask: own.normalize(own.dense(x) + tf.cumsum(y, 1, reverse=True)),
    lambda own, x, y, mask: own.normalize(own.dense(x) + tf.ones([WIDTH]) * mask[:1, :, None]),
    lambda own, x, y, mask: own.normalize(own.dense(x) * mask[..., None] + y),
    lambda own, x, y, mask: own.normalize(swapped(own.dense(swapped(x)))),
    lambda own, x, y, mask: own.normalize(tf.transpose(swapped(own.dense(x)), [1, 0, 2])),
    lambda own, x, y, mask: own.normalize(tf.transpose(own.dense(tf.transpose(x, [1, 0, 2])), [1, 0, 2])),
    lambda own, x, y, mask: own.normalize(tf.nn.softmax(own.dense(x), 1)),
    lambda own, x, y, mask: tf.cond(mask[0, -1] > 0, lambda: own.feed_forward(x), lambda: y),
]


@pytest.mark.parametrize("seed", range(60, 68))
def test_any_network_of_tokens_keeps_its_answers(engines, seed):
    def network(x, mask):
        own, poolings = Layers(seed), [*POOLINGS.values()]
        made = [own.normalize(x)]
        for step in own.rng.choice(STEPS, 4):
            made.append(step(own, made[-1], made[own.rng.integers(len(made))], mask))
        return [own.rng.choice(poolings)(y, mask) for y in made[: -2 - seed % 2 : -1]]

    shape = (3, 3) if seed % 4 == 3 else (None, None)
    direct = Direct(network, tf.TensorSpec([*shape, WIDTH]), tf.TensorSpec(shape), engine="onnx")
    for mask in [PADDED[:, 1:4], PADDED[:, :1:-1], *(MASKS if shape[0] is None else [])]:
        direct.check(tokens(mask), mask)
    engines.assert_one_session()
