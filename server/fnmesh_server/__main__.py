"""Starts a coordinator. The one argument is its `ServerSettings` as JSON."""

import os
import sys

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # read on import

from fnmesh_protos.settings import ServerSettings
from fnmesh_server.process import main

main(ServerSettings.from_json(sys.argv[1]))
