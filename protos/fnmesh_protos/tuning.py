"""Sets up the interpreter of a coordinator or a worker."""

import gc
import sys

from fnmesh_protos import buffers

# With Python's 700, planning a large graph spends a sixth of its time on collections that find nothing.
_NEW_OBJECTS_PER_COLLECTION = 20_000
# While a thread plans or lowers a graph, every call waits this long for the interpreter, many times over.
_SWITCH_SECONDS = 0.0002


def tune_process() -> None:
    """Tunes the process for serving. Call it after the imports, whose objects are then never collected."""
    buffers.keep_freed_memory()
    gc.freeze()
    gc.set_threshold(_NEW_OBJECTS_PER_COLLECTION)
    sys.setswitchinterval(_SWITCH_SECONDS)
