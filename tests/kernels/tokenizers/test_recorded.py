"""Each op gives exactly what tensorflow-text gave."""

import numpy as np
import pytest

from scripts.generate_signatures import LIBRARY_TABLES
from tests import tf221
from tests.kernels.tokenizers import records
from tests.kernels.tokenizers.replay import Recording

SMALL = Recording()
# SentencepieceOp makes the resource for the other SentencePiece ops.
ALSO_TESTED = {"SentencepieceOp", *(call["op"] for call in SMALL.calls)}


@pytest.mark.parametrize("op", sorted(ALSO_TESTED - {"SentencepieceOp"}))
def test_small_models_on_awkward_sentences(op):
    for call in SMALL.calls_of(op):
        assert list(map(records.digest, SMALL.outputs(call))) == call["outputs"], call["attrs"]


@pytest.mark.long
def test_published_models_on_real_text_and_on_every_character(tmp_path):
    tf221.run("-m", "tests.kernels.tokenizers.record", tmp_path / "large.jsonl")
    large = Recording(tmp_path / "large.jsonl")
    assert {call["op"] for call in large.calls} == {call["op"] for call in SMALL.calls}
    for call in large.calls:
        for got, want in zip(large.outputs(call), records.from_json(call["outputs"]), strict=True):
            np.testing.assert_array_equal(got, want, f"{call['op']} {call['attrs']}", strict=True)


@pytest.mark.long
def test_the_table_of_signatures_is_current(tmp_path):
    tf221.run("scripts/generate_signatures.py", "--library", "tensorflow_text", tmp_path / "table.txt")
    assert (tmp_path / "table.txt").read_text() == LIBRARY_TABLES["tensorflow_text"].read_text()
