"""Compiles for an H100 on a machine that has none, with JAX's CUDA plugin. `make h100` installs that.

    python -m benchmarks.h100 [WORKLOAD ...]       the models of `benchmarks.runtimes`
    python -m benchmarks.h100 --run COMMAND ...    whatever a command runs on the mesh at {address}

It fails if a piece does not compile. A piece that XLA refuses would run on the CPU, and is only listed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import fnmesh
from benchmarks.h100 import plugin

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / "build" / "h100"
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"


def start_mesh(report):
    """Only the mesh's processes get the CUDA plugin."""
    before = os.environ.copy()
    path = os.pathsep.join(filter(None, [str(ROOT), str(TOOLS), os.environ.get("PYTHONPATH")]))
    os.environ.update({plugin.REPORT: report, "PYTHONPATH": path, "CUDA_ROOT": str(TOOLS / "nvidia/cu13")})
    mesh = fnmesh.local(workers=2, plugins=[plugin.__name__], compile_cache="")
    os.environ.clear()
    os.environ.update(before)
    return mesh


def call_workloads(mesh, names):
    from benchmarks.runtimes import on_fnmesh, workloads

    for name in names or workloads.ALL:
        on_fnmesh.traced(name)(mesh)()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD")
    parser.add_argument("--run", nargs=argparse.REMAINDER)
    options, status = parser.parse_args(), 0
    with tempfile.NamedTemporaryFile("r") as report, start_mesh(report.name) as mesh:
        if options.run:
            status = subprocess.call([word.replace("{address}", mesh.address) for word in options.run])
        else:
            call_workloads(mesh, options.names)
        errors = Counter(map(json.loads, report))
    compiled = errors.pop("", 0)
    for error, count in errors.most_common():
        print(f"{count} x {error}")
    refused = sum(n for error, n in errors.items() if "NotImplemented" in error or "UNIMPLEMENTED" in error)
    print(f"{compiled} pieces compiled, {refused} refused, and {errors.total() - refused} failed")
    sys.exit(status or not compiled or errors.total() > refused)


main()
