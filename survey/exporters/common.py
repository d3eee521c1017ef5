"""What the exporters share: requests, random weights that matter, and the writing of a model's folder."""

import json
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from survey import arrays
from survey.arrays import Tensors

rng = np.random.default_rng(0)

SENTENCES = (
    "The movie was great!",
    "A dull, lifeless mess.",
    "Nobody expected the café's naïve owner to win 3,000 € in a week.",
    "Der Zug nach München fährt heute später ab.",
    "Поезд отправляется через десять минут.",
    "明日は雨が降るでしょう。",
    "I can't stop laughing 😂 at the second act, though the first one drags on and on.",
)


@dataclass(frozen=True)
class Export:
    """A model that is ready to be written. Its first two requests have one shape and different values."""

    write: Callable[[str], object]
    requests: Sequence[Tensors]
    weights: str = "random"


def requests(make: Callable[..., Tensors], *sizes: tuple[int, ...]) -> list[Tensors]:
    return [make(*size) for size in (sizes[0], *sizes)]


def noise(*shape: int) -> Any:
    return rng.standard_normal(shape, np.float32)


def pixels(*shape: int) -> Any:
    """Each image has its own brightness, since pooling would make plain noise look alike."""
    return rng.random(shape, np.float32) * rng.uniform(0.3, 1, (shape[0], 1, 1, 1)).astype(np.float32)


def ids(*shape: int, below: int = 1000) -> Any:
    return rng.integers(5, below, shape, np.int32)


def mask(rows: int, length: int) -> Any:
    """The first row is full, and the others end in padding."""
    lengths = np.array([length, *rng.integers(length // 2, length, rows - 1)])
    return (np.arange(length) < lengths[:, None]).astype(np.int32)


def sentence_requests() -> list[Tensors]:
    lines = np.array([sentence.encode() for sentence in SENTENCES], object)
    return [{"text": batch} for batch in (lines[:1], lines[1:2], lines, np.tile(lines, 5)[:32])]


def specs_of(calls: Sequence[Tensors]) -> dict[str, Any]:
    """Leaves open each size that differs among the requests."""
    specs = {}
    for name, first in calls[0].items():
        sizes = zip(*(call[name].shape for call in calls))
        shape = [each[0] if len(set(each)) == 1 else None for each in sizes]
        specs[name] = tf.TensorSpec(shape, tf.as_dtype(first.dtype), name)
    return specs


def named(outputs: Any) -> dict[str, Any]:
    return {f"output_{n}": y for n, y in enumerate(tf.nest.flatten(outputs, expand_composites=True))}


def perturb(variables: Iterable[Any]) -> None:
    """Biases and scales start as constants, which would hide an op that ignored them or a whole branch."""
    for variable in variables:
        value = np.asarray(variable.numpy())
        if value.dtype.kind == "f" and value.size and value.min() == value.max():
            variable.assign(value + rng.normal(0, 0.1, value.shape).astype(value.dtype))


def calibrate(model: Any, inputs: Any) -> None:
    """With their initial statistics, batch normalizations let the features vanish."""
    layers = [layer for layer in model._flatten_layers() if hasattr(layer, "moving_variance")]
    for layer in layers:
        layer.momentum = 0.0
    if layers:
        model(inputs, training=True)
    for layer in layers:  # a channel that was constant in the sample would amplify rounding
        layer.moving_variance.assign(layer.moving_variance + 0.1 * np.mean(layer.moving_variance))


def from_function(
    serve: Callable[..., Any], held: Any, calls: list[Tensors], weights: str = "random"
) -> Export:
    """Exports by `tf.saved_model.save`. `held` has the variables and tables that `serve` uses."""

    def write(path: str) -> None:
        root = tf.Module()
        root.held = held
        function = tf.function(lambda inputs: named(serve(**inputs)))
        tf.saved_model.save(root, path, function.get_concrete_function(specs_of(calls)))

    return Export(write, calls, weights)


def from_unbuilt(serve: Callable[..., Any], held: Any, calls: list[Tensors]) -> Export:
    """Exports as `from_function` does, after a first call has made the weights that `held` tracks."""
    serve(**{name: tf.constant(x) for name, x in calls[-1].items()})
    perturb(held.trainable_variables)
    return from_function(serve, held, calls)


def from_keras(
    model: Any, calls: list[Tensors], serve: Callable[[Any], Any] | None = None, weights: str = "random"
) -> Export:
    """Exports a model of Keras 3 by the archive that `model.export` uses."""
    import keras

    def unpack(inputs: Mapping[str, Any]) -> Any:
        return dict(inputs) if len(inputs) > 1 else next(iter(inputs.values()))

    sample = unpack({name: tf.constant(x) for name, x in calls[-1].items()})
    if not model.built:
        model(sample)
    if weights == "random":
        perturb(model.trainable_weights)
        calibrate(model, sample)

    def write(path: str) -> None:
        archive = keras.export.ExportArchive()
        archive.track(model)
        archive.add_endpoint(
            "serving_default", lambda x: named((serve or model)(unpack(x))), [specs_of(calls)]
        )
        archive.write_out(path, verbose=False)

    return Export(write, calls, weights)


def export(make: Callable[[], Export], folder: Path) -> None:
    rng.bit_generator.state = np.random.default_rng(0).bit_generator.state
    tf.keras.utils.set_random_seed(0)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    model = make()
    model.write(str(folder / "1"))
    arrays.write(folder / "requests.npz", model.requests)
    (folder / "export.json").write_text(json.dumps({"weights": model.weights}))  # last, as it marks success


def main(models: Mapping[str, Callable[[], Export]]) -> None:
    """Takes a folder and patterns from the command line, and exports the matches that the folder lacks."""
    root, *patterns = sys.argv[1:]
    failed = []
    for name, make in models.items():
        folder = Path(root, name)
        if (folder / "export.json").exists() or not any(map(folder.match, patterns or ["*"])):
            continue
        began = time.monotonic()
        try:
            export(make, folder)
            print(f"Exported {name} in {time.monotonic() - began:.0f} s.", flush=True)
        except Exception:
            traceback.print_exc(limit=-4)
            failed.append(name)
    if failed:
        sys.exit(f"These models could not be exported: {', '.join(failed)}.")
