"""The tables of a run."""

import math
import statistics

from benchmarks.runtimes import timing
from benchmarks.runtimes.workloads import DISTRIBUTED


def check_results(runs):
    for name, ours in runs["fnmesh"]["workloads"].items():
        for runtime, run in runs.items():
            theirs = run["workloads"].get(name, ours)["checksum"]
            if not math.isclose(theirs, ours["checksum"], rel_tol=2e-3):
                raise SystemExit(f"{name}: {runtime} gives {theirs}, and fnmesh {ours['checksum']}")


def ratios(runs, runtime):
    ours, theirs = runs["fnmesh"]["workloads"], runs[runtime]["workloads"]
    return {name: theirs[name]["median"] / ours[name]["median"] for name in theirs}


def milliseconds(seconds):
    return f"{seconds * 1e3:,.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f}"


def table(headings, rows):
    print(f"\n| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |")


def print_tables(runs):
    ours, others = runs["fnmesh"]["workloads"], [runtime for runtime in runs if runtime != "fnmesh"]

    def cells(name, text):
        return [text(run["workloads"][name]) if name in run["workloads"] else "" for run in runs.values()]

    def times(figures):
        return f"{milliseconds(figures['median'])} ({milliseconds(figures['p99'])})"

    def gains(name):
        return [f"{gain:.1f}" if (gain := ratios(runs, other).get(name)) else "" for other in others]

    table(
        ["Median ms (99th percentile)", *runs, *(f"Ratio to {other}" for other in others)],
        ([name, *cells(name, times), *gains(name)] for name in ours),
    )
    if distributed := [gain for name, gain in ratios(runs, "TensorFlow").items() if name in DISTRIBUTED]:
        print(
            f"\nGeometric mean of the first {len(distributed)}: {statistics.geometric_mean(distributed):.1f}"
        )
    table(
        ["", *runs],
        [
            *(
                [
                    f"{name} from {timing.CLIENTS} threads, calls a second",
                    *cells(name, lambda f: f"{f['rate']:,.0f}"),
                ]
                for name in ours
                if "rate" in ours[name]
            ),
            ["Start, seconds", *(f"{run['start']:.1f}" for run in runs.values())],
            ["An idle worker, MB", *(f"{run['idle'] / 1e6:.0f}" for run in runs.values())],
        ],
    )
    theirs = runs["TensorFlow"]["workloads"]
    table(
        ["First call, ms", "TensorFlow", "fnmesh", "fnmesh after a restart"],
        (
            [name, *map(milliseconds, (theirs[name]["first"], own["first"], own["restarted"]))]
            for name, own in ours.items()
        ),
    )
