"""Copies a mesh's state, for `fnmesh copy-state`. The arguments are the source and the destination."""

import signal
import sys

from fnmesh_protos.errors import Error
from fnmesh_storage.journal.copying import copy_state

signal.signal(signal.SIGINT, signal.SIG_DFL)  # a copy that is cut short has written nothing
try:
    print(copy_state(*sys.argv[1:]))
except Error as error:
    sys.exit(f"error ({error.code.name}): {error}")
