"""Turns a Python function into a FunctionDef by running it on symbols. See `docs/writing-functions.md`."""

from fnmesh.tracing.control import cond, while_loop
from fnmesh.tracing.functions import Trace, TracedFunction, trace
from fnmesh.tracing.scope import device, is_tracing
from fnmesh.tracing.symbols import Symbol, VariableOps, op

__all__ = [
    "Symbol",
    "Trace",
    "TracedFunction",
    "VariableOps",
    "cond",
    "device",
    "is_tracing",
    "op",
    "trace",
    "while_loop",
]
