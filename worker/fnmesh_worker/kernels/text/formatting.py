"""Turning tensors into text."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from fnmesh_graph.attrs import as_bytes
from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import STRING, DType
from fnmesh_protos.errors import invalid, unimplemented
from fnmesh_protos.tensors import Tensor, strings
from fnmesh_worker.kernels.checks import require
from fnmesh_worker.kernels.registry import host_kernel
from fnmesh_worker.kernels.text import string_arrays
from fnmesh_worker.values.opaque import Opaque

_FILLS = ("", " ", "+", "-", "0", "#")
_NEEDS_ESCAPE = re.compile(rb"""[\x00-\x1f\x7f"'\\]""")
_ESCAPES = {b"\n": rb"\n", b"\r": rb"\r", b"\t": rb"\t", b'"': rb"\"", b"'": rb"\'", b"\\": rb"\\"}


@host_kernel("AsString")
def as_string(
    x: Tensor, *, precision: int, scientific: bool, shortest: bool, width: int, fill: str
) -> Tensor:
    _refuse_opaque(x)
    require(fill in _FILLS, f"fill is {fill!r}; use one of {_FILLS}")
    require(not (scientific and shortest), "scientific and shortest are both set; choose one")
    if x.dtype.kind in "biu" and (scientific or shortest or precision >= 0):
        raise invalid(f"precision, scientific and shortest do not apply to {x.dtype}; cast it to a float")
    string_arrays.require_room(max(width, precision) * x.size, "the padded strings")
    if x.dtype.kind == "b":
        return string_arrays.each(lambda item: b"true" if item else b"false", x)
    if x.dtype == STRING and width <= 0:
        return x
    if x.dtype.kind == "u" and fill in ("+", " "):
        fill = ""
    size = f"{width if width > 0 else ''}{f'.{precision}' if precision >= 0 else ''}"
    if x.dtype == STRING:
        return string_arrays.each(f"%{fill}{size}s".encode().__mod__, x)
    if x.dtype.kind in "iu":
        # One long format takes half as long as one for each number.
        listed = f"%{fill}{size}d,".encode() * x.size % tuple(x.ravel().tolist())
        return strings(listed.split(b",")[:-1], x.shape)
    pattern = f"%{fill}{size}{'g' if shortest else 'e' if scientific else 'f'}".encode()

    def real(number: float) -> bytes:
        if math.isfinite(number):
            return pattern % number
        # Python would pad these with zeros, and drop the sign of a NaN.
        word = _not_finite(number, fill if fill in ("+", " ") else "")
        return word.ljust(width) if fill == "-" else word.rjust(width)

    if x.dtype.kind == "c":
        return string_arrays.each(lambda item: b"(%s,%s)" % (real(item.real), real(item.imag)), x)
    return string_arrays.each(real, x.astype(np.float64))


def _not_finite(number: float, plus: str = "") -> bytes:
    return f"{'-' if math.copysign(1, number) < 0 else plus}{abs(number)}".encode()


def _refuse_opaque(value: Any) -> None:
    if isinstance(value, Opaque):
        raise unimplemented(f"a {value.kind} cannot be written as text; take a tensor out of it first")


@host_kernel("StringFormat")
def string_format(inputs: list[Tensor], *, template: str, placeholder: str, summarize: int) -> bytes:
    first, *pieces = as_bytes(template).split(as_bytes(placeholder))
    if len(pieces) != len(inputs):
        raise invalid(f"the template has {len(pieces)} placeholders for {len(inputs)} inputs; give one each")
    return first + b"".join(summary(x, summarize) + piece for x, piece in zip(inputs, pieces))


def summary(x: Tensor, edge_items: int) -> bytes:
    """Formats a tensor as `tf.print` shows it, with `edge_items` at each end of an axis, or all if
    negative.
    """
    _refuse_opaque(x)
    edge = x.size if edge_items < 0 else min(edge_items, x.size)
    if x.dtype.kind == "c":
        marks = b" ".join([b"?"] * edge) + b"..." * (edge < x.size)
        return b"[%s]" % marks if x.ndim else marks
    if not x.ndim and not edge:
        return b"..."
    write = _writer(x.dtype)

    def block(part: Tensor) -> bytes:
        if not part.ndim:
            return write(part.item())
        gap = b" " if part.ndim == 1 else b"\n" * (part.ndim - 1) + b" " * (x.ndim - part.ndim + 1)
        if len(part) <= 2 * edge:
            return b"[%s]" % gap.join(block(part[at, ...]) for at in range(len(part)))
        head = gap.join(block(part[at, ...]) for at in range(edge))
        tail = [block(part[at, ...]) for at in range(-edge, 0)]
        return b"[%s]" % gap.join([head, b"...", *tail])

    return block(x)


def _writer(dtype: DType) -> Callable[[Any], bytes]:
    if dtype == STRING:
        return _quoted
    if not dtypes.is_float(dtype):
        return b"%d".__mod__
    carrier, short, exact = (
        (float, b"%.15g", b"%.17g") if dtype.itemsize == 8 else (np.float32, b"%g", b"%.9g")
    )

    def write(number: float) -> bytes:
        if not math.isfinite(number):
            return _not_finite(number)
        return (short if carrier(float(short % number)) == number else exact) % number

    return write


def _quoted(item: bytes) -> bytes:
    return b'"%s"' % _NEEDS_ESCAPE.sub(lambda found: _ESCAPES.get(found[0], rb"\%03o" % found[0][0]), item)
