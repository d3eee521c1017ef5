"""Runs the StableHLO modules that JAX exports.

MLIR and XLA may crash on a malformed module. So a child process (`sandbox.py`, `__main__.py`) parses it,
checks it, fixes its shapes (`specializing.py`) and compiles it once. Only what that process writes back
becomes part of the worker's own compiled code (`calling.py`).
"""
