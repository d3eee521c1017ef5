"""Writes the survey's results as a Markdown table."""

import json
import statistics
from collections.abc import Mapping
from pathlib import Path

from survey.comparing import Result

SLOW = 1.5


def time_ratio(result: Result) -> float | None:
    return (
        result.seconds / result.tensorflow_seconds if result.seconds and result.tensorflow_seconds else None
    )


def row(folder: Path, result: Result) -> str:
    weights = json.loads((folder / "export.json").read_text())["weights"]
    reason = " ".join(result.reason.replace("|", "/").split())[:200]
    name = f"{folder.parent.name}/{folder.name}" + ("" if weights == "random" else f" ({weights})")
    error = "" if result.error is None else f"{result.error:.0e}" if result.error else "0"
    cells = [name, error if result.verdict == "agrees" else f"**{result.verdict}** {error}: {reason}"]
    if ratio := time_ratio(result):
        ours, theirs = (1000 * (seconds or 0) for seconds in (result.seconds, result.tensorflow_seconds))
        cells += [f"{ours:.1f}/{theirs:.1f}", f"**{ratio:.2f}**" if ratio > SLOW else f"{ratio:.2f}"]
    return "| " + " | ".join(cells + [""] * (4 - len(cells))) + " |"


def table(results: Mapping[Path, Result]) -> str:
    agreed = sum(result.verdict == "agrees" for result in results.values())
    summary = f"{agreed} of {len(results)} models agree."
    if ratios := [ratio for ratio in map(time_ratio, results.values()) if ratio]:
        summary += (
            f" fnmesh takes {statistics.geometric_mean(ratios):.2f} times TensorFlow's time,"
            " by the geometric mean,"
            f" and over {SLOW} times for {sum(ratio > SLOW for ratio in ratios)} of them."
        )
    head = "| Model, and its weights unless they are random | Error | fnmesh/TensorFlow, ms | Ratio |"
    return "\n".join([summary, "", head, "|---|--:|--:|--:|", *(row(*item) for item in results.items())])
