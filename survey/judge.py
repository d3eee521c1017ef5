"""Runs SavedModels in TensorFlow, for a comparer in another environment.

Each line of input is a JSON list of a method's name and its arguments. Each line of output is its result.
"""

import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import tensorflow as tf

from survey import arrays


class Judge:
    def load(self, folder: str) -> None:
        self.model = tf.saved_model.load(f"{folder}/1")
        self.requests = arrays.read(Path(folder, "requests.npz"))
        self.answers: dict[int, dict[str, Any]] = {}

    def call(self, number: int) -> float:
        """Returns the seconds that the request took."""
        inputs = {name: tf.constant(x) for name, x in self.requests[number].items()}
        serve = self.model.signatures["serving_default"]
        began = time.perf_counter()
        self.answers[number] = {name: y.numpy() for name, y in serve(**inputs).items()}
        return time.perf_counter() - began

    def write_answers(self, path: str) -> None:
        arrays.write(Path(path), list(self.answers.values()))


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints must not be taken for a reply
    for library in ("tensorflow_text", "ydf_tf"):  # they register their ops
        importlib.import_module(library)
    judge = Judge()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            reply = {"result": getattr(judge, method)(*arguments)}
        except Exception as error:
            reply = {"error": str(error)}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
