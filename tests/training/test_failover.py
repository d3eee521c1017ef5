"""Replicas die, leave and join during training, and no step is lost or repeated."""

import os
import signal
import threading
import time

import keras
import numpy as np
import pytest

import fnmesh
from tests.server.support import PATIENCE, long_test
from tests.training import models
from tests.training.support import assert_same_weights, fit, on_mesh

KERNEL = "net/model/layers/0/kernel"


def holders(mesh):
    info = mesh.variables[KERNEL].info
    return [device.partition("/device")[0] for device in (info.device, *info.copies)]


@pytest.mark.parametrize(
    ("kills", "is_durable"),
    [(1, False), pytest.param(10, False, marks=long_test), pytest.param(2, True, marks=long_test)],
)
def test_killed_replicas_cost_no_step(kills, is_durable, tmp_path):
    """Each kill comes at a moment of its own, once both replicas hold the weights again.

    The model has dropout.
    """
    theirs, data = models.build(models.dense)
    with fnmesh.local(workers=2, state=tmp_path if is_durable else None) as mesh:
        ours, rng, killed = on_mesh(mesh, models.dense, replicas=2), np.random.default_rng(0), []

        def kill_replicas():
            for _ in range(kills):
                deadline = time.monotonic() + PATIENCE
                while len(holders(mesh)) < 2 or not all(
                    worker.alive and worker.pid not in killed for worker in mesh.workers()
                ):
                    assert time.monotonic() < deadline
                    time.sleep(0.05)
                time.sleep(rng.uniform(0.2, 0.4))
                home = holders(mesh)[len(killed) % 2]
                killed.append(next(worker.pid for worker in mesh.workers() if worker.name == home))
                os.kill(killed[-1], signal.SIGKILL)

        def pace(epoch, logs):
            ours.stop_training = not killer.is_alive() and len(holders(mesh)) == 2 and len(killed) == kills
            time.sleep(0.1 * (len(holders(mesh)) < 2))  # so that the run stays short enough to compare

        options = {"batch_size": 7}
        fit(ours, data, epochs=1, **options)
        killer = threading.Thread(target=kill_replicas)
        killer.start()
        history = fit(
            ours,
            data,
            epochs=10_000,
            callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=pace)],
            **options,
        )
        killer.join()
        epochs = 1 + len(history["loss"])
        assert int(ours.optimizer.iterations.numpy()) == 3 * epochs
        np.testing.assert_allclose(
            history["loss"], fit(theirs, data, epochs=epochs, **options)["loss"][1:], 1e-2
        )
        for got, want in zip(ours.get_weights(), theirs.get_weights()):
            np.testing.assert_allclose(got, want, atol=1e-2)


@long_test
def test_copies_follow_drains_restores_and_deletions(tmp_path):
    theirs, data = models.build(models.contrastive)
    with fnmesh.local(workers=3) as mesh:
        ours = on_mesh(mesh, models.contrastive, replicas=2)
        fit(ours, data)
        mesh.save(tmp_path / "early")
        mesh.drain("/job:worker/task:0")
        fit(ours, data)
        assert {len(own.info.copies) for name, own in mesh.variables.items() if "kernel" in name} == {1}
        mesh.restore(tmp_path / "early")
        fit(ours, data)
        fit(theirs, data, epochs=4)
        assert_same_weights(ours, theirs)
        for variable in mesh.variables.values():
            variable.delete()
        assert [worker.memory_used for worker in mesh.workers()] == [0, 0]
