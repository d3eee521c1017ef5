"""Sets up the process of a coordinator, a worker or a front end."""

import ctypes
import gc
import os
import signal
import sys

from fnmesh_protos import buffers

# With Python's 700, planning a large graph spends a sixth of its time on collections that find nothing.
_NEW_OBJECTS_PER_COLLECTION = 20_000
# While a thread plans or lowers a graph, every call waits this long for the interpreter, many times over.
_SWITCH_SECONDS = 0.0002
_PR_SET_PDEATHSIG = 1


def end_with(parent: int) -> None:
    """Has the system kill this process when its parent ends, which a frozen one would not notice itself."""
    if parent and (prctl := getattr(ctypes.CDLL(None), "prctl", None)):
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:  # it died while this process was starting
            os._exit(1)


def tune_process() -> None:
    """Tunes the process for serving. Call it after the imports, whose objects are then never collected."""
    buffers.keep_freed_memory()
    gc.freeze()
    gc.set_threshold(_NEW_OBJECTS_PER_COLLECTION)
    sys.setswitchinterval(_SWITCH_SECONDS)
