"""Counts the requests and the batches of each loaded model, in all and over the last minutes."""

import random
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fnmesh_server.monitoring.histograms import ROWS, Histogram
from fnmesh_server.state.catalog import Catalog

PERIOD_SECONDS = 5
PERIODS = 60
_MAX_SAMPLES = 2000  # of the latencies of one period


class Period(NamedTuple):
    """What a model did in a few seconds. None stands for a figure that there was nothing to take from."""

    rate: float  # requests a second
    error_rate: float
    median_seconds: float | None
    p99_seconds: float | None
    batch_rows: float | None  # the mean


@dataclass
class _OpenPeriod:
    began: float = field(default_factory=time.monotonic)
    requests: int = 0
    errors: int = 0
    batches: int = 0
    rows: int = 0
    latencies: list[float] = field(default_factory=list)  # an even sample

    def closed(self) -> Period:
        seconds = time.monotonic() - self.began
        median, p99 = np.percentile(self.latencies, [50, 99]).tolist() if self.latencies else (None, None)
        rows = self.rows / self.batches if self.batches else None
        return Period(self.requests / seconds, self.errors / seconds, median, p99, rows)


class ModelStats:
    def __init__(self) -> None:
        self.requests: Counter[str] = Counter({"OK": 0})  # by code
        self.latency: dict[tuple[str, str], Histogram] = defaultdict(Histogram)  # by API and entrypoint
        self.batch_rows = Histogram(ROWS)
        self.history: deque[Period] = deque(maxlen=PERIODS)
        self._period = _OpenPeriod()

    def add_request(self, api: str, entrypoint: str, code: str, seconds: float) -> None:
        period = self._period
        self.requests[code] += 1
        self.latency[api, entrypoint].add(seconds)
        period.requests += 1
        period.errors += code != "OK"
        if period.requests <= _MAX_SAMPLES:
            period.latencies.append(seconds)
        elif (slot := int(random.random() * period.requests)) < _MAX_SAMPLES:
            period.latencies[slot] = seconds

    def add_batch(self, rows: int) -> None:
        self.batch_rows.add(rows)
        self._period.batches += 1
        self._period.rows += rows

    def end_period(self) -> None:
        self.history.append(self._period.closed())
        self._period = _OpenPeriod()


class StatsByModel:
    """Only loaded models have figures, so a client cannot make a series by naming one."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._stats: dict[tuple[str, str], ModelStats] = {}
        self._ticks = 0

    def get(self, namespace: str, name: str) -> ModelStats | None:
        if (namespace, name) not in self._stats and self._catalog.versions(namespace, name):
            self._stats[namespace, name] = ModelStats()
        return self._stats.get((namespace, name))

    def all(self) -> dict[tuple[str, str], ModelStats]:
        names = sorted({(model.namespace, model.name) for model in self._catalog.models()})
        self._stats = {name: self._stats.get(name) or ModelStats() for name in names}
        return self._stats

    def tick(self) -> None:
        self._ticks += 1
        if self._ticks % PERIOD_SECONDS == 0:
            for stats in self.all().values():
                stats.end_period()
