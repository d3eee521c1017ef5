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
    cells = [
        f"{folder.parent.name}/{folder.name}",
        weights,
        f"**{result.verdict}**: {reason}" if reason else result.verdict,
    ]
    if ratio := time_ratio(result):
        times = (f"{1000 * (seconds or 0):.1f}" for seconds in (result.seconds, result.tensorflow_seconds))
        cells += [
            f"{result.error:.0e}" if result.error else "0",
            *times,
            f"**{ratio:.2f}**" if ratio > SLOW else f"{ratio:.2f}",
        ]
    return "| " + " | ".join(cells + [""] * (7 - len(cells))) + " |"


def table(results: Mapping[Path, Result]) -> str:
    agreed = sum(result.verdict == "agrees" for result in results.values())
    summary = f"{agreed} of {len(results)} models agree."
    if ratios := [ratio for ratio in map(time_ratio, results.values()) if ratio]:
        summary += (
            f" fnmesh takes {statistics.geometric_mean(ratios):.2f} times TensorFlow's time,"
            " by the geometric mean,"
            f" and over {SLOW} times for {sum(ratio > SLOW for ratio in ratios)} of them."
        )
    head = "| Model | Weights | Verdict | Error | fnmesh, ms | TensorFlow, ms | Ratio |"
    return "\n".join(
        [summary, "", head, "|---" * 3 + "|--:" * 4 + "|", *(row(*item) for item in results.items())]
    )
