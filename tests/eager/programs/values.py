"""Eager ops, variables and tables."""

import threading

import tensorflow as tf
from tensorflow.python.eager import context, executor

from tests.eager.programs.support import (
    LARGE,
    compared,
    from_both_sides,
    handle_named,
    normal,
)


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
        return handle_named("named")

    with on(1):
        tf.raw_ops.AssignVariableOp(resource=handle(), value=4)
        tf.function(lambda: tf.raw_ops.AssignAddVariableOp(resource=handle(), value=1) and None)()
        found = tf.raw_ops.ReadVariableOp(resource=handle(), dtype=tf.int32).numpy()
    with on(0):
        here = handle()
        assert tf.raw_ops.VarIsInitializedOp(resource=here) == ("localhost" in here.device)
    return found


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
def tensor_lists_cross_to_the_client(on):
    with on(0):
        items = tf.raw_ops.TensorListReserve(element_shape=[-1], num_elements=3, element_dtype=tf.float32)
        items = tf.raw_ops.TensorListSetItem(input_handle=items, index=1, item=[1.0, 2.0])
    with tf.device("/job:localhost"):
        items = tf.raw_ops.TensorListPushBack(input_handle=items, tensor=[3.0, 4.0])
    with on(1):
        return tf.raw_ops.TensorListStack(input_handle=items, element_shape=[2], element_dtype=tf.float32)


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
