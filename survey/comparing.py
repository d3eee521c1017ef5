"""Runs one exported model in TensorFlow and on a mesh by turns, and compares the answers and the times."""

import json
import math
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fnmesh
from survey import arrays
from survey.arrays import Tensors

TOLERANCE = 1e-3
TIMING_SECONDS = 1.5
MOST_ROUNDS = 15


@dataclass(frozen=True)
class Result:
    """`verdict` is one of agrees, wrong, refused, fails and untested. Times are means over the requests."""

    verdict: str
    reason: str = ""
    error: float | None = None
    seconds: float | None = None
    tensorflow_seconds: float | None = None


class JudgeError(Exception):
    """TensorFlow could not run the model, so there is nothing to compare with."""


def ask(judge: subprocess.Popen[str], *message: object) -> Any:
    assert judge.stdin and judge.stdout
    print(json.dumps(message), file=judge.stdin, flush=True)
    reply = json.loads(judge.stdout.readline())
    if "error" in reply:
        raise JudgeError(reply["error"])
    return reply["result"]


def tensor_error(found: NDArray[Any], wanted: NDArray[Any]) -> float:
    """The largest difference, as a share of the largest magnitude. Only finite floats may differ at all."""
    if found.shape != wanted.shape or found.dtype != wanted.dtype:
        return math.inf
    finite = np.isfinite(wanted) if wanted.dtype.kind == "f" else np.zeros(wanted.shape, bool)
    if not np.array_equal(found[~finite], wanted[~finite], equal_nan=wanted.dtype.kind == "f"):
        return math.inf
    if np.array_equal(found[finite], wanted[finite]):
        return 0.0
    difference, scale = (
        float(np.abs(found[finite] - wanted[finite]).max()),
        float(np.abs(wanted[finite]).max()),
    )
    return difference / scale if scale and math.isfinite(difference) else math.inf


def answer_error(found: Tensors, wanted: Tensors) -> float:
    if found.keys() != wanted.keys():
        return math.inf
    return max(tensor_error(np.asarray(found[name]), wanted[name]) for name in wanted)


def judge_answers(found: list[Tensors], wanted: list[Tensors]) -> tuple[str, str, float]:
    """Gives the verdict, its reason and the error. The first two requests differ only in their values."""
    error = max(answer_error(*pair) for pair in zip(found, wanted, strict=True))
    if error > TOLERANCE:
        return "wrong", "An answer differs from TensorFlow's.", error
    if answer_error(wanted[0], wanted[1]) <= 10 * TOLERANCE:
        return "untested", "TensorFlow's answer hardly depends on the request.", error
    return "agrees", "", error


def measure(model: Any, judge: subprocess.Popen[str], folder: Path) -> Result:
    requests = arrays.read(folder / "requests.npz")

    def take_turns() -> tuple[list[Tensors], list[tuple[float, float]]]:
        answers, seconds = [], []
        for number, request in enumerate(requests):
            theirs, began = ask(judge, "call", number), time.perf_counter()
            answers.append(model.signatures["serving_default"](request))
            seconds.append((time.perf_counter() - began, theirs))
        return answers, seconds

    first, _ = take_turns()
    rounds: list[list[tuple[float, float]]] = []
    while len(rounds) < MOST_ROUNDS and np.sum(rounds) < TIMING_SECONDS:
        last, seconds = take_turns()
        rounds.append(seconds)
    ask(judge, "write_answers", str(folder / "answers.npz"))
    ours, theirs = np.median(rounds, axis=0).mean(axis=0).tolist()
    return Result(*judge_answers(first + last, 2 * arrays.read(folder / "answers.npz")), ours, theirs)


def compare(mesh: fnmesh.Mesh, judge: subprocess.Popen[str], folder: Path) -> Result:
    try:
        model = mesh.load(folder / "1", name="surveyed")
    except fnmesh.Error as error:
        return Result("refused", str(error))
    try:
        ask(judge, "load", str(folder))
        return measure(model, judge, folder)
    except fnmesh.Error as error:
        return Result("fails", str(error))
    except JudgeError as error:
        return Result("untested", f"TensorFlow fails: {error}")
    finally:
        model.unload()
