"""Records what tensorflow-text's ops give. It runs in build/tf221, from the repository's root.

`python -m tests.kernels.tokenizers.record` rewrites `recorded.jsonl`, from small models and a few sentences.
Given a path, it writes there what the published vocabularies give on thousands of lines.
"""

import io
import sys
from pathlib import Path

import numpy as np
import sentencepiece
import tensorflow as tf
import tensorflow_text as text
from huggingface_hub import hf_hub_download
from keras_hub.src.tokenizers import byte_pair_tokenizer
from tensorflow.python.framework import op_callbacks
from tensorflow_text.python.ops import bert_tokenizer, whitespace_tokenizer

from tests.kernels.tokenizers import records, texts

SIGNATURES = Path(__file__).resolve().parents[3] / "graph/fnmesh_graph/text_signatures.txt"
OPS = {line.split()[0] for line in SIGNATURES.read_text().splitlines()}
SMALL_VOCABULARY = [
    "[UNK]", "the", "The", "rain", "in", "is", "##n", "##t", "a", "##a", "##b", "ab", "##ab", "##abab",
    "un", "##believ", "##able", "#", ",", "'", "\u4f60", "e", "##\u0301", "new", "york",
    "new york", "and", ".", "'s", "##\u0440", "\u041c", "##\u0438", "ok", "bad", "byte",
]  # fmt: skip
LIKE_LLAMA = {"model_type": "bpe", "byte_fallback": True, "remove_extra_whitespaces": False}


class Recorder:
    """Notes each op of tensorflow-text that runs eagerly."""

    def __init__(self, keeps_outputs):
        self.records = []
        self._keeps_outputs = keeps_outputs
        self._shared = {}
        self._made = {}  # for each handle, how to make its resource again
        self._latest_maps = None

    def describe(self, tensor, **description):
        self._made[tensor.ref()] = description

    def share(self, data):
        """Long inputs recur, so each is written once. `data` is a model's bytes, or a list of strings."""
        key = data if isinstance(data, bytes) else tuple(data)
        if key not in self._shared:
            self._shared[key] = name = f"input {len(self._shared)}"
            is_model = isinstance(data, bytes)
            value = records.pack(data) if is_model else records.to_json(np.array(data, object))
            self.records.append({"name": name, "packed" if is_model else "array": value})
        return self._shared[key]

    def _input(self, tensor):
        if tensor.dtype == tf.variant:
            return self._latest_maps
        if tensor.dtype == tf.resource:
            return self._made[tensor.ref()]
        array = as_array(tensor)
        if array.dtype == np.uint8:
            return {"model": self.share(array.tobytes())}
        if array.dtype == object and array.ndim == 1 and array.size > 10:
            return {"strings": self.share(array.tolist())}
        if array.dtype == object and not array.ndim and len(array.item()) > 1000:
            return {"config": self.share(array.item())}
        return array

    def __call__(self, op, inputs, attrs, outputs, op_name=None, graph=None):
        op, attrs = plain(op), dict(zip(attrs[::2], attrs[1::2])) if attrs else {}
        if op == "SentencepieceOp":
            self.describe(outputs[0], sentencepiece=self.share(attrs["model"]))
        elif op in OPS:
            given = records.to_json([self._input(tf.convert_to_tensor(each)) for each in inputs])
            call = {"op": op, "inputs": given, "attrs": {name: plain(value) for name, value in attrs.items()}}
            if op == "NormalizeUTF8WithOffsetsMap":
                self._latest_maps = {"maps": call}
            arrays = [as_array(each) for each in outputs if each.dtype != tf.variant]
            results = records.to_json(arrays) if self._keeps_outputs else list(map(records.digest, arrays))
            self.records.append({**call, "outputs": results})

    def table(self, words):
        ids = np.arange(len(words), dtype=np.int64)
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(words, ids), -1)
        self.describe(table.resource_handle, table=self.share([word.encode() for word in words]))
        return table


def as_array(tensor):
    return np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)


def plain(value):
    if isinstance(value, tf.DType):
        return value.as_datatype_enum
    return value.decode() if isinstance(value, bytes) else value


def trained(lines, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([line.decode(errors="ignore") for line in lines]),
        model_writer=model,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def published(repository, name):
    return Path(hf_hub_download(repository, name)).read_bytes()


def normalize(lines):
    text.case_fold_utf8(lines)
    for form in ("NFC", "nfd", "NFKC", "NFKD"):
        text.normalize_utf8(lines, form)


def map_offsets(lines, form):
    normalized, maps = text.normalize_utf8_with_offsets_map(lines, form)
    text.find_source_offsets(maps, tf.ragged.range(-1, tf.cast(tf.strings.length(normalized), tf.int64) + 2))


def split(lines):
    text.WhitespaceTokenizer().tokenize_with_offsets(lines)
    points = tf.strings.unicode_decode(lines, "UTF-8")
    module = whitespace_tokenizer.gen_whitespace_tokenizer
    if len(lines):  # an empty batch crashes this op in tensorflow-text
        module.whitespace_tokenize_with_offsets(points.values, points.row_splits)
    for keep_whitespace in (False, True):
        text.UnicodeScriptTokenizer(keep_whitespace).tokenize_with_offsets(lines)
    bert_tokenizer.BasicTokenizer().tokenize(lines)
    for delimiter, kept in [
        (r"\s+", ""),
        (byte_pair_tokenizer.SPLIT_PATTERN_1,) * 2,
        (byte_pair_tokenizer.SPLIT_PATTERN_2,) * 2,
        (r"^\w|\b[ai]|(,)\s", r"a|,\s"),
    ]:
        text.regex_split(lines, delimiter, kept)


def split_by_labels(lines):
    rng = np.random.default_rng(0)
    lines = [line.decode(errors="ignore").encode() for line in lines]
    sizes = [len(line.decode()) for line in lines]
    labels = tf.RaggedTensor.from_row_lengths(rng.integers(0, 4, sum(sizes)).astype(np.int32), sizes)
    logits = rng.integers(0, 3, (len(lines), max(sizes), 2)).astype(np.float32)
    for force in (False, True):
        text.SplitMergeTokenizer().tokenize_with_offsets(lines, labels, force)
        text.SplitMergeFromLogitsTokenizer(force).tokenize_with_offsets(lines, logits)


def take_bytes(lines):
    text.ByteSplitter().split_with_offsets(lines)
    _, starts, ends = text.WhitespaceTokenizer().tokenize_with_offsets(lines)
    text.ByteSplitter().split_by_offsets(tf.constant(lines), starts, ends)
    text.utf8_binarize(lines, word_length=9, bits_per_char=18)
    text.utf8_binarize([[b"a\xff"], [b""]], word_length=3, bits_per_char=35, replacement_char=7)


def wordpiece(recorder, lines, vocabulary, is_thorough):
    words, table = tf.strings.split(lines).flat_values, recorder.table(vocabulary)
    for options in [
        {},
        {"max_bytes_per_word": 9, "max_chars_per_token": 3, "split_unknown_characters": True},
        {"unknown_token": None, "suffix_indicator": "", "split_unknown_characters": True},
        {"unknown_token": None, "max_bytes_per_word": 9},
    ][: 4 if is_thorough else 2]:
        text.WordpieceTokenizer(table, **options).tokenize(words)
    for options in [
        {},
        {"no_pretokenization": True},
        {"max_bytes_per_word": 2},
        {"max_bytes_per_word": 7, "suffix_indicator": ""},
    ][: 4 if is_thorough else 2]:
        fast = text.FastWordpieceTokenizer(vocabulary, support_detokenization=True, **options)
        ids = fast.tokenize(words if "no_pretokenization" in options else lines)
        fast.detokenize(ids[:, 1:] if "no_pretokenization" in options else ids)


def phrases(lines):
    for options in [{}, {"split_end_punctuation": True}, {"prob": 100}]:
        tokenizer = text.PhraseTokenizer(SMALL_VOCABULARY, unknown_token="[UNK]", **options)
        endings = b"a't a's a. a, a! a? a'm a're a'll a'd a've a; a: a'"
        tokenizer.detokenize(tokenizer.tokenize([*lines, endings]))


def sentencepieces(lines, model, is_unigram, has_bos=True):
    for options in [
        {},
        {"out_type": tf.string, "add_eos": True},
        {"add_bos": has_bos, "add_eos": True, "reverse": True},
    ]:
        tokenizer = text.SentencepieceTokenizer(model, **options)
        tokens = tokenizer.tokenize(lines)
        tokenizer.detokenize(tokens)
        tokenizer.tokenize_with_offsets(lines)
    size = int(tokenizer.vocab_size())
    ids = np.random.default_rng(0).integers(0, min(size, 400), (len(lines), 3)).astype(np.int32)
    tokenizer.detokenize(ids)
    tokenizer.string_to_id(tf.concat([tokenizer.id_to_string(ids[:, 0]), lines], 0))
    if is_unigram:
        best = text.SentencepieceTokenizer(model, nbest_size=3, return_nbest=True)
        best.tokenize(lines[:1])
        best.tokenize_with_offsets(lines[:1])


def fast_sentencepieces(lines, model):
    fast = text.FastSentencepieceTokenizer(model)
    fast.detokenize(fast.tokenize(lines))
    text.FastSentencepieceTokenizer(model, reverse=True, add_bos=True, add_eos=True).tokenize(lines[:50])


def sequences(lines):
    words, join = tf.strings.split(lines), text.Reduction.STRING_JOIN
    text.ngrams(words, 2, reduction_type=join)
    nested = tf.RaggedTensor.from_row_lengths(words, [1, 0, len(lines) - 1])
    text.ngrams(nested, 3, reduction_type=join, string_separator="|")
    for width in (1, 3, 5):
        text.ngrams(words[:6, :3].to_tensor(), width, reduction_type=join)
    rng = np.random.default_rng(0)
    segments = [tf.ragged.range(rng.integers(0, 6, len(lines)).astype(np.int32)) for _ in range(3)]
    for limit, count in [(0, 2), (3, 1), (5, 2), (7, 3), (8, 3), (99, 3)]:
        text.RoundRobinTrimmer(limit).trim(segments[:count])
        text.RoundRobinTrimmer(limit).generate_mask(segments[:count])
    text.RoundRobinTrimmer(5).trim([words.with_row_splits_dtype(tf.int32)] * 2)


def empty_batches(recorder, model):
    nothing = tf.constant([], tf.string)
    normalize(nothing)
    split(nothing)
    text.FastBertNormalizer().normalize_with_offsets(nothing)
    text.WordpieceTokenizer(recorder.table(SMALL_VOCABULARY)).tokenize(nothing)
    for tokenizer in [
        text.FastWordpieceTokenizer(SMALL_VOCABULARY, no_pretokenization=True, support_detokenization=True),
        text.SentencepieceTokenizer(model),
        text.FastSentencepieceTokenizer(model),
    ]:
        tokenizer.detokenize(tokenizer.tokenize(nothing))


def record_small(recorder):
    lines = texts.SENTENCES
    for step in (normalize, split, take_bytes, phrases, sequences):
        step(lines)
    split_by_labels(lines[1:4] + lines[8:10])
    for form in ("NFC", "NFD", "NFKC", "NFKD"):
        map_offsets(lines[5:] + texts.clusters(12), form)
    text.FastBertNormalizer().normalize_with_offsets(lines)
    text.FastBertNormalizer().normalize(lines)
    _, maps = text.normalize_utf8_with_offsets_map(["\u00bd a", "b \ufb01 c"])
    text.find_source_offsets(maps, tf.ragged.constant([[], [5, 6], [], [3, 5]], tf.int64))
    wordpiece(recorder, lines, SMALL_VOCABULARY, is_thorough=True)
    # The standard rules of normalization would add 240 kB to each model.
    rules = sentencepiece.SentencePieceNormalizer(
        norm_map=[("\ufb01", "fi"), ("\u3000", " "), ("e\u0301", "\u00e9"), ("\u00ad", "")],
        add_dummy_prefix=True,
        escape_whitespaces=True,
        remove_extra_whitespaces=True,
    )
    unigram = trained(lines[:7] * 2, vocab_size=90, normalizer=rules, user_defined_symbols=["york"])
    sentencepieces(lines, unigram, is_unigram=True)
    fast_sentencepieces(lines, unigram)
    pairs = trained(lines[:7], vocab_size=350, normalization_rule_name="identity", **LIKE_LLAMA)
    sentencepieces(lines, pairs, is_unigram=False)
    empty_batches(recorder, unigram)


def record_large(recorder):
    lines, characters, clusters = texts.corpus(), texts.every_character(), texts.clusters(5000)
    for step in (split, phrases, sequences):
        step(lines)
    take_bytes(lines[::10])
    split_by_labels(lines[::40])
    normalize(lines + characters + clusters)
    text.UnicodeScriptTokenizer().tokenize([line.replace(b" ", b"") for line in characters])
    for form in ("NFC", "NFD", "NFKC", "NFKD"):
        map_offsets(lines[::4] + clusters, form)
    for lower in (False, True):
        text.FastBertNormalizer(lower).normalize_with_offsets(lines)
        text.FastBertNormalizer(lower).normalize(characters)
    for name in ("bert-base-uncased", "bert-base-multilingual-cased"):
        vocabulary = published(f"google-bert/{name}", "vocab.txt").decode().removesuffix("\n").split("\n")
        wordpiece(recorder, lines, vocabulary, is_thorough=False)
    text.FastWordpieceTokenizer(SMALL_VOCABULARY).tokenize([line.replace(b" ", b"a") for line in characters])
    t5 = published("google-t5/t5-small", "spiece.model")
    roberta = published("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model")
    sentencepieces(lines, t5, is_unigram=True, has_bos=False)
    sentencepieces(lines, roberta, is_unigram=True)
    pairs = trained(lines, vocab_size=4000, normalization_rule_name="identity", **LIKE_LLAMA)
    sentencepieces(lines, pairs, is_unigram=False)
    for model in (t5, roberta):
        fast_sentencepieces(lines, model)


def main(path=None):
    recorder = Recorder(keeps_outputs=path is not None)
    op_callbacks.add_op_callback(recorder)
    (record_small if path is None else record_large)(recorder)
    records.write(Path(path or Path(__file__).with_name("recorded.jsonl")), recorder.records)


if __name__ == "__main__":
    main(*sys.argv[1:])
