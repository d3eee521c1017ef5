"""`fit` sends steps ahead only where nobody can tell, and feeders share a dataset's batches."""

import _thread
import queue
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import fnmesh
from fnmesh.handles import requests
from fnmesh.tensorflow.training import feeding
from fnmesh.tensorflow.training.stepping import Step
from tests.keras_front_end.support import another_client
from tests.server.support import long_test, refused
from tests.training import models
from tests.training.support import assert_same_training, on_mesh

BATCHES = 150


class Counting(keras.Model):
    """It counts how often it has seen each number, and folds them in order. A negative one fails."""

    def __init__(self):
        super().__init__()
        self.seen, self.order = self.add_weight((BATCHES,), "zeros"), self.add_weight((), "zeros")
        self.built = True
        self.compile("sgd")

    def call(self, x):
        return x

    def train_step(self, x):
        tf.debugging.assert_non_negative(x, "a bad batch")
        self.seen.assign_add(tf.reduce_sum(tf.one_hot(tf.cast(x[:, 0], tf.int32), BATCHES), 0))
        return {"order": self.order.assign((3 * self.order + tf.cast(x[0, 0], tf.float32)) % 1009)}


def counting_on(mesh, **options):
    with mesh.scope("net", attach=True, **options) as scope:
        scope.track(model=(model := Counting()))
    return model, scope


def numbers(values=range(BATCHES)):
    return tf.data.Dataset.from_tensor_slices(np.array(values)[:, None]).batch(1)


def test_steps_that_are_sent_ahead_keep_their_order_and_their_epochs(mesh):
    """Large batches take another connection than small ones."""

    def batches():
        return (np.full((1, 1 + 300_000 * (n % 3 == 0)), n) for n in range(BATCHES))

    def orders(model):
        dataset = tf.data.Dataset.from_generator(batches, output_signature=tf.TensorSpec((1, None), tf.int64))
        return model.fit(
            dataset, steps_per_epoch=7, epochs=3, verbose=0, shuffle=False
        ).history, model.seen.numpy().tolist()

    assert orders(counting_on(mesh)[0]) == orders(Counting())


@pytest.mark.parametrize("is_dataset", [False, True])
def test_fit_does_not_wait_for_the_iterators_of_arrays_to_be_freed(mesh, is_dataset):
    """A dataset's are freed before the next is used, as in Keras, since they may hold the lock of a cache."""
    freers, next_logs = queue.SimpleQueue(), feeding.Prefetching.next_logs

    def watched(feeder, step, batches):
        weakref.finalize(batches, lambda: freers.put(threading.current_thread()))
        return next_logs(feeder, step, batches)

    with mock.patch.object(feeding.Prefetching, "next_logs", watched):
        data = numbers([1]) if is_dataset else np.ones((1, 1), np.int64)
        counting_on(mesh)[0].fit(data, epochs=3, verbose=0, shuffle=False)
    assert [freers.get(timeout=30) is threading.current_thread() for _ in range(3)] == [is_dataset] * 3


def test_a_step_that_is_sent_ahead_is_sent_once(mesh):
    model, _ = counting_on(mesh)
    with mock.patch.object(mesh.transport, "submit", wraps=mesh.transport.submit) as submit:
        model.fit(numbers(range(40)), verbose=0, shuffle=False)
    steps = [call for call in submit.call_args_list if not call.args[0].HasField("create_variable")]
    assert len(steps) == model.seen.numpy().sum() == 40


def test_a_long_chain_of_calls_runs_in_order_or_fails_whole(mesh):
    total = mesh.variable("total", np.int64(0))

    @fnmesh.trace
    def add(x, total):
        total.assign(total.read() * 3 % 1009 + 12 // x)

    function = mesh.register(add.build(np.int64(1), total).library)
    futures = [None]
    for x in [1, 2, 3, 0, *[1] * 600]:
        request = requests.call_request(mesh.transport, function)
        futures.append(
            mesh.transport.submit(request, [np.int64(x), total], requests.all_results, None, futures[-1])
        )
    codes = [future.exception() and future.exception().code.name for future in futures[1:]]
    assert codes == [None] * 3 + ["INVALID_ARGUMENT"] + ["ABORTED"] * 600
    assert total.read() == (12 * 3 + 6) * 3 + 4


def test_no_step_follows_one_that_fails(mesh):
    model, _ = counting_on(mesh)
    with pytest.raises(fnmesh.Error, match="a bad batch"):
        model.fit(numbers([0, 1, -1, 2, 3]), verbose=0, shuffle=False)
    assert np.flatnonzero(model.seen.numpy()).tolist() == [0, 1]


def test_the_small_steps_of_a_long_run_share_calls_and_end_as_in_keras(mesh):
    """Each epoch ends with a batch of another shape, and the last fails in the middle of a group."""
    rows = np.arange(2 * 700 + 1)[:, None] % BATCHES
    good = tf.data.Dataset.from_tensor_slices(rows).batch(2)
    bad = numbers([*rows[:40, 0], -1, *rows[:, 0]])

    def train(model, error):
        history = model.fit(good, epochs=3, verbose=0, shuffle=False).history
        order = model.order.numpy()  # now, since in Keras a step that fails still writes it
        with pytest.raises(error, match="a bad batch"):
            model.fit(bad, epochs=2, verbose=0, shuffle=False)
        return history, order, model.seen.numpy().tolist()

    with mock.patch.object(mesh.transport, "submit", wraps=mesh.transport.submit) as submit:
        found = train(counting_on(mesh)[0], fnmesh.Error)
    assert found == train(Counting(), tf.errors.InvalidArgumentError)
    assert submit.call_count < len(rows) / 2


def test_the_steps_of_a_long_run_draw_the_seeded_noise_that_they_do_in_keras(mesh, monkeypatch):
    class Noisy(Counting):
        def train_step(self, x):
            return {"order": self.order.assign_add(tf.random.uniform((), seed=1))}

    monkeypatch.setattr(feeding, "_MANY_STEPS", 4)
    with mesh.scope("net") as scope:
        scope.track(model=(ours := Noisy()))
    got, wanted = (model.fit(numbers(range(4)), verbose=0, shuffle=False) for model in (ours, Noisy()))
    assert got.history["order"] == pytest.approx(wanted.history["order"])


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=long_test)])
def test_executions_of_several_steps_draw_the_seeded_noise_that_they_do_in_keras(mesh, replicas):
    """An epoch has a full execution, a lone batch and a short batch."""

    def kind():
        noise = keras.layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), output_shape=(5,))
        model = keras.Sequential([keras.Input([5]), noise, keras.layers.Dense(3, "softmax")])
        return models.compiled(model, steps_per_execution=2), (models.FEATURES, models.CLASSES)

    ours, (theirs, data) = on_mesh(mesh, kind, replicas=replicas), models.build(kind)
    assert_same_training(ours, theirs, data, batch_size=6, validation_data=data)
    got, wanted = (model.predict(data[0], batch_size=4, verbose=0) for model in (ours, theirs))
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def from_generator(batches):
    return tf.data.Dataset.from_generator(batches, output_signature=tf.TensorSpec((1, 1), tf.int64))


@pytest.mark.parametrize("callbacks", [[], [keras.callbacks.LambdaCallback(on_train_batch_end=mock.Mock())]])
def test_a_source_that_fails_within_an_execution_loses_no_batch_before_that(mesh, callbacks):
    def batches():
        yield from np.arange(5).reshape(5, 1, 1)
        raise ValueError("a bad file")

    model, _ = counting_on(mesh)
    model.compile("sgd", steps_per_execution=3)
    with pytest.raises(tf.errors.OpError, match="a bad file"):
        model.fit(from_generator(batches), steps_per_epoch=6, verbose=0, shuffle=False, callbacks=callbacks)
    assert np.flatnonzero(model.seen.numpy()).tolist() == [0, 1, 2, 3, 4]


def test_a_batch_that_cannot_be_traced_fails_in_the_last_execution_too(mesh):
    class Narrow(Counting):
        def train_step(self, x):
            if x.shape[0] != 2:
                raise ValueError("not a pair")
            return super().train_step(x)

    with mesh.scope("net") as scope:
        scope.track(model=(model := Narrow()))
    model.compile("sgd", steps_per_execution=2)
    with pytest.raises(ValueError, match="not a pair"):
        model.fit(np.arange(3)[:, None], batch_size=2, verbose=0, shuffle=False)


@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_no_step_is_sent_past_the_length_that_keras_takes_the_data_to_have(mesh):
    """Keras learns the length from the first pass, and ends each later one there."""

    def batches_taken(model):
        lengths = iter([4, 9, 9, 9, 9])
        data = from_generator(lambda: np.arange(next(lengths)).reshape(-1, 1, 1))
        model.fit(data, steps_per_epoch=3, epochs=6, verbose=0, shuffle=False)
        return model.seen.numpy().tolist()

    model, _ = counting_on(mesh)
    # A step that is sent too many is cancelled, which may or may not come in time.
    with mock.patch.object(Step, "calls", autospec=True, side_effect=Step.calls) as sent:
        assert batches_taken(model) == (wanted := batches_taken(Counting()))
    assert sum(len(call.args[1]) for call in sent.call_args_list) == sum(wanted)


def test_a_batch_callback_sees_each_step_and_can_stop_at_it(mesh):
    (model, _), counts = counting_on(mesh), []

    def look(batch, logs):
        counts.append(model.seen.numpy().sum())
        model.stop_training = batch == 3

    model.fit(
        numbers(),
        verbose=0,
        shuffle=False,
        callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=look)],
    )
    assert counts == [1, 2, 3, 4] and model.seen.numpy().sum() == 4


def test_ctrl_c_stops_at_a_whole_step(mesh):
    model, _ = counting_on(mesh)
    model.fit(numbers([0]), verbose=0, shuffle=False)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    threading.Timer(0.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(numbers().repeat(200), verbose=0, shuffle=False)
    order = 0
    for step in range(int(model.seen.numpy().sum()) - 1):
        order = (3 * order + step % BATCHES) % 1009
    assert model.order.numpy() == order


@pytest.mark.parametrize("options", [{}, {"asynchronous": True}])
def test_an_epoch_sees_each_batch_once_although_a_feeder_dies(mesh, options):
    def feed(dies):
        with another_client(mesh) as own:
            with lock:
                model, scope = counting_on(own, **options)
                shared = scope.share(numbers().shuffle(BATCHES, seed=1))
            if not dies:
                started.wait()
                return model.fit(shared, epochs=2, verbose=0, shuffle=False)
            steps = shared.run(lambda x: model.train_step(x - BATCHES))
            # It has claimed a batch, and never ends it.
            with pytest.raises(fnmesh.Error, match="a bad batch"):
                next(steps)
            return started.set()

    lock, started = threading.Lock(), threading.Event()
    with ThreadPoolExecutor(3) as feeders:
        list(feeders.map(feed, [True, False, False]))
    model, scope = counting_on(mesh, **options)
    assert (model.seen.numpy() == 2).all()
    late = scope.share(numbers().shuffle(BATCHES, seed=1))
    with refused("INVALID_ARGUMENT", "initial_epoch"):
        model.fit(late, initial_epoch=2, epochs=3, verbose=0, shuffle=False)
    model.fit(late, epochs=3, verbose=0, shuffle=False)
    assert (model.seen.numpy() == 3).all()


def test_a_feeder_does_not_begin_from_a_backup(mesh, tmp_path):
    """Keras would skip the backup's epochs, and spend the rest on those that the mesh has as finished."""
    model, scope = counting_on(mesh)
    shared, backup = (
        scope.share(numbers([0])),
        keras.callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False),
    )
    model.fit(shared, verbose=0, shuffle=False, callbacks=[backup])
    with refused("INVALID_ARGUMENT", "BackupAndRestore"):
        model.fit(shared, epochs=2, verbose=0, shuffle=False, callbacks=[backup])


def test_feeders_whose_datasets_differ_are_refused(mesh):
    model, scope = counting_on(mesh)
    next(scope.share(numbers()).run(model.train_step))
    with another_client(mesh) as other, refused("FAILED_PRECONDITION", "give every shuffle a seed"):
        model, scope = counting_on(other)
        next(scope.share(numbers([5, 6])).run(model.train_step))
