"""Programs from text processing, recommendation and reinforcement learning."""

import numpy as np
import tensorflow as tf

from tests.kernels.oracle import integers, normal, uniform
from tests.traced import assert_matches_tensorflow

LINES = ["The cat sat, on the mat!", "A dog", "", "Naïve cafés sell tea"]


def test_bag_of_ngrams(mesh):
    table = tf.Variable(normal(32, 4))

    def embed(lines):
        words = tf.strings.split(tf.strings.regex_replace(tf.strings.lower(lines), "[[:punct:]]", ""))
        grams = tf.strings.ngrams(words, [1, 2])
        ids = tf.ragged.map_flat_values(tf.strings.to_hash_bucket_fast, grams, 32)
        pooled = tf.nn.safe_embedding_lookup_sparse(table, ids.to_sparse(), combiner="sqrtn")
        return pooled, tf.strings.reduce_join(words[:, :2], axis=1, separator="_")

    assert_matches_tensorflow(mesh, embed, (LINES,))


def test_each_row_of_ragged_text(mesh):
    def letters(lines):
        codes = tf.strings.unicode_decode(lines, "UTF-8")
        spec = tf.RaggedTensorSpec([None], tf.int32, ragged_rank=0)
        distinct = tf.map_fn(lambda row: tf.sort(tf.unique(row).y), codes, fn_output_signature=spec)
        return tf.strings.unicode_encode(distinct, "UTF-8"), tf.map_fn(
            tf.size, codes, fn_output_signature=tf.int32
        )

    assert_matches_tensorflow(mesh, letters, (LINES,))


def test_beam_search(mesh):
    def search(transitions):
        paths, scores = tf.zeros([3, 1], tf.int32), tf.constant([0, -1e9, -1e9])
        for _ in tf.range(5):
            tf.autograph.experimental.set_loop_options(shape_invariants=[(paths, tf.TensorShape([3, None]))])
            options = scores[:, None] + tf.nn.log_softmax(tf.gather(transitions, paths[:, -1]))
            scores, best = tf.math.top_k(tf.reshape(options, [-1]), 3)
            paths = tf.concat([tf.gather(paths, best // 7), (best % 7)[:, None]], 1)
        return paths, scores, tf.edit_distance(*map(tf.sparse.from_dense, (paths[:1], paths[1:2])))

    assert_matches_tensorflow(mesh, search, (normal(7, 7),))


def test_viterbi_and_its_partition_function(mesh):
    def decode(emissions, moves):
        pointers, best = tf.TensorArray(tf.int32, 0, dynamic_size=True), emissions[0]
        for row in emissions[1:]:
            pointers = pointers.write(pointers.size(), tf.argmax(best[:, None] + moves, 0, tf.int32))
            best = row + tf.reduce_max(best[:, None] + moves, 0)
        last = tf.argmax(best, output_type=tf.int32)
        with tf.GradientTape() as tape:
            tape.watch(moves)
            total = tf.foldl(lambda a, row: row + tf.reduce_logsumexp(a[:, None] + moves, 0), emissions)
        return tf.scan(lambda tag, row: row[tag], pointers.stack(), last, reverse=True), tape.gradient(
            total, moves
        )

    assert_matches_tensorflow(mesh, decode, (normal(6, 4), normal(4, 4)))


def test_sampling_with_a_key_value_cache(mesh):
    def generate(embeddings):
        cache, token, tokens = tf.zeros([8, 4]), 0, tf.TensorArray(tf.int32, 8)
        for step in tf.range(8):
            cache = tf.tensor_scatter_nd_update(cache, [[step]], embeddings[token][None])
            weights = tf.where(tf.sequence_mask(step + 1, 8), tf.linalg.matvec(cache, cache[step]), -1e9)
            logits = tf.nn.softmax(weights)[None] @ cache @ tf.transpose(embeddings)
            token = tf.random.stateless_categorical(logits, 1, [step, 1], tf.int32)[0, 0]
            tokens = tokens.write(step, token)
        return tokens.stack()

    assert_matches_tensorflow(mesh, generate, (normal(11, 4),))


def test_clipped_policy_gradient(mesh):
    policy = tf.Variable(normal(3, 4))

    def update(states, actions, rewards, done):
        returns = tf.scan(lambda g, x: x[0] + 0.9 * g * (1 - x[1]), (rewards, done), 0.0, reverse=True)
        advantage = (returns - tf.reduce_mean(returns)) / tf.math.reduce_std(returns)
        with tf.GradientTape() as tape:
            ratio = 4 * tf.gather(tf.nn.softmax(states @ policy), actions, batch_dims=1)
            loss = -tf.reduce_mean(
                tf.minimum(ratio * advantage, tf.clip_by_value(ratio, 0.8, 1.2) * advantage)
            )
        (slope,), norm = tf.clip_by_global_norm(tape.gradient(loss, [policy]), 0.1)
        policy.assign_sub(slope)
        return loss, norm

    call = (normal(10, 3), integers(4, 10), normal(10), integers(2, 10, dtype=np.float32))
    assert_matches_tensorflow(mesh, update, call, call)


def test_q_learning_with_replay(mesh):
    values, replay = tf.Variable(uniform(5, 2)), tf.Variable(np.zeros((4, 2), np.int32))
    generator = tf.random.Generator.from_seed(5)

    def episode(steps):
        state = 0
        for step in tf.range(steps):
            if generator.uniform([]) < 0.3:
                action = generator.uniform([], 0, 2, tf.int32)
            else:
                action = tf.argmax(values[state], output_type=tf.int32)
            after = tf.clip_by_value(state + 2 * action - 1, 0, 4)
            target = tf.cast(after == 4, tf.float32) + 0.9 * tf.reduce_max(values[after])
            values.scatter_nd_add([[state, action]], [0.5 * (target - values[state, action])])
            replay[step % 4].assign([state, action])
            state = after
        return state

    assert_matches_tensorflow(mesh, episode, (12,), (7,))


def test_mixture_of_experts(mesh):
    experts = tf.Variable(normal(3, 4, 4))

    def route(x):
        with tf.GradientTape() as tape:
            choice = tf.argmax(x[:, :3], 1, tf.int32)
            shares = [
                tf.nn.gelu(part @ experts[i]) for i, part in enumerate(tf.dynamic_partition(x, choice, 3))
            ]
            y = tf.dynamic_stitch(tf.dynamic_partition(tf.range(len(x)), choice, 3), shares)
        return y, tape.gradient(y, experts), tf.math.bincount(choice, minlength=3)

    assert_matches_tensorflow(mesh, route, (normal(9, 4),), (normal(2, 4),))
