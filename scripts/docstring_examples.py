"""Runs the examples in TensorFlow's docstrings, and replays the ops that they run on our kernels.

An example is one docstring. It passes if every stateless op on plain tensors gives TensorFlow's result
on each backend that the op has. Usage: python -m scripts.docstring_examples
"""

import contextlib
import doctest
import inspect
import io
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from fnmesh_graph import signatures
from fnmesh_worker.kernels.registry import KERNELS
from tests.kernels import oracle

MODULES = [
    tf, tf.bitwise, tf.debugging, tf.image, tf.io, tf.linalg, tf.lookup, tf.math, tf.math.special, tf.nn,
    tf.quantization, tf.ragged, tf.random, tf.sets, tf.signal, tf.sparse, tf.strings,
    tf.RaggedTensor, tf.SparseTensor, tf.Tensor, tf.Variable,
]  # fmt: skip
# Examples that reach outside the process, or change how later ones would run.
UNSUITABLE = re.compile(
    r"http|file|open\(|path|tmp|save|load|tf\.data|distribute|tf\.config|summary|"
    r"enable_|disable_|set_log|os\.|subprocess|socket",
    re.IGNORECASE,
)


def examples() -> Iterator[tuple[str, list[str]]]:
    seen = set()
    for module in MODULES:
        for name, value in vars(module).items():
            text = None if name.startswith("_") or inspect.ismodule(value) else inspect.getdoc(value)
            if not text or text in seen:
                continue
            seen.add(text)
            with contextlib.suppress(ValueError):
                lines = [example.source for example in doctest.DocTestParser().get_examples(text)]
                if lines and not UNSUITABLE.search("".join(lines)):
                    yield f"{module.__name__.removeprefix('tensorflow._api.v2.')}.{name}", lines


def pixels(outputs: list[Any]) -> list[Any]:
    """One image has many PNG encodings."""
    return [tf.io.decode_png(png) for png in outputs[0].flat]


def as_case(op: str, inputs: Any, flat_attrs: Any) -> oracle.Case | None:
    if not signatures.is_op(op) or (signature := signatures.signature(op)).is_stateful:
        return None
    attrs = dict(zip(flat_attrs[::2], flat_attrs[1::2]))
    remaining = (np.asarray(t.numpy(), object if t.dtype == tf.string else None) for t in inputs)
    grouped = [
        [next(remaining) for _ in range(attrs.get(arg.number_attr, len(attrs.get(arg.type_list_attr, ()))))]
        if signatures.is_list(arg)
        else next(remaining)
        for arg in signature.input_arg
    ]
    settable = inspect.signature(getattr(tf.raw_ops, op)).parameters
    given = {name: value for name, value in attrs.items() if name in settable and value is not None}
    for attr in signature.attr:
        if attr.type == "shape" and attr.name in given:
            given[attr.name] = [-1 if size is None else size for size in given[attr.name]]
    return oracle.Case(
        op, grouped, given, tolerance=None, skip={}, view=pixels if op == "EncodePng" else None
    )


def record(lines: list[str]) -> list[oracle.Case]:
    runs = []

    def note(op: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> None:
        if graph is None and not {t.dtype for t in (*inputs, *outputs)} & {tf.resource, tf.variant}:
            runs.append((op, inputs, attrs))

    names = {"tf": tf, "np": np}
    op_callbacks.add_op_callback(note)
    for line in lines:
        # Many examples show an error on purpose.
        with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
            exec(line, names)
    op_callbacks.remove_op_callback(note)
    return [case for run in runs if (case := as_case(*run))]


def fault(case: oracle.Case) -> str:
    if case.op not in KERNELS:
        return f"{case.op}: no kernel"
    try:
        oracle.check(case)
    except Exception as error:
        return f"{case.op}: {' '.join(str(error).split())[:200]}"
    return ""


def main() -> None:
    outcomes = []
    faults: dict[str, str] = {}
    for name, lines in examples():
        cases = {repr(case): case for case in record(lines)}
        faults.update((key, fault(case)) for key, case in cases.items() if key not in faults)
        if found := sorted({faults[key] for key in cases} - {""}):
            print(f"FAIL {name}", *found, sep="\n    ", flush=True)
        if cases:
            outcomes.append(not found)
    print(f"{sum(outcomes)} of {len(outcomes)} examples pass, from {len(faults)} distinct runs of ops")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
