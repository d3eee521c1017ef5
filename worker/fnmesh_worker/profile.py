"""How one attempt spent its time on this worker, for a caller who asked."""

import threading
import time
from collections import Counter

from fnmesh_graph import ops
from fnmesh_graph.graph import Graph
from fnmesh_protos.v1.link_pb2 import Spans

# Of each category. A loop that spans devices may take a million steps.
MAX_SPANS = 2000
_NAMED_OPS = 3


class Profile:
    """Spans past the limit are added up into one for each category and device, so the totals stay true."""

    def __init__(self, attempt: int) -> None:
        self._attempt = attempt
        self._began = time.perf_counter()
        self._lock = threading.Lock()
        self._spans: list[Spans.Span] = []
        self._counts: Counter[str] = Counter()
        self._backoff: dict[tuple[str, str], tuple[int, Spans.Span]] = {}

    def add(self, category: str, name: str, began: float, device: str = "", size: int = 0) -> None:
        """Records a span that ends now. `began` is from `time.perf_counter`."""
        span = Spans.Span(
            name=name,
            category=category,
            start_seconds=began - self._began,
            seconds=time.perf_counter() - began,
            device=device,
            bytes=size,
        )
        with self._lock:
            self._counts[category] += 1
            if self._counts[category] <= MAX_SPANS:
                self._spans.append(span)
                return
            count, total = self._backoff.get((category, device), (0, span))
            if count:
                total.seconds += span.seconds
                total.bytes += span.bytes
            total.name = f"{count + 1:,} more, added up"
            self._backoff[category, device] = count + 1, total

    def spans(self) -> Spans:
        with self._lock:
            return Spans(
                attempt=self._attempt, spans=[*self._spans, *(total for _, total in self._backoff.values())]
            )


def summary(graph: Graph) -> str:
    """Names a graph by its size and its chief ops: `212 nodes: Conv2D, MatMul, Relu, ...`."""
    counts = Counter(node.op for node in graph.walk())
    chief = [op for op in counts if op not in ops.FREE] or list(counts)
    chief.sort(key=lambda op: (op not in ops.CONTRACTIONS and "Conv" not in op, -counts[op]))
    names = [op.lstrip("_") for op in chief[:_NAMED_OPS]] + ["..."] * (len(chief) > _NAMED_OPS)
    return f"{counts.total():,} node{'s' * (counts.total() != 1)}: {', '.join(names)}"
