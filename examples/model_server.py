"""Serves an exported model with `fnmesh model-server`, and asks it over REST as any client could."""

import json
import socket
import subprocess
import sys
import time
import urllib.request

import numpy as np


def predict(base_path, inputs):
    """Returns the answer of the newest version under `base_path`, from a server that runs just for this."""
    with socket.create_server(("127.0.0.1", 0)) as grpc, socket.create_server(("127.0.0.1", 0)) as rest:
        grpc_port, rest_port = grpc.getsockname()[1], rest.getsockname()[1]
    command = [sys.executable, "-m", "fnmesh", "model-server", f"--model_base_path={base_path}"]
    server = subprocess.Popen([*command, f"--port={grpc_port}", f"--rest_api_port={rest_port}"])
    url = f"http://127.0.0.1:{rest_port}/v1/models/default:predict"
    body = json.dumps({"inputs": inputs}, default=np.ndarray.tolist).encode()
    try:
        while server.poll() is None:
            try:
                with urllib.request.urlopen(url, body) as response:
                    return np.array(json.load(response)["outputs"])
            except urllib.error.HTTPError:
                raise
            except urllib.error.URLError:  # it opens its ports once the model is loaded
                time.sleep(0.2)
        raise SystemExit("fnmesh model-server has ended")
    finally:
        server.terminate()
        server.wait()
