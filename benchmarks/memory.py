"""The resident memory of every process, over many calls and many register-and-remove cycles.

    python benchmarks/memory.py [--calls 100000] [--cycles 1000] [--state DIR]

It fails if a process grows by more than 10 MiB after the first fifth of either run.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil  # type: ignore[import-untyped, unused-ignore]

import fnmesh

SAMPLES = 5
IN_FLIGHT = 50
TOLERANCE_MIB = 10
# Processes give freed memory back after a quiet second or two.
SETTLING_SECONDS = 3


@fnmesh.trace
def transfer(a: Any, b: Any, amount: Any) -> Any:
    a.assign_sub(amount)
    b.assign_add(amount)
    return a + b


def variant(number: int) -> Any:
    """Each differs from the others, spans the workers, and is large enough to be compiled."""

    def scaled(a: Any, matrix: Any) -> Any:
        product = fnmesh.op.Tanh(matrix @ matrix * (number + 0.5))
        return fnmesh.op.Sum(product, [0, 1]) + a.read().astype(np.float32)

    return fnmesh.trace(scaled)


def is_level(title: str, count: int, work: Callable[[range], None], processes: dict[str, Any]) -> bool:
    print(f"\n{title:>10}" + "".join(f"{name:>13}" for name in processes) + "   (MiB)")
    samples = []
    for sample in range(SAMPLES):
        steps = range(count * sample // SAMPLES, count * (sample + 1) // SAMPLES)
        work(steps)
        time.sleep(SETTLING_SECONDS)
        samples.append([process.memory_info().rss / (1 << 20) for process in processes.values()])
        print(f"{steps.stop:>10}" + "".join(f"{size:>13.1f}" for size in samples[-1]), flush=True)
    return all(last - first <= TOLERANCE_MIB for first, last in zip(samples[0], samples[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--cycles", type=int, default=1000)
    parser.add_argument("--state", help="an empty folder")
    options = parser.parse_args()
    with fnmesh.local(workers=2, state=options.state) as mesh:
        workers = {f"worker {task}": psutil.Process(worker.pid) for task, worker in enumerate(mesh.workers())}
        processes = {"client": psutil.Process(), "coordinator": workers["worker 0"].parent(), **workers}
        a, b = (mesh.variable(name, np.int64(0), device=f"/task:{task}") for task, name in enumerate("ab"))
        function = mesh.register(transfer.build(a, b, np.int64(1)).library)
        matrix = mesh.variable("matrix", np.eye(256, dtype=np.float32), device="/task:1")

        def call(steps: range) -> None:
            for start in range(0, len(steps), IN_FLIGHT):
                for future in [function.submit(a, b, 1) for _ in steps[start : start + IN_FLIGHT]]:
                    future.result()

        def cycle(steps: range) -> None:
            for step in steps:
                registered = mesh.register(variant(step).build(a, matrix).library)
                registered(a, matrix)
                registered.remove()

        verdicts = [
            is_level("calls", options.calls, call, processes),
            is_level("cycles", options.cycles, cycle, processes),
        ]
    if not all(verdicts):
        raise SystemExit(f"a process grew by more than {TOLERANCE_MIB} MiB")


if __name__ == "__main__":
    main()
