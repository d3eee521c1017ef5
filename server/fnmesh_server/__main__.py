"""Starts a coordinator. The one argument is its `ServerSettings` as JSON."""

import signal
import sys

signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during the imports would print a traceback

from fnmesh_protos.settings import ServerSettings
from fnmesh_server.process import main

main(ServerSettings.from_json(sys.argv[1]))
