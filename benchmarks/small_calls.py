"""The time of a small call from the blocking client, from `submit` and from the asyncio client.

    python benchmarks/small_calls.py

The three take turns on one mesh. Each waits for a call's answer before it makes the next.
"""

import asyncio
import statistics
import time

import numpy as np
from turns import spread

import fnmesh

ROUNDS, CALLS = 9, 500
ONE = np.float32(1)


@fnmesh.trace
def negate(x):
    return -x


def seconds_of(call):
    times = []
    for _ in range(CALLS):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


async def seconds_of_awaiting(client, name):
    times = []
    for _ in range(CALLS):
        began = time.perf_counter()
        await client.call(name, ONE)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


async def connect(address):
    return await fnmesh.aio.connect(address)


def main():
    with fnmesh.local(workers=1) as mesh, asyncio.Runner() as loop:
        name = mesh.register(negate.build(ONE).library).name
        client = loop.run(connect(mesh.address))
        ways = {
            "blocking": lambda: seconds_of(lambda: mesh.call(name, ONE)),
            "submit": lambda: seconds_of(lambda: mesh.submit(name, ONE).result()),
            "asyncio": lambda: loop.run(seconds_of_awaiting(client, name)),
        }
        # The first round finds the call socket.
        rounds = np.array([[way() for way in ways.values()] for _ in range(1 + ROUNDS)])[1:]
        loop.run(client.close())
    for way, seconds in zip(ways, rounds.T):
        ratio = spread(seconds / rounds[:, 0])
        print(f"{way}: {1e3 * np.median(seconds):.2f} ms, {ratio} times the blocking call")


if __name__ == "__main__":
    main()
