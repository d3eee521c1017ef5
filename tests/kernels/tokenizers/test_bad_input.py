"""Damaged models and wrong arguments give errors. Many of them crash or hang tensorflow-text."""

import random
import struct

import numpy as np
import pytest
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from fnmesh_protos.errors import Error
from fnmesh_protos.tensors import strings
from fnmesh_worker.kernels.tokenizers.flat_models import Fields
from fnmesh_worker.values.opaque import MISSING
from tests.kernels.tokenizers import texts
from tests.kernels.tokenizers.replay import Recording, run, vocabulary_table
from tests.storage.support import fails

SMALL = Recording()
UNIGRAM = SMALL.model(SMALL.calls_of("SentencepieceTokenizeOp")[0]["inputs"][0]["sentencepiece"])
# The position of the model among each op's inputs.
FLAT_MODELS = {
    "FastWordpieceTokenizeWithOffsets": 1,
    "TFText>FastWordpieceDetokenize": 2,
    "FastBertNormalize": 1,
    "TFText>FastSentencepieceTokenize": 0,
    "TFText>FastSentencepieceDetokenize": 0,
    "PhraseTokenize": 1,
    "TFText>PhraseDetokenize": 2,
}


def rerun(op, changes, call=0, **attrs):
    """Runs a recorded call with other inputs at some positions."""
    recorded = SMALL.calls_of(op)[call]
    inputs = [changes.get(at, value) for at, value in enumerate(SMALL.inputs(recorded))]
    return run(op, inputs, **recorded["attrs"] | attrs)


def damaged(data, count):
    rng = random.Random(0)
    yield from (data[:size] for size in (1, 7, 40, len(data) // 2))
    for _ in range(count):
        copy = bytearray(data)
        for _ in range(rng.choice([1, 3, 50])):
            copy[rng.randrange(rng.choice([100, len(copy)]))] = rng.choice([0, 255, rng.randrange(256)])
        yield bytes(copy)


def errors_of(attempts):
    found = []
    for attempt in attempts:
        try:
            attempt()
        except Error as error:
            found.append(error)
    return found


@pytest.mark.parametrize("op", FLAT_MODELS)
def test_a_damaged_fast_model_gives_a_result_or_an_error(op):
    call, at = SMALL.calls_of(op)[0], FLAT_MODELS[op]
    inputs = SMALL.inputs(call)
    models = (np.frombuffer(data, np.uint8) for data in damaged(inputs[at].tobytes(), 40))
    errors = errors_of(
        lambda model=model: run(op, [*inputs[:at], model, *inputs[at + 1 :]], **call["attrs"])
        for model in models
    )
    assert {error.code.name for error in errors} <= {"INVALID_ARGUMENT", "FAILED_PRECONDITION"}
    assert sum("is malformed" in error.message for error in errors) >= 3


def test_a_cycle_of_failure_links_ends():
    op = "FastWordpieceTokenizeWithOffsets"
    data = SMALL.inputs(SMALL.calls_of(op)[0])[1].tobytes()
    links = Fields(data).numbers(1, "I", per_item=2).tobytes()
    to_itself = b"".join(struct.pack("<II", node, 0) for node in range(len(links) // 8))
    with fails("INVALID_ARGUMENT", "is malformed"):
        rerun(op, {1: np.frombuffer(data.replace(links, to_itself), np.uint8)})


def tokenize(model, lines=texts.SENTENCES, nbest_size=0, alpha=1.0, add_bos=False, **attrs):
    (handle,) = run("SentencepieceOp", [MISSING], model=model)
    options = np.int32(nbest_size), np.float32(alpha), np.bool_(add_bos), np.False_, np.False_
    ids, splits = run("SentencepieceTokenizeOp", [handle, strings(lines), *options], **attrs)
    return ids, splits, run("SentencepieceDetokenizeOp", [handle, ids, splits, *[np.False_] * 3])[0]


def test_a_damaged_sentencepiece_model_gives_a_result_or_an_error():
    errors = errors_of(lambda data=data: tokenize(data) for data in damaged(UNIGRAM, 300))
    assert len(errors) > 100 and {error.code.name for error in errors} == {"INVALID_ARGUMENT"}


def with_rules(units, replacements=b"x\0"):
    def change(model):
        trie = np.zeros(256, "<u4")
        trie[list(units)] = list(units.values())
        model.normalizer_spec.precompiled_charsmap = struct.pack("<I", 1024) + trie.tobytes() + replacements

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_rules({0: 1 << 30}), "trie"),
        (with_rules({0: 1 << 10, 96: 97 | 97 << 10}), "trie"),
        (with_rules({0: 1 << 10, 96: 97 | 0x100 | 1 << 10, 97: 1 << 31 | 9999}), "trie"),
        (with_rules({0: 1 << 10}, b"x"), "cut short"),
        (lambda model: setattr(model.pieces[5], "score", float("nan")), "piece 5"),
        (lambda model: setattr(model.pieces[5], "piece", "a" * 5000), "piece 5"),
        (
            lambda model: [model.pieces.add(piece="=" * size, type="USER_DEFINED") for size in range(1, 99)],
            "prefixes",
        ),
        (lambda model: setattr(model.pieces[5], "piece", "a\0b"), "NUL"),
        (lambda model: model.ClearField("pieces"), "malformed"),
    ],
)
def test_a_sentencepiece_model_that_would_harm_the_worker_is_refused(change, cause):
    model = ModelProto.FromString(UNIGRAM)
    change(model)
    with fails("INVALID_ARGUMENT", cause):
        tokenize(model.SerializeToString())


@pytest.mark.parametrize("nbest_size", [-1, 8])
def test_sampling_gives_various_segmentations_of_the_same_text(nbest_size):
    line = b"the rain in Spain is not new"
    ids, splits, restored = tokenize(UNIGRAM, [line] * 200, nbest_size, alpha=0.1)
    assert len({row.tobytes() for row in np.split(ids, splits[1:-1])}) > 2
    assert set(restored) == {line}


def test_sentencepiece_refuses_what_would_stall_the_worker():
    with fails("RESOURCE_EXHAUSTED", "split the text"):
        tokenize(UNIGRAM, [b"a " * 600_000])
    with fails("RESOURCE_EXHAUSTED", "split the text"):
        tokenize(UNIGRAM, [b"a " * 5000], nbest_size=64)
    with fails("INVALID_ARGUMENT", "nbest_size"):
        tokenize(UNIGRAM, nbest_size=0, return_nbest=True)
    with fails("INVALID_ARGUMENT", "nbest_size"):
        tokenize(UNIGRAM, nbest_size=[2, 2])


@pytest.mark.parametrize(
    ("op", "position"),
    [
        ("TFText>FastWordpieceDetokenize", 0),
        ("TFText>FastSentencepieceDetokenize", 1),
        ("TFText>PhraseDetokenize", 0),
        ("SentencepieceDetokenizeOp", 1),
    ],
)
def test_detokenizing_checks_the_ids_and_the_splits(op, position):
    for number in (-1, 10**6):
        with fails("INVALID_ARGUMENT", "is not in"):
            rerun(op, {position: np.int32([number]), position + 1: np.int64([0, 1])})
    with fails("INVALID_ARGUMENT", "splits must rise"):
        rerun(op, {position: np.int32([1]), position + 1: np.int64([0, 5])})


@pytest.mark.parametrize(
    ("op", "changes", "cause"),
    [
        ("RegexSplitWithOffsets", {1: strings([b"(x*)"], ())}, "empty delimiter"),
        ("RegexSplitWithOffsets", {1: strings([rb"(\b)"], ())}, "empty delimiter"),
        ("RegexSplitWithOffsets", {1: strings([b"(()"], ())}, "RE2 syntax"),
        ("WordpieceTokenizeWithOffsets", {1: MISSING}, "not a table"),
        ("SentencepieceVocabSizeOp", {0: MISSING}, "not a SentencePiece model"),
        ("FindSourceOffsets", {1: np.int64([0]), 2: np.int64([0, 1])}, "give one for each"),
        ("UnicodeScriptTokenizeWithOffsets", {1: np.int64([0, 10**9])}, "splits must rise"),
        ("TFText>RoundRobinTrim", {1: np.int32([1]), 3: np.int64([0, 1])}, "number of rows"),
        ("TFText>ByteSplitByOffsets", {0: strings([b""] * len(texts.SENTENCES))}, "outside its string"),
        ("TokenizerFromLogits", {1: np.zeros((5, 1, 2), np.float32)}, "labels"),
    ],
)
def test_wrong_arguments_are_named(op, changes, cause):
    with fails("INVALID_ARGUMENT", cause):
        rerun(op, changes)


def test_an_attribute_that_cannot_be_honoured_is_refused():
    for op, attrs in [
        ("NormalizeUTF8", {"normalization_form": "NFX"}),
        ("TFText>NgramsStringJoin", {"axis": 0}),
        ("TFText>FastSentencepieceTokenize", {"out_type": np.dtype(object)}),
    ]:
        with fails("UNIMPLEMENTED", next(iter(attrs))):
            rerun(op, {}, **attrs)


def test_long_runs_take_no_quadratic_time():
    """With quadratic time, each of these would outlast the limit on a test."""
    marks = ("a" + "\u0301" * 300_000 + "\u0323" * 300_000).encode()
    (ordered,) = run("NormalizeUTF8", [strings([marks])], normalization_form="NFD")
    assert ordered.item() == ("a" + "\u0323" * 300_000 + "\u0301" * 300_000).encode()
    inputs = {0: strings([b"a" * 30_000]), 1: vocabulary_table(strings([b"a", b"##a"]))}
    assert len(rerun("WordpieceTokenizeWithOffsets", inputs, max_bytes_per_word=1 << 30)[0]) == 30_000
