"""Trains with TensorFlow's ParameterServerStrategy on the cluster in TF_CONFIG, and prints the outcome."""

import tensorflow as tf

strategy = tf.distribute.experimental.ParameterServerStrategy(
    tf.distribute.cluster_resolver.TFConfigClusterResolver()
)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    slope, steps = tf.Variable(0.0), tf.Variable(0)


def make_dataset(input_context):
    return tf.data.Dataset.from_tensor_slices([1.0, -1.0, 1.0]).shuffle(3).repeat().batch(2)


def descend(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((slope * x - 3 * x) ** 2)
    slope.assign_sub(0.2 * tape.gradient(loss, slope))
    steps.assign_add(1)


@tf.function
def train(iterator):
    for _ in tf.range(2):
        strategy.run(descend, args=(next(iterator),))


@tf.function
def per_worker():
    return strategy.distribute_datasets_from_function(make_dataset)


iterator = iter(coordinator.create_per_worker_dataset(per_worker))
for _ in range(20):
    coordinator.schedule(train, args=(iterator,))
coordinator.join()
print(slope.device, f"{slope.numpy():.3f}", steps.numpy())
