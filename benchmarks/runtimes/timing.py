"""How every runtime is timed."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

SECONDS = 2
CLIENTS = 8


def checksum(call):
    return float(np.abs(np.asarray(call(), np.float64)).sum())


def median_seconds(call, seconds=0.25):
    """One turn. Its first call is not timed, since an idle system may have given its memory back."""
    call()
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return float(np.median(times))


def latency(call):
    """The first call, and the median and the 99th percentile of the later ones, in seconds."""
    began = time.perf_counter()
    total = checksum(call)
    first = time.perf_counter() - began
    times, end = [], time.perf_counter() + SECONDS
    while len(times) < 13 or time.perf_counter() < end:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    median, tail = np.percentile(times[3:], [50, 99])
    return {"checksum": total, "first": first, "median": median, "p99": tail}


def rate(call):
    """Calls a second from several threads, each of which waits for one call before it makes the next."""

    def count_until(end):
        count = 0
        while time.perf_counter() < end:
            call()
            count += 1
        return count

    with ThreadPoolExecutor(CLIENTS) as threads:
        for seconds in (SECONDS / 4, SECONDS):  # the first round opens connections
            began = time.perf_counter()
            calls = sum(threads.map(count_until, [began + seconds] * CLIENTS))
        return calls / (time.perf_counter() - began)
