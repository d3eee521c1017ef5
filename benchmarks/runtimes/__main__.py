"""Runs the same work on fnmesh, TensorFlow's distributed runtime and Ray actors, each with two workers.

    python -m benchmarks.runtimes [WORKLOAD ...]

Ray runs only the calls and the transfers, and only where a network namespace can be made for it.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys

from tests.cluster import isolation

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"


def in_own_process(runtime, names):
    """So that no runtime's threads take time from another's."""
    print(f"running on {runtime}", file=sys.stderr)
    run = isolation.run if runtime == "Ray" else subprocess.run
    command = [sys.executable, "-m", __package__, "--only", runtime.lower(), *names]
    return json.loads(run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        print(
            json.dumps(importlib.import_module(f"{__package__}.on_{options.only}").run(options.names)),
            flush=True,
        )
        os._exit(0)  # TensorFlow's client would wait for the workers that it has just lost
    from benchmarks.runtimes import data, report, workloads

    if unknown := set(options.names) - workloads.ALL.keys():
        parser.error(f"no workload is named {unknown.pop()!r}; choose from {', '.join(workloads.ALL)}")
    names = options.names or list(workloads.ALL)
    suits_ray = isolation.is_possible() and set(names) & set(data.CALLS_AND_TRANSFERS)
    runtimes = ["TensorFlow", *(["Ray"] if suits_ray else []), "fnmesh"]
    runs = {runtime: in_own_process(runtime, names) for runtime in runtimes}
    report.check_results(runs)
    report.print_tables(runs)


main()
