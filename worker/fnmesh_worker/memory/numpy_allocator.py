"""Has NumPy ask the budget before it allocates an array, through its C interface for memory handlers.

The handler only asks. NumPy's own functions still allocate and free, so freeing never runs Python code.
"""

import ctypes
import functools
from ctypes import PYFUNCTYPE, c_char_p, c_size_t, c_void_p, py_object
from typing import Any

from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from fnmesh_worker.memory import budget

# The positions of PyDataMem_SetHandler and PyDataMem_GetHandler in NumPy's table, which never change.
_SET_HANDLER, _GET_HANDLER = 304, 305
_CAPSULE_NAME = b"mem_handler"

_Malloc = PYFUNCTYPE(c_void_p, c_void_p, c_size_t)
_Calloc = PYFUNCTYPE(c_void_p, c_void_p, c_size_t, c_size_t)
_Realloc = PYFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t)
_open_capsule = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_new_capsule = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_table = ctypes.cast(_open_capsule(_multiarray_umath._ARRAY_API, None), ctypes.POINTER(c_void_p))


class _Handler(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", c_void_p),
        ("malloc", _Malloc),
        ("calloc", _Calloc),
        ("realloc", _Realloc),
        ("free", c_void_p),
    )


def _is_granted(size: int) -> bool:
    try:
        budget.reserve(size)
    except Exception:  # nothing can be raised through C. NumPy raises MemoryError instead.
        return False
    return True


def _make_handler() -> _Handler:
    default = _Handler.from_address(
        _open_capsule(PYFUNCTYPE(py_object)(_table[_GET_HANDLER])(), _CAPSULE_NAME)
    )
    malloc, calloc, realloc = default.malloc, default.calloc, default.realloc
    return _Handler(
        b"fnmesh",
        1,
        default.context,
        _Malloc(lambda context, size: malloc(context, size) if _is_granted(size) else None),
        _Calloc(
            lambda context, count, size: calloc(context, count, size) if _is_granted(count * size) else None
        ),
        _Realloc(lambda context, old, size: realloc(context, old, size) if _is_granted(size) else None),
        default.free,
    )


# Arrays point to it for as long as they live.
_HANDLER = _make_handler()


@functools.cache
def _capsule() -> Any:
    return _new_capsule(ctypes.addressof(_HANDLER), _CAPSULE_NAME, None)


def install() -> None:
    """Applies the handler to the arrays that the calling thread makes from now on."""
    PYFUNCTYPE(py_object, py_object)(_table[_SET_HANDLER])(_capsule())
