"""Programs from finance, physics, statistics, graphs and audio."""

import numpy as np
import tensorflow as tf

from tests.kernels.oracle import integers, normal, uniform
from tests.traced import assert_matches_tensorflow


def test_option_prices_and_greeks(mesh):
    def greeks(spot, volatility):
        def cdf(x):
            return 0.5 * tf.math.erfc(-x / np.sqrt(2))

        with tf.GradientTape() as outer:
            outer.watch(spot)
            with tf.GradientTape() as inner:
                inner.watch([spot, volatility])
                d1 = (tf.math.log(spot / 100) + 0.03 + volatility**2 / 2) / volatility
                price = spot * cdf(d1) - 100 * np.exp(-0.03) * cdf(d1 - volatility)
            delta, vega = inner.gradient(price, [spot, volatility])
        return price, delta, vega, outer.gradient(delta, spot)

    assert_matches_tensorflow(mesh, greeks, (np.linspace(80, 120, 5), np.linspace(0.1, 0.5, 5)))


def test_monte_carlo_value_at_risk(mesh):
    def risk(covariance, seed):
        shocks = tf.random.stateless_normal([200, 10, 3], seed) @ tf.linalg.cholesky(covariance)
        wealth = tf.reduce_mean(tf.math.cumprod(1 + 0.01 * shocks, axis=1), -1)
        peaks = tf.transpose(tf.scan(tf.maximum, tf.transpose(wealth)))
        losses = tf.sort(1 - wealth[:, -1], direction="DESCENDING")
        return losses[10], tf.reduce_mean(losses[:10]), tf.reduce_max(1 - wealth / peaks)

    assert_matches_tensorflow(mesh, risk, (np.eye(3, dtype=np.float32) + 0.2, [3, 4]))


def test_binomial_tree_with_early_exercise(mesh):
    def price(steps):
        def payoff(step):
            return tf.nn.relu(100 - 100 * 1.05 ** tf.cast(2 * tf.range(step + 1) - step, tf.float32))

        values = payoff(steps)
        for step in tf.range(steps - 1, -1, -1):
            tf.autograph.experimental.set_loop_options(shape_invariants=[(values, tf.TensorShape([None]))])
            values = tf.maximum(0.499 * (values[1:] + values[:-1]), payoff(step))
        return values[0]

    assert_matches_tensorflow(mesh, price, (30,), (1,))


def test_gravity_by_leapfrog(mesh):
    def simulate(position, velocity):
        for _ in tf.range(20):
            with tf.GradientTape() as tape:
                tape.watch(position)
                squares = tf.reduce_sum(tf.math.squared_difference(position[:, None], position), -1)
                energy = -tf.reduce_sum(tf.linalg.set_diag(tf.math.rsqrt(squares + 0.1), tf.zeros(6))) / 2
            velocity -= 0.01 * tape.gradient(energy, position)
            position += 0.01 * velocity
        return position, tf.reduce_sum(tf.linalg.cross(position, velocity), 0)

    assert_matches_tensorflow(mesh, simulate, (normal(6, 3), normal(6, 3, seed=1)))


def test_wave_packet_by_split_steps(mesh):
    def evolve(x):
        wave = tf.exp(tf.complex(-(x**2), 2 * x))
        frequency = tf.signal.ifftshift(tf.range(-16.0, 16.0))
        for _ in tf.range(10):
            wave *= tf.exp(tf.complex(0.0, -0.01 * x**2))
            wave = tf.signal.ifft(tf.signal.fft(wave) * tf.exp(tf.complex(0.0, -0.01 * frequency**2)))
        return tf.abs(wave) ** 2

    assert_matches_tensorflow(mesh, evolve, (np.linspace(-4, 4, 32, dtype=np.float32),))


def test_ising_model(mesh):
    def sweep(spins):
        parity = (tf.range(8)[:, None] + tf.range(8)) % 2
        for step in tf.range(12):
            field = tf.add_n([tf.roll(spins, shift, axis) for shift in (1, -1) for axis in (0, 1)])
            chance = tf.random.stateless_uniform([8, 8], tf.stack([step, 7]))
            flips = (chance < tf.exp(-0.8 * spins * field)) & (parity == step % 2)
            spins = tf.where(flips, -spins, spins)
        return spins

    assert_matches_tensorflow(mesh, sweep, (np.sign(normal(8, 8)),))


def test_implicit_heat_equation(mesh):
    def cool(heat, rate):
        with tf.GradientTape() as tape:
            tape.watch(rate)
            bands = tf.stack([-rate, 1 + 2 * rate, -rate])[:, None] * tf.ones_like(heat)
            for _ in tf.range(5):
                heat = tf.linalg.tridiagonal_solve(bands, heat)
            total = tf.norm(heat)
        return heat, tape.gradient(total, rate)

    assert_matches_tensorflow(mesh, cool, (uniform(12), 0.3))


def test_kalman_filter(mesh):
    def smooth(readings):
        move = tf.linalg.expm(tf.constant([[0, 0.1], [-0.1, 0]]))

        def step(state, reading):
            mean, spread = tf.linalg.matvec(move, state[0]), move @ state[1] @ tf.transpose(move)
            gain = spread @ tf.linalg.inv(spread + tf.eye(2))
            return mean + tf.linalg.matvec(gain, reading - mean), (tf.eye(2) - gain) @ spread

        means, spreads = tf.scan(step, readings, (tf.zeros(2), tf.eye(2)))
        return means, tf.linalg.logdet(spreads)

    assert_matches_tensorflow(mesh, smooth, (normal(9, 2),), (normal(4, 2),))


def test_gaussian_process_likelihood(mesh):
    def fit(x, y, scale):
        with tf.GradientTape() as tape:
            tape.watch(scale)
            gram = tf.exp(-((x - tf.transpose(x)) ** 2) / scale) + 0.1 * tf.eye(8, dtype=x.dtype)
            root = tf.linalg.cholesky(gram)
            loss = tf.reduce_sum(y * tf.linalg.cholesky_solve(root, y)) + tf.linalg.slogdet(gram)[1]
        return loss, tape.gradient(loss, scale), tf.linalg.pinv(gram), tf.linalg.lstsq(gram, y)

    x, y = (normal(8, 1, dtype=np.float64, seed=seed) for seed in (0, 1))
    assert_matches_tensorflow(mesh, fit, (x, y, np.float64(0.7)))


def test_k_means_until_settled(mesh):
    def cluster(points):
        centres, moved = points[:3], tf.constant(1.0)
        while moved > 1e-4:
            nearest = tf.argmin(tf.norm(points[:, None] - centres, axis=-1), 1)
            updated = tf.math.unsorted_segment_mean(points, nearest, 3)
            centres, moved = updated, tf.reduce_max(tf.abs(updated - centres))
        return centres

    assert_matches_tensorflow(mesh, cluster, (normal(30, 2),))


def test_newton_steps_from_jacobians(mesh):
    def newton(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                cost = tf.reduce_sum(10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
            slope = inner.gradient(cost, x)
        return x - tf.linalg.solve(outer.jacobian(slope, x), slope[:, None])[:, 0]

    assert_matches_tensorflow(mesh, newton, (normal(4, dtype=np.float64),))


def test_page_rank(mesh):
    def rank(edges):
        links = tf.sparse.reorder(tf.SparseTensor(edges, tf.ones(len(edges)), [5, 5]))
        links = tf.sparse.transpose(links / tf.sparse.reduce_sum(links, 1, keepdims=True))
        scores = tf.fill([5, 1], 0.2)
        for _ in tf.range(15):
            scores = 0.03 + 0.85 * tf.ensure_shape(tf.sparse.sparse_dense_matmul(links, scores), [5, 1])
        return scores, tf.argsort(scores[:, 0])

    assert_matches_tensorflow(mesh, rank, (np.int64([[0, 1], [3, 0], [1, 2], [2, 0], [2, 4], [4, 0]]),))


def test_graph_attention_step(mesh):
    weights = tf.Variable(normal(4, 4))

    def train(nodes, sources, targets):
        with tf.GradientTape() as tape:
            hidden = nodes @ weights
            scores = tf.nn.leaky_relu(
                tf.einsum("ed,ed->e", *(tf.gather(hidden, e) for e in (sources, targets)))
            )
            scores = tf.exp(scores - tf.gather(tf.math.unsorted_segment_max(scores, targets, 6), targets))
            scores /= tf.gather(tf.math.unsorted_segment_sum(scores, targets, 6), targets)
            mixed = tf.math.unsorted_segment_sum(scores[:, None] * tf.gather(hidden, sources), targets, 6)
            loss = tf.reduce_mean(tf.nn.elu(mixed) ** 2)
        weights.assign_sub(0.1 * tape.gradient(loss, weights))
        return loss

    calls = [(normal(6, 4), integers(6, edges), integers(6, edges, seed=1)) for edges in (9, 14)]
    assert_matches_tensorflow(mesh, train, *calls)


def test_breadth_first_search(mesh):
    def distances(neighbours, counts):
        graph = tf.RaggedTensor.from_row_lengths(neighbours, counts)
        found, frontier, depth = tf.fill([6], -1), tf.constant([0]), 0
        while tf.size(frontier) > 0:
            tf.autograph.experimental.set_loop_options(shape_invariants=[(frontier, tf.TensorShape([None]))])
            found = tf.tensor_scatter_nd_update(found, frontier[:, None], tf.fill(tf.shape(frontier), depth))
            reached = tf.unique(tf.gather(graph, frontier).flat_values).y
            frontier, depth = tf.boolean_mask(reached, tf.gather(found, reached) < 0), depth + 1
        return found

    assert_matches_tensorflow(mesh, distances, ([1, 2, 3, 3, 0, 4], [2, 1, 2, 1, 0, 0]))


def test_speech_features(mesh):
    def features(sound):
        spectrum = tf.signal.stft(sound, 64, 32, pad_end=True)
        mel = tf.abs(spectrum) @ tf.signal.linear_to_mel_weight_matrix(10, 33, 8000, 100, 3800)
        window = tf.signal.inverse_stft_window_fn(32)
        again = tf.signal.inverse_stft(spectrum, 64, 32, window_fn=window)
        return tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(mel + 1e-3)), again

    assert_matches_tensorflow(mesh, features, (normal(2, 300),))


def test_wav_round_trip(mesh):
    def quieten(sound):
        wav = tf.audio.encode_wav(sound * tf.signal.kaiser_window(50)[:, None], 8000)
        decoded, rate = tf.audio.decode_wav(wav, desired_channels=1, desired_samples=64)
        return wav, rate, tf.signal.mdct(decoded[:, 0], 16)

    assert_matches_tensorflow(mesh, quieten, (uniform(50, 2, low=-1),))
