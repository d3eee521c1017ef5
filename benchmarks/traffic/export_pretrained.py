"""Downloads three public models from Hugging Face, and writes each as a SavedModel with its requests.

    python benchmarks/traffic/export_pretrained.py FOLDER

It needs the packages in `requirements.txt` beside it, which `make traffic` installs apart from the others:
the last `transformers` that has TensorFlow classes needs Keras 2. The requests of the text models are
sentences from the Python manual that comes with the interpreter.
"""

import os
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import safetensors.numpy
import tensorflow as tf
import transformers
from huggingface_hub import hf_hub_download
from transformers.modeling_tf_pytorch_utils import load_pytorch_state_dict_in_tf2_model

REQUESTS = 201
TOKENS = {name: tf.TensorSpec([None, None], tf.int32, name) for name in ("input_ids", "attention_mask")}


def download(kind, repository):
    """The hub has the weights in PyTorch's layout."""
    network = kind.from_config(transformers.AutoConfig.from_pretrained(repository))
    network.build_in_name_scope()
    state = safetensors.numpy.load_file(hf_hub_download(repository, "model.safetensors"))
    renaming = getattr(network, "tf_to_pt_weight_rename", None)
    load_pytorch_state_dict_in_tf2_model(
        network, state, allow_missing_keys=True, tf_to_pt_weight_rename=renaming
    )
    return network


def sentence_requests(repository, rng):
    paragraphs = [part for text in topics.values() for part in text.split("\n\n") if part[:1].isupper()]
    prose = " ".join(" ".join(paragraphs).split())
    sentences = sorted({item for item in re.split(r"(?<=[.?]) (?=[A-Z])", prose) if 15 < len(item) < 500})
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    for _ in range(REQUESTS):
        chosen = rng.choice(sentences, rng.choice([1, 1, 1, 2, 3, 4])).tolist()
        tokens = tokenizer(chosen, padding=True, return_tensors="np")
        yield {name: tokens[name].astype(np.int32) for name in TOKENS}


def minilm(rng):
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    network = download(transformers.TFAutoModel, repository)

    def embed(inputs):
        present = tf.cast(inputs["attention_mask"], tf.float32)[:, :, None]
        total = tf.reduce_sum(network(inputs).last_hidden_state * present, axis=1)
        return tf.math.l2_normalize(total / tf.reduce_sum(present, axis=1), axis=1)

    return network, embed, TOKENS, sentence_requests(repository, rng)


def distilbert(rng):
    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    network = download(transformers.TFAutoModelForSequenceClassification, repository)
    return network, lambda inputs: network(inputs).logits, TOKENS, sentence_requests(repository, rng)


def resnet50(rng):
    network = download(transformers.TFAutoModelForImageClassification, "microsoft/resnet-50")
    specs = {"pixel_values": tf.TensorSpec([None, 3, 224, 224], name="pixel_values")}
    sizes = rng.choice([1, 1, 1, 2], REQUESTS)
    requests = ({"pixel_values": rng.standard_normal((size, 3, 224, 224), np.float32)} for size in sizes)
    return network, lambda inputs: network(inputs).logits, specs, requests


def export(build, folder):
    network, compute, specs, requests = build(np.random.default_rng(0))
    holder = tf.Module()
    holder.kept = list(network.weights)
    serve = tf.function(lambda inputs: {"output": compute(inputs)}).get_concrete_function(specs)
    tf.saved_model.save(holder, folder / "model", signatures=serve)
    arrays = {f"{i}/{name}": x for i, request in enumerate(requests) for name, x in request.items()}
    np.savez(folder / "requests.npz", **arrays)


if __name__ == "__main__":
    for build in (minilm, distilbert, resnet50):
        export(build, Path(sys.argv[1], build.__name__))
