"""Trains a digit classifier on several workers, with no TensorFlow: `python examples/data_parallel.py`.

Each worker has a copy of the weights and a share of every batch, and an all-reduce averages the gradients.
The same training on one worker must reach the same weights.

The data is E. Alpaydin and C. Kaynak's "Optical Recognition of Handwritten Digits" (UCI Machine Learning
Repository), in the copy that scikit-learn ships: `pip install scikit-learn`.
"""

import argparse

import numpy as np
from rich.progress import Progress
from sklearn.datasets import load_digits

import fnmesh
from fnmesh import op

BATCHES, BATCH_SIZE, HIDDEN = 12, 120, 32
LEARNING_RATE = 0.5
# The two runs add the same float32 numbers in different orders.
TOLERANCE = 1e-4


def logits(images, w1, b1, w2, b2):
    return op.MatMul(op.Tanh(op.MatMul(images, w1) + b1), w2) + b2


@fnmesh.trace
def loss(images, labels, *weights):
    losses, _ = op.SparseSoftmaxCrossEntropyWithLogits(logits(images, *weights), labels)
    return op.Mean(losses, 0)


@fnmesh.trace
def predict(images, *weights):
    return op.ArgMax(logits(images, *weights), 1)


def load_data():
    """Images and labels to train on, in batches, and then those that are held out."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = (images[order] / 16).astype(np.float32), labels[order]
    cut = BATCHES * BATCH_SIZE
    batches = images[:cut].reshape(BATCHES, BATCH_SIZE, -1), labels[:cut].reshape(BATCHES, BATCH_SIZE)
    return batches, (images[cut:], labels[cut:])


def initial_weights():
    random = np.random.default_rng(1)
    shapes = {"w1": (64, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, 10), "b2": (10,)}
    return {name: random.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}


def train(mesh, workers, epochs, progress):
    """Returns every worker's copy of each weight, and the accuracy on the held-out images."""
    batches, (test_images, test_labels) = load_data()
    device = mesh.parallel([f"/task:{task}" for task in range(workers)])
    # Each worker is sent its share of the data once.
    images, labels = (device.pack(np.split(array, workers, axis=1)) for array in batches)
    weights = [device.variable(name, value) for name, value in initial_weights().items()]
    gradients = mesh.register(loss.build(images, labels, *weights).library).vjp()

    @fnmesh.trace
    def step(batch, images, labels):
        _, _, *local = gradients(images[batch], labels[batch], *weights, 1.0)
        for weight, gradient in zip(weights, local):
            weight.assign_sub(LEARNING_RATE * fnmesh.all_reduce(gradient, "mean"))

    bar = progress.add_task(f"{workers} worker(s)", total=epochs * BATCHES)
    for _ in range(epochs):
        for batch in range(BATCHES):
            device.call(step, batch, images, labels)
            progress.advance(bar)
    accuracy = np.mean(predict(test_images, *weights) == test_labels)
    trained = [np.array(weight.read()) for weight in weights]
    for weight in weights:
        weight.delete()
    return trained, accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    # Each of these divides the batch evenly.
    parser.add_argument("--workers", type=int, default=2, choices=[2, 3, 4, 5, 6, 8])
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()
    with fnmesh.local(workers=options.workers) as mesh, Progress() as progress:
        together, accuracy = train(mesh, options.workers, options.epochs, progress)
        alone, accuracy_alone = train(mesh, 1, options.epochs, progress)
    difference = max(np.abs(copies - single).max() for copies, single in zip(together, alone))
    print(f"held-out accuracy: {accuracy:.1%} on {options.workers} workers, {accuracy_alone:.1%} on one")
    print(f"largest difference between their weights: {difference:.1e}")
    if not difference < TOLERANCE:
        raise SystemExit("the two runs reached different weights")


if __name__ == "__main__":
    main()
