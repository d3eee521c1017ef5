"""Exports SavedModels that hold tokenizers, with TensorFlow's answers. It runs in build/tf221.

Usage, from the repository's root: python -m tests.models.text_exports FOLDER [NAME ...]
"""

import json
import sys
from pathlib import Path

import keras
import keras_hub
import numpy as np
import tensorflow as tf
import tensorflow_text as text
from huggingface_hub import hf_hub_download

from tests.kernels.tokenizers import records, texts

TEXT = tf.TensorSpec([None], tf.string, "x")


def bert_vocabulary():
    return hf_hub_download("google-bert/bert-base-uncased", "vocab.txt")


def bert_words():
    return Path(bert_vocabulary()).read_text().removesuffix("\n").split("\n")


def t5_model():
    return Path(hf_hub_download("google-t5/t5-small", "spiece.model")).read_bytes()


def gpt2_files():
    vocabulary, merges = (
        Path(hf_hub_download("openai-community/gpt2", name)) for name in ("vocab.json", "merges.txt")
    )
    return {"vocabulary": json.loads(vocabulary.read_text()), "merges": merges.read_text().splitlines()[1:]}


def packed(first, second, trimmer):
    ids, segments = text.combine_segments(trimmer.trim([first, second]), 101, 102)
    return text.pad_model_inputs(ids, 48), text.pad_model_inputs(segments, 48)[0]


def bert():
    tokenizer = text.BertTokenizer(bert_vocabulary(), lower_case=True)

    def serve(x):
        tokens = tokenizer.tokenize_with_offsets(x)
        ids = tokens[0].merge_dims(1, 2)
        return tokens, packed(ids, ids[::-1], text.WaterfallTrimmer(45)), tokenizer.detokenize(ids)

    return tokenizer, serve


def fast_bert():
    tokenizer = text.FastBertTokenizer(
        bert_words(), lower_case_nfd_strip_accents=True, support_detokenization=True
    )

    def serve(x):
        ids, starts, ends = tokenizer.tokenize_with_offsets(x)
        return (
            ids,
            starts,
            ends,
            packed(ids, ids[::-1], text.RoundRobinTrimmer(45)),
            tokenizer.detokenize(ids),
        )

    return tokenizer, serve


def sentencepiece():
    tokenizer = text.SentencepieceTokenizer(t5_model(), add_eos=True)

    def serve(x):
        ids = tokenizer.tokenize(x)
        looped = tf.map_fn(lambda one: tf.size(tokenizer.tokenize(one)), x[:8], fn_output_signature=tf.int32)
        extras = tokenizer.id_to_string(ids), tokenizer.vocab_size(), looped
        return ids, tokenizer.tokenize_with_offsets(x), tokenizer.detokenize(ids), extras

    return tokenizer, serve


def fast_sentencepiece():
    tokenizer = text.FastSentencepieceTokenizer(t5_model())
    return [], lambda x: (ids := tokenizer.tokenize(x), tokenizer.detokenize(ids))


def splitters():
    def serve(x):
        normalized, maps = text.normalize_utf8_with_offsets_map(x, "NFKC")
        words, starts, _ = text.WhitespaceTokenizer().tokenize_with_offsets(normalized)
        return (
            text.find_source_offsets(
                maps, tf.cast(tf.concat([starts, tf.strings.length(normalized)[:, None]], 1), tf.int64)
            ),
            text.ngrams(words, 2, reduction_type=text.Reduction.STRING_JOIN),
            text.wordshape(words.flat_values, text.WordShape.HAS_TITLE_CASE),
            text.UnicodeScriptTokenizer().tokenize_with_offsets(text.case_fold_utf8(x)),
            text.UnicodeCharTokenizer().tokenize_with_offsets(x),
            text.RegexSplitter(r"[.?!]\s+").split(x),
        )

    return [], serve


def keras_layers(tokenizer, preprocessor):
    def serve(x):
        ids = tokenizer(x)
        return ids, preprocessor(x), tokenizer.detokenize(ids)

    serve(tf.constant(texts.SENTENCES[:1]))  # a layer can be exported only once a call has built it
    return [tokenizer, preprocessor], serve


def keras_wordpiece():
    tokenizer = keras_hub.models.BertTokenizer(vocabulary=bert_words(), lowercase=True, strip_accents=True)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=48)
    layers, serve = keras_layers(tokenizer, preprocessor)
    return layers, lambda x: (serve(x), preprocessor((x, x[::-1])))


def keras_byte_pairs():
    tokenizer = keras_hub.models.GPT2Tokenizer(**gpt2_files())
    return keras_layers(tokenizer, keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=48))


def keras_sentencepiece():
    tokenizer = keras_hub.models.T5Tokenizer(proto=t5_model())
    return keras_layers(tokenizer, keras_hub.models.T5Preprocessor(tokenizer, sequence_length=48))


MODELS = [
    bert,
    fast_bert,
    sentencepiece,
    fast_sentencepiece,
    splitters,
    keras_wordpiece,
    keras_byte_pairs,
    keras_sentencepiece,
]


def export(make, folder):
    held, serve = make()

    def flat(x):
        parts = tf.nest.flatten(serve(x), expand_composites=True)
        return {f"y{number:02}": part for number, part in enumerate(parts)}

    if isinstance(held, list) and held:
        archive = keras.export.ExportArchive()
        for layer in held:
            archive.track(layer)
        archive.add_endpoint("serving_default", flat, [TEXT])
        archive.write_out(str(folder), verbose=False)
    else:
        root = tf.Module()
        root.held = held
        tf.saved_model.save(root, folder, tf.function(flat).get_concrete_function(TEXT))


def record_answers(folder, batches):
    loaded = tf.saved_model.load(folder)
    calls = []
    for batch in batches:
        x = np.array(batch, object)
        outputs = loaded.signatures["serving_default"](x=tf.constant(x, tf.string))
        arrays = {
            name: np.asarray(y.numpy(), object if y.dtype == tf.string else None)
            for name, y in outputs.items()
        }
        calls.append({"x": records.to_json(x), "y": {name: records.to_json(y) for name, y in arrays.items()}})
    folder.with_suffix(".json").write_text(json.dumps(calls))


def main(folder, *names):
    lines = texts.corpus()
    batches = [texts.SENTENCES, texts.SENTENCES[:1], [b""], lines[::8], lines[3::200]]
    for make in MODELS:
        if make.__name__ in names or not names:
            export(make, Path(folder, make.__name__))
            record_answers(Path(folder, make.__name__), batches)


if __name__ == "__main__":
    main(*sys.argv[1:])
