"""Functions, run whole on a task and cut into components."""

import tensorflow as tf
from tensorflow.python.framework import ops

from tests.eager.programs.support import (
    LARGE,
    compared,
    from_both_sides,
    long,
    normal,
    on_cluster,
)


@compared
def variables_that_a_function_makes(on):
    made = []

    @tf.function
    def f(x):
        for task in range(2) if not made else ():
            with on(task):
                made.append(tf.Variable(tf.fill([2], task + 2.0)))
        return made[0].assign_add(x) * made[1]

    return from_both_sides(on, f, tf.ones([2]))


@compared
def components_exchange_tensors(on):
    with on(1):
        v = tf.Variable(normal(*LARGE))
    local = tf.Variable(2.0)

    @tf.function
    def f(x):
        with on(0):
            a = x * local
        with on(1):
            b = v.assign_add(a)
        c = tf.reduce_mean(b) + local.assign_add(1.0)
        with on(0):
            return x, b * c, tf.strings.as_string(tf.size(a))

    return [from_both_sides(on, f, normal(*LARGE)), local.numpy()]


@compared
def shapes_that_vary(on):
    with on(1):
        w = tf.Variable(normal(4, 2))

    @tf.function(input_signature=[tf.TensorSpec([None, 4])])
    def f(x):
        with on(1):
            y = tf.nn.relu(x @ w)
        with on(0):
            return tf.boolean_mask(y, y > 0), tf.zeros(tf.shape(y))

    return [from_both_sides(on, f, normal(rows, 4)) for rows in (1, 5, 0)]


@compared
def compiled_functions(on):
    with on(1):
        v = tf.Variable(3.0)
        inner = tf.function(lambda x: v.assign_add(x) * x, jit_compile=True)
        first = inner(tf.constant(2.0))

    @tf.function
    def outer(x):
        with on(1):
            return inner(x) + 1

    return [first, outer(tf.constant(1.0))]


@long
@compared
def ops_that_the_client_fuses(on):
    def network(x, kernel, depthwise, bias, dense):
        with on(1):
            convolved = tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), bias)
            padded = tf.nn.conv2d(tf.pad(x, [[0, 0], [1, 2], [2, 1], [0, 0]]), kernel, 2, "VALID")
            spread = tf.nn.bias_add(tf.nn.depthwise_conv2d(x, depthwise, [1] * 4, "SAME"), bias)
            statistics = bias, bias, bias, bias * bias
            normalized = tf.compat.v1.nn.fused_batch_norm(convolved * 2, *statistics, is_training=False)[0]
            rows = tf.reshape(tf.nn.max_pool2d(tf.nn.leaky_relu(convolved, 0.3), 2, 2, "SAME"), [-1, 4])
            activations = tf.nn.relu, tf.nn.elu, tf.tanh, tf.sigmoid, tf.nn.gelu, tf.nn.leaky_relu, tf.nn.silu
            layers = [f(tf.nn.bias_add((rows + i) @ dense, bias)) for i, f in enumerate(activations)]
            layers.append(tf.nn.gelu(tf.nn.bias_add((rows - 1) @ dense, bias), approximate=True))
            mish = rows * tf.tanh(tf.nn.softplus(rows))
            scores = tf.nn.softmax(tf.matmul(x, x, transpose_b=True) * 0.5 + 1)
            outputs = [tf.nn.relu6(spread), tf.nn.relu(normalized), padded, mish, scores, *layers]
            return [*outputs, tf.exp(tf.sin(tf.abs(rows)))]

    @tf.function
    def with_gradients(*args):
        with on(1):
            with tf.GradientTape() as tape:
                tape.watch(args)
                loss = tf.add_n([tf.reduce_mean(y) for y in network(*args)])
            return tape.gradient(loss, args)

    args = normal(2, 6, 6, 4), normal(3, 3, 4, 4) / 4, normal(3, 3, 4, 1), normal(4), normal(4, 4)
    return [tf.function(network)(*args), with_gradients(*args)]


@on_cluster
def results_say_where_they_are(on):
    with on(1):
        v = tf.Variable(1)

    @tf.function
    def f(x):
        with on(1):
            y = v + 1
        return x + v, y

    for scope, caller in (
        (tf.device(None), "localhost/replica:0/task:0"),
        (on(0), "worker/replica:0/task:0"),
    ):
        with scope:
            results = f(tf.constant(2))
        assert [result.numpy() for result in results] == [3, 2]
        places = [f"/job:{task}/device:CPU:0" for task in (caller, "worker/replica:0/task:1")]
        assert [result.backing_device for result in results] == places


@on_cluster
def packed_variables(on):
    parts = []
    for task in range(2):
        with on(task):
            parts.append(tf.Variable(task + 1.0))
    packed = ops.pack_eager_tensors([part.handle for part in parts])

    @tf.function
    def f():
        reads = []
        for task in range(2):
            with on(task):
                reads.append(tf.raw_ops.ReadVariableOp(resource=packed, dtype=tf.float32))
        return reads[0] + 10 * reads[1]

    assert from_both_sides(on, f) == [21, 21]


@on_cluster
def remote_call(on):
    inner = tf.function(lambda x: x + 1).get_concrete_function(tf.TensorSpec([], tf.int32))
    target = "/job:worker/replica:0/task:1/device:CPU:0"
    outer = tf.function(lambda x: tf.raw_ops.RemoteCall(target=target, args=[x], Tout=[tf.int32], f=inner))
    assert outer(tf.constant(1))[0] == 2
