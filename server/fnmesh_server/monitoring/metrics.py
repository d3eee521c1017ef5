"""The metrics, made when they are scraped. The only names in their labels are those of loaded models."""

from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from fnmesh_protos.v1.status_pb2 import Status
from fnmesh_server.journal.writer import Totals
from fnmesh_server.monitoring.call_stats import CallStats
from fnmesh_server.monitoring.histograms import Histogram
from fnmesh_server.monitoring.inventory import take_inventory
from fnmesh_server.monitoring.monitor import WORKER_STATES, Monitor
from fnmesh_server.state.resources import DEFAULT_NAMESPACE

_MODEL = ["namespace", "model"]


async def scrape(monitor: Monitor) -> bytes:
    """Returns the metrics in Prometheus's text format."""
    return generate_latest(
        _Scrape(monitor, monitor.status(await take_inventory(monitor.catalog, monitor.replicas)))
    )


class _Scrape(Collector):
    """The metrics at one moment."""

    def __init__(self, monitor: Monitor, status: Status) -> None:
        self._metrics = [*_coordinator(monitor, status)]
        if not status.standing_by:  # or it would report a mesh with no workers
            self._metrics += [
                *_mesh(status),
                *_calls(monitor.stats),
                *_workers(monitor, status),
                *_models(monitor),
                *_as_tensorflow_serving(monitor.stats),
                *(() if monitor.journal is None else _journal(monitor.journal.totals, status)),
            ]

    def collect(self) -> Iterable[Metric]:
        return self._metrics


def _coordinator(monitor: Monitor, status: Status) -> Iterator[Metric]:
    yield _labelled("fnmesh_info", "The coordinator's version.", "version", {status.version: 1})
    leads = monitor.is_ready and monitor.leadership.is_certain
    yield _single("fnmesh_leader", "Whether it is ready, and holds the lease if there is one.", leads)
    can_take_over = status.standing_by and not monitor.leadership.is_database_away
    yield _single("fnmesh_standby", "Whether it stands by, and can reach the database.", can_take_over)
    yield _single("fnmesh_epoch", "Its number among the leaders of its database, or 0.", status.epoch)
    yield from ProcessCollector(namespace="fnmesh", registry=None).collect()


def _mesh(status: Status) -> Iterator[Metric]:
    yield _single("fnmesh_calls_in_progress", "Calls that are queued or running.", status.calls_in_progress)
    held = {"function": status.functions, "model": status.models, "variable": status.variables}
    yield _labelled("fnmesh_objects", "What the namespaces hold.", "kind", held)
    yield _single("fnmesh_lost_objects", "Variables and models that died with a worker.", status.lost)


def _calls(stats: CallStats) -> Iterator[Metric]:
    calls = CounterMetricFamily("fnmesh_calls_total", "Calls that have ended.", labels=["kind", "code"])
    for kind, codes in stats.calls.items():
        for code, count in codes.items():
            calls.add_metric([kind, code], count)
    yield calls
    yield _histograms("fnmesh_call_seconds", "From a call's arrival to its answer.", "kind", stats.latency)
    yield _histograms("fnmesh_call_phase_seconds", "The time in each phase of a call.", "phase", stats.phases)
    yield HistogramMetricFamily(
        "fnmesh_step_staleness",
        "For each asynchronous step, the steps that were still to commit when it read its weights.",
        buckets=stats.staleness.buckets(),
        sum_value=stats.staleness.total,
    )
    moved = {"arguments": stats.argument_bytes, "results": stats.result_bytes}
    yield _labelled("fnmesh_call_bytes_total", "Tensors that calls took and gave.", "direction", moved)


def _workers(monitor: Monitor, status: Status) -> Iterator[Metric]:
    states = {state: sum(worker.state == state for worker in status.workers) for state in WORKER_STATES}
    yield _labelled("fnmesh_workers", "Workers in each state.", "state", states)
    up = {worker.name: worker.state in ("up", "draining") for worker in status.workers}
    yield _labelled("fnmesh_worker_up", "Whether the worker can run calls.", "worker", up)
    described = {worker.name: worker for worker in status.workers}
    reported = {name: worker.counters for name, worker in monitor.membership.workers.items()}
    for name, source, field, meaning in (
        ("restarts_total", described, "restarts", "Times that it joined again."),
        ("memory_used_bytes", described, "memory_used", "Its variables and tables."),
        ("memory_limit_bytes", described, "memory_limit", "Its --memory, or 0 for none."),
        ("resident_bytes", described, "resident_bytes", "The resident memory of its process."),
        ("gpu_bytes", described, "gpu_bytes", "Memory in use on its GPUs."),
        ("compiles_total", reported, "compiles", "Compilations by XLA."),
        ("cached_compiles_total", reported, "compiles_from_disk", "Those that the cache on disk answered."),
        ("compile_seconds_total", reported, "compile_seconds", "Time spent compiling."),
        ("sessions_total", reported, "sessions", "Sessions that ONNX Runtime has built."),
        ("sent_bytes_total", reported, "sent_bytes", "Tensors that it sent to other workers."),
    ):
        values = {worker: getattr(message, field) for worker, message in source.items()}
        yield _labelled(f"fnmesh_worker_{name}", meaning, "worker", values)
    recompiles = CounterMetricFamily(
        "fnmesh_worker_recompiles_total",
        "Compilations of pieces that keep compiling, by what varies.",
        labels=["worker", "dimension"],
    )
    for worker, counters in reported.items():
        for dimension, count in counters.recompiles.items():
            recompiles.add_metric([worker, dimension], count)
    yield recompiles


def _models(monitor: Monitor) -> Iterator[Metric]:
    replicas = GaugeMetricFamily(
        "fnmesh_model_replicas",
        "Replicas of a loaded version that can take calls.",
        labels=[*_MODEL, "version"],
    )
    for model in monitor.catalog.models():
        replicas.add_metric(
            [model.namespace, model.name, str(model.version)], len(monitor.replicas.usable(model))
        )
    failed = GaugeMetricFamily(
        "fnmesh_model_failed_versions", "Versions above those in service that did not load.", labels=_MODEL
    )
    for watch in monitor.catalog.watches():
        name = [watch.namespace, watch.config.name]
        failed.add_metric(name, len(monitor.routes.failures(*name)))
    requests = CounterMetricFamily(
        "fnmesh_model_requests_total", "Requests that have ended.", labels=[*_MODEL, "code"]
    )
    latency = HistogramMetricFamily(
        "fnmesh_model_request_seconds",
        "From a request's arrival to its answer.",
        labels=[*_MODEL, "api", "entrypoint"],
    )
    batches = HistogramMetricFamily("fnmesh_model_batch_rows", "The rows of each batch.", labels=_MODEL)
    for key, stats in monitor.stats.models.all().items():
        for code, count in stats.requests.items():
            requests.add_metric([*key, code], count)
        for way, histogram in stats.latency.items():
            latency.add_metric([*key, *way], histogram.buckets(), histogram.total)
        batches.add_metric(key, stats.batch_rows.buckets(), stats.batch_rows.total)
    yield from (replicas, failed, requests, latency, batches)


def _as_tensorflow_serving(stats: CallStats) -> Iterator[Metric]:
    """Yields the two metrics that its users' dashboards rest on, for the namespace that its clients reach."""
    # Its counter's name has no `_total`, which Prometheus's library would add to a counter's.
    requests = GaugeMetricFamily(
        ":tensorflow:serving:request_count", "Requests that have ended.", labels=["model_name", "status"]
    )
    latency = HistogramMetricFamily(
        ":tensorflow:serving:request_latency",
        "The same, in microseconds.",
        labels=["model_name", "API", "entrypoint"],
    )
    for (namespace, name), own in stats.models.all().items():
        if namespace == DEFAULT_NAMESPACE:
            for code, count in own.requests.items():
                requests.add_metric([name, code], count)
            for (api, entrypoint), histogram in own.latency.items():
                way = [api.lower() if entrypoint == "REST" else api, entrypoint]
                latency.add_metric([name, *way], histogram.buckets(1e6), histogram.total * 1e6)
    yield from (requests, latency)


def _journal(totals: Totals, status: Status) -> Iterator[Metric]:
    yield _single("fnmesh_journal_size_bytes", "The journal's files.", status.journal_bytes)
    yield _single("fnmesh_journal_syncs_total", "Synced writes.", totals.syncs)
    yield _single("fnmesh_journal_sync_seconds_total", "Time spent on those.", totals.seconds)
    yield _single("fnmesh_journal_written_bytes_total", "The records in those.", totals.bytes)
    yield _single("fnmesh_journal_refusals_total", "Changes that the disk had no room for.", totals.refusals)


def _kind(name: str) -> type[CounterMetricFamily | GaugeMetricFamily]:
    return CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily


def _single(name: str, meaning: str, value: float) -> Metric:
    return _kind(name)(name, meaning, value)


def _labelled(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = _kind(name)(name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _histograms(name: str, meaning: str, label: str, histograms: Mapping[str, Histogram]) -> Metric:
    family = HistogramMetricFamily(name, meaning, labels=[label])
    for key, histogram in histograms.items():
        family.add_metric([key], histogram.buckets(), histogram.total)
    return family
