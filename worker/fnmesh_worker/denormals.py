"""Has a thread take denormal floats for zero, as TensorFlow and XLA do. NumPy would keep them."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

import numpy as np

# For each processor, a word of the C library's `fenv_t`, and the bits in it that flush.
_CONTROLS = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}
_SMALLEST = np.array(1, np.uint32).view(np.float32)


@contextlib.contextmanager
def flushed() -> Iterator[None]:
    """Flushes denormals on this thread during the block, and on the threads that it starts."""
    library, before = ctypes.CDLL(None), (ctypes.c_uint32 * 8)()
    library.fegetenv(before)
    during = type(before)(*before)
    word, bits = _CONTROLS.get(platform.machine(), (0, 0))
    during[word] |= bits
    library.fesetenv(during)
    try:
        yield
    finally:
        library.fesetenv(before)


def are_flushed() -> bool:
    return not _SMALLEST > 0
