"""The training examples reach the accuracy that they state, and so do the models that they serve."""

import re
import subprocess
import sys

import pytest

from tests.server.support import ROOT, long_test

pytestmark = long_test


def printed_figures(example):
    printed = subprocess.check_output([sys.executable, ROOT / "examples" / example], text=True)
    return [float(figure) for figure in re.findall(r"(?:new \w+|served model): ([\d.]+)", printed)], printed


def test_the_classifier_is_fine_tuned_on_replicas():
    (trained, served), _ = printed_figures("fine_tune.py")
    assert trained == served > 97


def test_two_feeders_train_the_recommender_on_each_batch_once():
    (trained, served), printed = printed_figures("recommender.py")
    assert trained < 0.9 and served == pytest.approx(trained, abs=0.0015)
    assert f"took {6 * 176} steps" in printed
