"""Models from the tutorials of TensorFlow Probability."""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from survey.arrays import Tensors
from survey.exporters.common import Export, from_function, main, noise, perturb, requests, rng

distributions, bijectors = tfp.distributions, tfp.bijectors


def series(length: int) -> Tensors:
    return {"series": np.cumsum(noise(length)) + np.resize(3 * noise(7), length)}


def forecast() -> Export:
    """A structural time series: a Kalman filter over a trend and a week."""
    model = tfp.sts.Sum([tfp.sts.LocalLinearTrend(), tfp.sts.Seasonal(7)])

    def serve(series: Any) -> Any:
        scales = [tf.constant([0.5])] * len(model.parameters)
        future = tfp.sts.forecast(model, series[:, None], scales, num_steps_forecast=14)
        return future.mean(), future.stddev()

    return from_function(serve, [], requests(series, (30,), (90,), (365,)))


def gaussian_process() -> Export:
    kernel = tfp.math.psd_kernels.MaternFiveHalves(*(tf.Variable(1.5, dtype=tf.float64) for _ in range(2)))
    known = rng.normal(size=(200, 3))

    def serve(points: Any) -> Any:
        posterior = distributions.GaussianProcessRegressionModel(
            kernel, points, known, np.sin(known).sum(1), 0.01
        )
        return posterior.mean(), posterior.stddev()

    return from_function(
        serve, kernel, requests(lambda rows: {"points": rng.normal(size=(rows, 3))}, (2,), (30,), (300,))
    )


def hidden_markov() -> Export:
    """Finds the change points of a series of counts."""

    def serve(counts: Any) -> Any:
        model = distributions.HiddenMarkovModel(
            distributions.Categorical(tf.zeros(4)), distributions.Categorical(4 * tf.eye(4)),
            distributions.Poisson([3.0, 20.0, 40.0, 50.0]), tf.shape(counts)[0],
        )  # fmt: skip
        return model.posterior_mode(counts), model.posterior_marginals(counts).probs_parameter()

    def counts(length: int) -> Tensors:
        return {"counts": rng.poisson(np.repeat(rng.uniform(2, 50, length // 10), 10)).astype(np.float32)}

    return from_function(serve, [], requests(counts, (30,), (70,), (300,)))


def autoregressive_flow() -> Export:
    """The masked autoregressive flow of Papamakarios et al. (2017), in both directions."""
    networks = [
        bijectors.AutoregressiveNetwork(2, [6], hidden_units=[128, 128], activation="tanh") for _ in range(3)
    ]
    flip = bijectors.Permute(list(range(5, -1, -1)))
    chain = bijectors.Chain(
        [step for own in networks for step in (bijectors.MaskedAutoregressiveFlow(own), flip)]
    )
    flow = distributions.TransformedDistribution(
        distributions.Sample(distributions.Normal(0.0, 1.0), 6), chain
    )
    flow.log_prob(noise(1, 6))
    perturb(flow.trainable_variables)
    calls = requests(lambda rows: {"x": noise(rows, 6)}, (1,), (32,), (1000,))
    return from_function(lambda x: (flow.log_prob(x), chain.forward(x)), networks, calls)


def mixture_density() -> Export:
    head = tfp.layers.MixtureNormal(5, [2])
    layers = [tf.keras.layers.Dense(128, "tanh"), tf.keras.layers.Dense(head.params_size(5, [2])), head]
    model = tf.keras.Sequential([tf.keras.Input((10,)), *layers])

    def serve(x: Any) -> Any:
        predicted = model(x)
        return predicted.mean(), predicted.log_prob(x[:, :2]), predicted.stddev()

    return from_function(
        serve, model.weights, requests(lambda rows: {"x": noise(rows, 10)}, (1,), (32,), (1000,))
    )


def regression_data(rows: int) -> Tensors:
    x = rng.normal(size=(rows, 5))
    return {"x": x, "y": (x @ rng.normal(size=5) + rng.logistic(size=rows) > 0).astype(np.float64)}


def log_posterior(x: Any, y: Any, weights: Any) -> Any:
    likelihood = distributions.Bernoulli(tf.linalg.matvec(x, weights)).log_prob(y)
    return tf.reduce_sum(likelihood, -1) - tf.reduce_sum(weights**2, -1) / 2


def hamiltonian_monte_carlo() -> Export:
    def serve(x: Any, y: Any) -> Any:
        step = tfp.mcmc.HamiltonianMonteCarlo(lambda weights: log_posterior(x, y, weights), 0.02, 3)
        return tfp.mcmc.sample_chain(
            50, tf.zeros((4, 5), tf.float64), kernel=step, trace_fn=None, seed=(1, 2)
        )

    return from_function(serve, [], requests(regression_data, (50,), (200,), (1000,)))


def quasi_newton() -> Export:
    def serve(x: Any, y: Any) -> Any:
        def loss(weights: Any) -> Any:
            return tfp.math.value_and_gradient(lambda at: -log_posterior(x, y, at), weights)

        return tfp.optimizer.lbfgs_minimize(loss, tf.zeros(5, tf.float64), tolerance=1e-5).position

    return from_function(serve, [], requests(regression_data, (50,), (200,), (1000,)))


def linear_model() -> Export:
    def serve(x: Any, y: Any) -> Any:
        return tfp.glm.fit(x, y, tfp.glm.Bernoulli(), l2_regularizer=np.float64(1))[0]

    return from_function(serve, [], requests(regression_data, (50,), (200,), (1000,)))


MODELS = (
    autoregressive_flow, forecast, gaussian_process, hamiltonian_monte_carlo, hidden_markov, linear_model,
    mixture_density, quasi_newton,
)  # fmt: skip

if __name__ == "__main__":
    main({make.__name__: make for make in MODELS})
