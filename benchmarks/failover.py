"""How long calls pause when the leader is killed, with little and with much on the workers.

    python -m benchmarks.failover [--megabytes 1 2000] [--rounds 5]

It starts a PostgreSQL, two coordinators with the default lease, and two workers that join them. One client
keeps writing a row of a table on each worker, so the kill may fall in the middle of a commit.
"""

import argparse
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import fnmesh
from tests.postgres import Postgres
from tests.server.support import FIRST, SECOND, eventually
from tests.standby.support import Cluster

ROW_BYTES = 1000
CALLS_BETWEEN_KILLS = 200


@fnmesh.trace
def bump(first: Any, second: Any, rows: Any) -> None:
    for table in (first, second):
        table.scatter_add(rows, np.float32(1))


def pauses(cluster: Cluster, megabytes: int, rounds: int) -> list[float]:
    """Returns, for each kill, the seconds until the next leader first answered a write."""
    value = np.zeros((megabytes * 1_000_000 // 2 // ROW_BYTES, ROW_BYTES // 4), np.float32)
    tables = [cluster.mesh.variable(f"on{i}", value, device=on) for i, on in enumerate((FIRST, SECOND))]
    function = cluster.mesh.register(bump.build(*tables, [0]).library)
    answered_at: list[float] = []
    stopping, found = threading.Event(), []

    def write() -> None:
        while not stopping.is_set():
            function(*tables, [0])
            answered_at.append(time.monotonic())

    def await_calls() -> None:
        goal = len(answered_at) + CALLS_BETWEEN_KILLS
        eventually(lambda: len(answered_at) > goal or writing.done())

    with ThreadPoolExecutor() as threads:
        writing = threads.submit(write)
        try:
            for _ in range(rounds):
                leader, _ = cluster.settle()
                await_calls()
                first, killed_at = len(answered_at), time.monotonic()
                leader.kill()
                await_calls()
                # The old leader may have answered once more.
                found.append(answered_at[first + 2] - killed_at)
                leader.start()
        finally:
            stopping.set()
        writing.result()
    if any(table.read_rows([0])[0, 0] != len(answered_at) for table in tables):
        raise SystemExit("the tables do not hold the number of acknowledged calls")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--megabytes", type=int, nargs="+", default=[1, 2000], help="on both workers together"
    )
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for megabytes in options.megabytes:
        with Postgres() as postgres, Cluster(postgres.url, lease=None) as cluster:
            found = pauses(cluster, megabytes, options.rounds)
        print(
            f"{megabytes:,} MB: median {statistics.median(found):.1f} s, longest {max(found):.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
