"""Starts a front end. The one argument is its `FrontEndSettings` as JSON."""

import signal
import sys

signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during the imports would print a traceback

from fnmesh_protos.settings import FrontEndSettings
from fnmesh_server.front_end.process import main

main(FrontEndSettings.from_json(sys.argv[1]))
