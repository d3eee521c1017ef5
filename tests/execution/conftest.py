import collections

import pytest

from fnmesh_worker.counters import TOTALS
from fnmesh_worker.execution import compiled
from fnmesh_worker.execution.onnx_piece import OnnxPiece
from fnmesh_worker.onnx import runtime


class Engines:
    """What the engines of this process have done during a test."""

    def __init__(self):
        self.models = []  # each that ONNX Runtime was given, also those that only work out sizes
        self.sessions = self.compiles = self.loop_compiles = self.failed_runs = 0
        self.refusals = {}

    @property
    def onnx_ops(self):
        def walk(graph):
            for node in graph.node:
                yield node.op_type
                for attribute in node.attribute:
                    yield from walk(attribute.g)

        return collections.Counter(op for model in self.models for op in walk(model.message.graph))

    def assert_one_session(self):
        """The whole function became one session, and nothing fell back to the kernels or to XLA."""
        assert (self.refusals, self.sessions, self.failed_runs, self.compiles) == ({}, 1, 0, 0)


@pytest.fixture
def engines(monkeypatch):
    seen = Engines()
    make, run, build, compile = (
        runtime.Session.__init__,
        runtime.Session.run,
        OnnxPiece.__init__,
        compiled._compile,
    )

    def making(self, model, *options, **named):
        make(self, model, *options, **named)
        seen.models.append(model)

    def running(self, *args):
        try:
            return run(self, *args)
        except runtime.RunError:
            seen.failed_runs += 1
            raise

    def building(self, graph, without):
        build(self, graph, lambda refusals: seen.refusals.update(refusals) or without(refusals))

    def compiling(*args):
        seen.compiles += 1
        seen.loop_compiles += args[0].__name__ == "burst"
        return compile(*args)

    monkeypatch.setattr(runtime.Session, "__init__", making)
    monkeypatch.setattr(runtime.Session, "run", running)
    monkeypatch.setattr(OnnxPiece, "__init__", building)
    monkeypatch.setattr(TOTALS, "count_session", lambda: setattr(seen, "sessions", seen.sessions + 1))
    monkeypatch.setattr(compiled, "_compile", compiling)
    return seen
