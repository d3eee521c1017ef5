"""Trains decision forests, exports them, and records what TensorFlow gives. It runs in build/tf221."""

import functools
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
import ydf
from ydf_tf import api

from scripts import generate_signatures

ROWS = 200
rng = np.random.default_rng(0)


def examples(count):
    return {
        "age": rng.normal(size=count).astype(np.float32),
        "point": rng.normal(size=(count, 2)).astype(np.float32),
        "member": rng.random(count) > 0.4,
        "colour": rng.choice(["red", "green", "blue"], count),
    }


def signal(data):
    return data["age"] + data["point"][:, 1] + data["member"] + 2 * (data["colour"] == "red")


def record(folder, inputs):
    serve = tf.saved_model.load(str(folder)).signatures["serving_default"]
    outputs = serve(**{name: tf.constant(x) for name, x in inputs.items()})
    arrays = {f"in/{name}": x for name, x in inputs.items()} | {
        f"out/{name}": y.numpy() for name, y in outputs.items()
    }
    np.savez(
        folder / "calls.npz", **{k: x.astype("S") if x.dtype.kind in "OU" else x for k, x in arrays.items()}
    )


def export_learners(root):
    data, asked = examples(ROWS), examples(40)
    asked["age"][::5], asked["colour"][::7], asked["colour"][1::7] = np.nan, "", "pink"
    y, boosted, forest = signal(data), ydf.GradientBoostedTreesLearner, ydf.RandomForestLearner
    data["age"][::9] = np.nan
    asked["member"] = np.resize(np.float32([0, 1, 0.3, 0.7, -1, np.nan]), 40)
    two, three = np.where(y > 1, "yes", "no"), np.digitize(y, [0, 2])
    for name, (learner, label, options) in {
        "binary": (boosted, two, {}),
        "classes": (forest, three, {"discretize_numerical_columns": True}),
        "regression": (boosted, y, {"task": ydf.Task.REGRESSION, "split_axis": "SPARSE_OBLIQUE"}),
        "slow": (forest, two, {"missing_value_policy": "LOCAL_IMPUTATION"}),
        "one_class": (forest, np.zeros(ROWS, int), {}),
    }.items():
        model = learner(label="y", num_trees=8, **options).train(data | {"y": label}, verbose=0)
        model.to_tensorflow_saved_model(str(root / name), mode="tf", feature_dtypes={"member": tf.float32})
        record(root / name, asked)


def export_like_tfdf(root):
    """TF-DF wraps its forests in this class. Two share the assets, and take sets and missing booleans."""
    words = [list(rng.choice(list("abcdef"), rng.integers(4))) for _ in range(ROWS)]
    data = {"member": rng.random(ROWS) > 0.3, "words": words}
    data["y"] = np.where(np.array(["a" in row for row in words]) ^ data["member"], "yes", "no")
    columns = [("member", ydf.Semantic.BOOLEAN), ("words", ydf.Semantic.CATEGORICAL_SET)]
    module = tf.Module()
    module.forests = []
    logits = functools.partial(ydf.GradientBoostedTreesLearner, apply_link_function=False)
    for prefix, learner in {"a_": ydf.RandomForestLearner, "b_": logits}.items():
        model = learner(label="y", num_trees=4, features=columns).train(data, verbose=0)
        model.save(str(root / prefix), ydf.ModelIOOptions(file_prefix=prefix))
        kinds = ["LEAVES"] if prefix == "a_" else []
        module.forests.append(api.ModelV2(str(root / prefix), False, kinds, prefix))

    @tf.function(
        input_signature=[tf.TensorSpec([None], name="member"), tf.TensorSpec([None, 3], tf.string, "words")]
    )
    def serve(member, words):
        features = {"member": member, "words": tf.RaggedTensor.from_tensor(words, padding="-")}
        found = module.forests[1].apply(features)
        leaves = module.forests[0].apply_get_leaves(features)
        return {
            "scores": found.dense_predictions,
            "classes": found.dense_col_representation,
            "leaves": leaves,
        }

    tf.saved_model.save(module, str(root / "sets"), serve)
    words = np.array([list(row) for row in ["a--", "---", "bcz", "bc-", "ab-", "z--"]] + [["", "-", "-"]] * 2)
    record(root / "sets", {"member": np.float32([1, 0, np.nan, 1, np.nan, 0, 1, np.nan]), "words": words})


if __name__ == "__main__":
    export_learners(Path(sys.argv[1]))
    export_like_tfdf(Path(sys.argv[1]))
    own = [row for row in generate_signatures.rows() if row.startswith("SimpleML")]
    (Path(sys.argv[1]) / "signatures.txt").write_text("".join(own))
