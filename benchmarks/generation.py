"""Generates text from prompts of changing length on fnmesh and in TensorFlow, and checks that they agree.

    python -m benchmarks.generation FOLDER [MODEL ...] [--requests N]

FOLDER holds SavedModels as MODEL/1. The signature of each calls `generate()` of the transformers library,
takes `input_ids` and `attention_mask` or else `input_features`, and gives `tokens`. A size that the export
fixes stays as it is. TensorFlow runs in this process, and fnmesh is a new mesh with one worker. The two take
turns at each request. TensorFlow compiles some ops for each new length, so the prompts are then sent again.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import numpy as np
import psutil
import tensorflow as tf

import fnmesh

MODELS = ("gpt2_greedy", "gpt2_beam", "t5_generate", "whisper_generate")


def make_requests(specs, count):
    """Prompts of 4 to 63 random words, no two of one length, or noise in place of speech."""
    rng = np.random.default_rng(0)
    for length in rng.permutation(np.arange(4, 64))[:count]:
        if "input_features" in specs:
            shape = [size or 1 for size in specs["input_features"].shape]
            yield {"input_features": rng.normal(0, 0.3, shape).astype(np.float32)}
        else:
            rows, columns = specs["input_ids"].shape
            ids = rng.integers(100, 5000, (rows or 1, columns or length), np.int32)
            yield {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def new_tokens(request, tokens):
    """Counts up to the token that a finished sequence is padded with. Some models repeat the prompt first."""
    prompt = request.get("input_ids", tokens[:, :0])
    repeats_prompt = prompt.size and np.array_equal(tokens[:, : prompt.shape[1]], prompt)
    made = tokens[:, prompt.shape[1] if repeats_prompt else 1 :]
    return sum(len(np.trim_zeros(row, "b")) for row in made)


def cpu_seconds():
    this = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in [this, *this.children(recursive=True)])


def timed(call, request):
    """Returns the tokens, and the seconds that they took on the clock and on all cores."""
    cpu, began = cpu_seconds(), time.perf_counter()
    tokens = np.asarray(call(request)["tokens"])
    return tokens, np.array([time.perf_counter() - began, cpu_seconds() - cpu])


def compare(mesh, folder, count):
    name, loaded = folder.parent.name, tf.saved_model.load(str(folder))
    theirs, model = loaded.signatures["serving_default"], mesh.load(folder)
    calls = [
        lambda request: model.signatures["serving_default"](**request),
        lambda request: theirs(**{key: tf.constant(value) for key, value in request.items()}),
    ]
    first, *requests = make_requests(theirs.structured_input_signature[1], count + 1)
    for call in calls:
        call(first)
    for label in ("new", "seen"):
        seconds, tokens, agreed = np.zeros((2, 2)), 0, 0
        for request in requests:
            (ours, our_time), (wanted, their_time) = (timed(call, request) for call in calls)
            seconds += [our_time, their_time]
            tokens += new_tokens(request, wanted)
            agreed += np.array_equal(ours, wanted)
        rates = " | ".join(f"{rate:.1f}" for rate in (tokens / seconds).T.ravel())
        print(f"| {name} | {label} | {agreed} of {len(requests)} | {rates} |", flush=True)
    model.unload()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--requests", type=int, default=20, choices=range(1, 60), metavar="N")
    options = parser.parse_args()
    print("| Model | Prompts | Agree | Tokens/s: fnmesh | TensorFlow | Tokens/CPU s: fnmesh | TensorFlow |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        with fnmesh.local(workers=1) as mesh:
            for name in options.models:
                compare(mesh, options.folder.absolute() / name / "1", options.requests)


if __name__ == "__main__":
    main()
