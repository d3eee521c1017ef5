"""Starts a worker. The one argument is its `WorkerSettings` as JSON."""

import os
import signal
import sys

# These are read on import. NumPy gets only small products, and its idle threads would spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# XLA raises the errors that matter. On Intel processors it logs a false one for all code read from disk.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during the imports would print a traceback

from fnmesh_protos.settings import WorkerSettings
from fnmesh_worker import denormals
from fnmesh_worker.process import main

with denormals.flushed():
    main(WorkerSettings.from_json(sys.argv[1]))
