"""The survey's verdicts. `make long` runs a slice of the survey itself."""

import numpy as np
import pytest

from survey import arrays
from survey.comparing import judge_answers

FLOATS = np.float32([1, -2, np.inf, np.nan])


@pytest.mark.parametrize(
    ("found", "wanted", "verdict"),
    [
        (FLOATS * np.float32(1.0001), FLOATS, "agrees"),
        (FLOATS * np.float32(1.01), FLOATS, "wrong"),
        (np.float32([np.nan, -2, np.inf, np.nan]), FLOATS, "wrong"),
        (np.float32([1, -2, -np.inf, np.nan]), FLOATS, "wrong"),
        (FLOATS.astype(np.float64), FLOATS, "wrong"),
        (FLOATS[None], FLOATS, "wrong"),
        (np.float32([1e-9]), np.float32([0]), "wrong"),
        (np.int32([50001]), np.int32([50000]), "wrong"),
        (np.array([b"a"], object), np.array([b"a"], object), "agrees"),
        (np.array([b"a"], object), np.array([b"b"], object), "wrong"),
    ],
)
def test_only_the_rounding_of_floats_is_forgiven(found, wanted, verdict):
    other = {"y": np.float32([7, 7, 7, 7])}
    assert judge_answers([other, {"y": found}], [other, {"y": wanted}])[0] == verdict


def test_a_model_that_ignores_its_request_proves_nothing():
    answers = [{"y": FLOATS}] * 2
    assert judge_answers(answers, answers)[0] == "untested"


def test_requests_keep_their_order_and_their_strings(tmp_path):
    calls = [{"a/b": np.array(["é".encode() * number], object)} for number in range(12)]
    arrays.write(tmp_path / "calls.npz", calls)
    assert [call["a/b"].tolist() for call in arrays.read(tmp_path / "calls.npz")] == [
        call["a/b"].tolist() for call in calls
    ]
