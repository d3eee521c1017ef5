"""`train_on_batch` resets the metrics in one call, and gives Keras's figures."""

from unittest import mock

import keras
import pytest

from fnmesh.handles.variables import Variable
from tests.keras_front_end.support import batch, built_on, classifier


class Resets(keras.metrics.Metric):
    """Counts twice its resets, and so reads what it has just assigned."""

    def __init__(self):
        super().__init__(name="resets")
        self.count = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        pass

    def reset_state(self):
        for _ in range(2):
            self.count.assign(self.count.numpy() + 1)

    def result(self):
        return self.count


@pytest.mark.parametrize("has_own_metric", [False, True])
def test_each_batch_gets_its_own_figures(mesh, has_own_metric):
    def build():
        model = classifier()
        overlap = keras.metrics.MeanIoU(3, sparse_y_pred=False)
        metrics = ["accuracy", overlap, *([Resets()] if has_own_metric else [])]
        model.compile(model.optimizer, model.loss, metrics=metrics, jit_compile=False)
        return model

    (ours, _), theirs = built_on(mesh, build), build()
    with mock.patch.object(Variable, "assign", autospec=True, side_effect=Variable.assign) as assign:
        for seed in range(4):
            assign.reset_mock()
            for step in ("train_on_batch", "test_on_batch"):
                got, want = (getattr(model, step)(*batch(seed)) for model in (ours, theirs))
                assert got == pytest.approx(want, 1e-4)
    assert assign.called == has_own_metric
