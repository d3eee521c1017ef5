"""Programs for TensorFlow's own client. Each takes `on`, which gives the device scope of a task.

A program that is `compared` runs on a cluster and then in the client alone, and both runs must agree.
"""

import tempfile
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import cancellation, context, executor
from tensorflow.python.framework import ops

PROGRAMS = {}
LONG = set()
LARGE = (300, 100)  # too large for the coordinator to hold


def on_cluster(program):
    PROGRAMS[program.__name__] = program
    return program


def compared(program):
    def compare(on):
        found, wanted = (tf.nest.flatten(program(scope)) for scope in (on, lambda task: tf.device(None)))
        assert len(found) == len(wanted) > 0
        for ours, theirs in zip(map(np.asarray, found), map(np.asarray, wanted)):
            if theirs.dtype.kind in "fc":
                np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-5, strict=True)
            else:
                np.testing.assert_array_equal(ours, theirs, strict=True)

    PROGRAMS[program.__name__] = compare
    return program


def long(program):
    LONG.add(program.__name__)
    return program


def normal(*shape):
    return tf.constant(np.random.default_rng(shape).standard_normal(shape), tf.float32)


def from_both_sides(on, function, *args):
    """Calls a function that the client cuts into components, and then one that a task gets whole."""
    cut = function(*args)
    with on(0):
        return [tf.nest.map_structure(np.array, cut), tf.nest.map_structure(np.array, function(*args))]


@compared
def eager_ops(on):
    x, large = normal(3, 3), normal(*LARGE)
    with on(0):
        y, z = tf.matmul(x, x) + 1, tf.tanh(large)
        values, indices = tf.math.top_k(y, 2)
        nothing = tf.zeros([0, 2]) + 1
    with on(1):
        return [tf.reduce_sum(y, 0), z * 2, tf.split(z, 2), values, indices, nothing, tf.identity(z)]


@compared
def every_dtype_there_and_back(on):
    kinds = [
        "bool",
        "int8",
        "uint16",
        "int64",
        "uint64",
        "bfloat16",
        "float16",
        "float64",
        "complex64",
        "complex128",
    ]
    given = [tf.cast(tf.range(size) % 7, kind) for kind in kinds for size in (3, 70_000)]
    given += [
        tf.constant([b"", b"a\0"]),
        tf.constant([b"long" * 40_000, b""]),
        tf.constant([1, -2], tf.qint8),
    ]
    with on(0):
        there = [tf.reshape(x, [1, -1]) for x in given]
    with on(1):
        moved = [tf.reshape(x, [-1]) for x in there]
    assert [x.dtype for x in moved] == [x.dtype for x in given]
    return [x.numpy() for x in moved]


@compared
def variables(on):
    with on(1):
        v, table = tf.Variable([1.0, 2.0]), tf.Variable(normal(*LARGE))
    before = table.read_value()
    v.assign_add([1.0, 1.0])
    with on(0):
        v.assign(v * 3)
        table.scatter_add(tf.IndexedSlices(tf.ones([2, 100]), [4, 4]))
    return [v.numpy(), before, table.numpy(), tf.gather(table, [4])]


@compared
def named_variables_belong_to_their_device(on):
    def handle():
        return tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[], shared_name="named")

    with on(1):
        tf.raw_ops.AssignVariableOp(resource=handle(), value=4)
        tf.function(lambda: tf.raw_ops.AssignAddVariableOp(resource=handle(), value=1) and None)()
        found = tf.raw_ops.ReadVariableOp(resource=handle(), dtype=tf.int32).numpy()
    with on(0):
        here = handle()
        assert tf.raw_ops.VarIsInitializedOp(resource=here) == ("localhost" in here.device)
    return found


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
def tables(on):
    with on(1):
        entries = tf.lookup.KeyValueTensorInitializer(["a", "b"], tf.constant([1, 2], tf.int64))
        static = tf.lookup.StaticHashTable(entries, -1)
        anonymous = tf.lookup.StaticHashTable(entries, -1, experimental_is_anonymous=True)
        mutable = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.5)
    mutable.insert(tf.constant([2], tf.int64), [7.0])
    find = tf.function(lambda keys: mutable.lookup(static.lookup(keys)))
    keys = tf.constant(["b", "c", "a"])
    return [anonymous.lookup(keys), mutable.size(), from_both_sides(on, find, keys)]


@compared
def gradient_tape(on):
    with on(0):
        w = tf.Variable(normal(4, 3))
    with on(1):
        b = tf.Variable(normal(3))
    x, scale = normal(2, 4), tf.function(lambda y: tf.tanh(y) * b)
    with tf.GradientTape() as tape:
        tape.watch(x)
        with on(0):
            y = x @ w
        with on(1):
            y = scale(y + b)
        loss = tf.reduce_sum(scale(y) ** 2)
    return [loss, tape.gradient(loss, [x, w, b])]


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
def a_loop_across_tasks(on):
    with on(1):
        v = tf.Variable(1.0)

    @tf.function
    def f(x, steps):
        for i in tf.range(steps):
            with on(0):
                x = x * 0.5 + v
            for _ in tf.range(i % 3):
                with on(1):
                    v.assign_add(tf.sin(x))
        return x, v.read_value()

    return [from_both_sides(on, f, tf.constant(1.0), tf.constant(steps)) for steps in (0, 1, 25)]


@compared
def a_loop_on_one_task(on):
    with on(1):
        w, count = tf.Variable(normal(8, 8)), tf.Variable(0)

    @tf.function
    def f(x):
        with on(1):
            rows = tf.TensorArray(tf.float32, 20)
            for i in tf.range(20):
                x = tf.tanh(x @ w * 0.1 + 1)
                if i % 2 == 0:
                    count.assign_add(1)
                rows = rows.write(i, x)
            return rows.stack()[-3:], count.read_value()

    return from_both_sides(on, f, normal(2, 8))


@compared
def branches_across_tasks(on):
    with on(1):
        v = tf.Variable(1.0)

    def spin(x):
        for _ in tf.range(3):
            with on(0):
                x += 1
            with on(1):
                x *= v
        return x

    def bump(x):
        with on(1):
            return v.assign_add(x)

    def local_loop(x):
        with on(1):
            return tf.while_loop(lambda y: y < 50, lambda y: [y * 2 + 1], [x])[0]

    @tf.function
    def f(x, index):
        with on(0):
            is_odd = index % 2 == 1
        y = tf.cond(is_odd, lambda: spin(x), lambda: bump(x))
        return tf.switch_case(index, [lambda: local_loop(y), lambda: bump(y), lambda: -y])

    return [from_both_sides(on, f, tf.constant(2.0), tf.constant(index)) for index in (0, 1, 2, 7, -1)]


@compared
def gradients_of_loops_and_branches(on):
    with on(1):
        w = tf.Variable(normal(3, 3))

    def forward(x):
        with on(1):
            for _ in tf.range(4):
                x = tf.tanh(x @ w)
            x = x * x if tf.reduce_sum(x) > -100 else x
        return tf.reduce_sum(x)

    def gradient(f, x):
        with tf.GradientTape() as tape:
            loss = f(x)
        return tape.gradient(loss, w)

    f, x = tf.function(forward), normal(2, 3)
    with on(0):  # from the client's device, TensorFlow's client crashes, also with its own servers
        taped = gradient(f, x)
    return [taped, from_both_sides(on, tf.function(gradient), f, x)]


@compared
def tensor_lists_cross_to_the_client(on):
    with on(0):
        items = tf.raw_ops.TensorListReserve(element_shape=[-1], num_elements=3, element_dtype=tf.float32)
        items = tf.raw_ops.TensorListSetItem(input_handle=items, index=1, item=[1.0, 2.0])
    with tf.device("/job:localhost"):
        items = tf.raw_ops.TensorListPushBack(input_handle=items, tensor=[3.0, 4.0])
    with on(1):
        return tf.raw_ops.TensorListStack(input_handle=items, element_shape=[2], element_dtype=tf.float32)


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


def train(on, build, x, call):
    keras.utils.set_random_seed(0)
    first, second = build()
    with on(0):
        hidden = first(x)
    with on(1):
        second(hidden)
    weights, optimizer = first.trainable_weights + second.trainable_weights, keras.optimizers.Adam(0.01)
    labels = tf.range(len(x)) % 3

    def step(x):
        with tf.GradientTape() as tape:
            with on(0):
                hidden = first(x, training=True)
            with on(1):
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, second(hidden)))
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return loss

    optimizer.build(weights)
    losses = [call(step, x)]
    assert on(0)._device_name is None or "task:1" in second.weights[0].value.device
    return [losses, [weight.numpy() for weight in weights]]


def in_every_way(on):
    def call(step, x):
        traced = tf.function(step)
        return [step(x), from_both_sides(on, traced, x), from_both_sides(on, traced, x)]

    return call


@compared
def keras_dense_layers(on):
    def build():
        return keras.layers.Dense(16, activation="relu"), keras.layers.Dense(3)

    return train(on, build, normal(8, 5), in_every_way(on))


@long
@compared
def keras_convolutions(on):
    def build():
        layers = keras.layers
        first = [layers.Conv2D(4, 3, use_bias=False), layers.BatchNormalization(), layers.MaxPool2D()]
        second = [layers.Conv2D(4, 2, activation="relu"), layers.LayerNormalization(), layers.Flatten()]
        return keras.Sequential(first), keras.Sequential([*second, layers.Dense(3)])

    return train(on, build, normal(6, 10, 10, 2), in_every_way(on))


@long
@compared
def keras_recurrent_layers(on):
    def build():
        first = keras.Sequential([keras.layers.Embedding(20, 4), keras.layers.LSTM(5)])
        return first, keras.layers.Dense(3)

    return train(on, build, tf.reshape(tf.range(24) % 20, [4, 6]), in_every_way(on))


@compared
def asynchronous_mode(on):
    with on(1):
        v = tf.Variable(0.0)
    local, double = tf.Variable(1.0), tf.function(lambda: v.assign(v * 2) + local)
    with context.executor_scope(executor.new_executor(enable_async=True)):
        x = tf.ones([2])
        for step in range(20):
            with on(step % 2):
                x = x + 1
        context.async_wait()
        v.assign_add(tf.reduce_sum(x))
        context.async_wait()
        with on(0):
            doubled = double()
        found = [x.numpy(), doubled.numpy()]
    return [found, v.numpy()]


@compared
def uses_of_a_variable_keep_their_order(on):
    with on(1):
        v = tf.Variable(0)
    read, found = tf.function(lambda: v + 0), []
    for _ in range(3):
        for _ in range(20):
            v.assign_add(1, read_value=False)
        found.append(read().numpy())
        v.assign_sub(3, read_value=False)
        with on(0):
            found.append(read())
    return found


@compared
def threads(on):
    with on(1):
        total = tf.Variable(0)
    add = tf.function(lambda x: total.assign_add(x)).get_concrete_function(tf.constant(1))

    def work(task):
        for _ in range(10):
            add(tf.constant(1)).numpy()
            with on(task % 2):
                add(tf.constant(2)).numpy()

    running = [threading.Thread(target=work, args=[task]) for task in range(4)]
    for thread in running:
        thread.start()
    for thread in running:
        thread.join()
    return total.numpy()


@compared
def iterators(on):
    with on(0):
        dataset = tf.data.Dataset.range(9).map(lambda i: tf.cast(i, tf.float32) * 2).batch(2).prefetch(1)
        shuffled = iter(tf.data.Dataset.from_tensor_slices(normal(*LARGE)).shuffle(50, seed=1).batch(200))
        iterator, total = iter(dataset), tf.Variable(0.0)
        found = [next(iterator), tf.shape(next(shuffled))]
    step = tf.function(lambda iterator: total.assign_add(tf.reduce_sum(next(iterator))))

    @tf.function
    def use_up(iterator):
        for x in iterator:
            total.assign_add(tf.reduce_max(x))
        return total.read_value()

    found += from_both_sides(on, step, iterator)
    with on(0):
        found += [use_up(iterator).numpy(), tf.function(lambda: next(iter(dataset)))().numpy()]
        with pytest.raises(tf.errors.OutOfRangeError):
            step(iterator)
            context.async_wait()
        context.async_clear_error()
        iterator = iter(dataset)
    return [found, use_up(iterator)]


@compared
def the_clients_tables_and_queues(on):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1, 2], [10, 20]), -1)
    queue = tf.queue.FIFOQueue(2, tf.int32, shapes=[])
    queue.enqueue_many([[2, 3]])
    return from_both_sides(on, tf.function(lambda: table.lookup(queue.dequeue() * 1) + 1))


@compared
def checkpoints(on):
    variables = []
    for task in range(2):
        with on(task):
            variables.append(tf.Variable(normal(*LARGE) + task))
    found = []
    for saved in (variables, variables[1:]):
        checkpoint = tf.train.Checkpoint(saved=list(saved))
        with tempfile.TemporaryDirectory() as folder:
            path = checkpoint.write(f"{folder}/checkpoint")
            saved[0].assign(saved[0] * 0)
            checkpoint.read(path).assert_consumed()
            found += [variable.numpy() for variable in saved]
    return found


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


@on_cluster
def errors_have_tensorflows_codes(on):
    with on(1):
        v, unset = (
            tf.Variable([1.0, 2.0]),
            tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[], shared_name="unset"),
        )

    @tf.function
    def pick(index):
        with on(1):
            x = tf.gather(v, index)
        with on(0):
            tf.debugging.assert_less(x, 2.0, "too large")
            return x + 1

    failures = [
        (tf.errors.InvalidArgumentError, lambda: tf.matmul(tf.ones([2, 3]), tf.ones([2, 3]))),
        (
            tf.errors.FailedPreconditionError,
            lambda: tf.raw_ops.ReadVariableOp(resource=unset, dtype=tf.int32),
        ),
        (tf.errors.InvalidArgumentError, lambda: pick(tf.constant(5))),
        (tf.errors.InvalidArgumentError, lambda: pick(tf.constant(1))),
    ]
    for kind, fail in failures:
        for scope in (tf.device(None), on(0)):
            with pytest.raises(kind), scope:
                fail()
                context.async_wait()
            context.async_clear_error()
            assert from_both_sides(on, pick, tf.constant(0)) == [2, 2]


@on_cluster
def cancellation_stops_a_loop(on):
    with on(1):
        steps = tf.Variable(0)

    def spin(tasks):
        x = tf.constant(1.0)
        while x > 0:
            for task in tasks:
                with on(task):
                    x = tf.abs(tf.sin(x)) + 1
                    steps.assign_add(1)
        return x

    # The client can cancel only what it does not stream.
    unstreamed = executor.new_executor(enable_async=False, enable_streaming_enqueue=False)
    queue = tf.queue.FIFOQueue(1, tf.int32)
    dequeue = tf.function(queue.dequeue).get_concrete_function()
    alone, across = (tf.function(spin).get_concrete_function(tasks) for tasks in ([1], [0, 1]))
    for scope, endless in ((on(0), alone), (tf.device(None), across), (on(1), dequeue)):
        manager = cancellation.CancellationManager()
        function = manager.get_cancelable_function(endless)
        threading.Timer(0.5, manager.start_cancel).start()
        with pytest.raises(tf.errors.CancelledError), context.executor_scope(unstreamed), scope:
            function()
        assert steps.assign(-5).numpy() == -5
