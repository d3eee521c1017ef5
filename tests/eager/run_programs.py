"""Runs programs against the cluster in TF_CONFIG, and prints a line of JSON for each.

The arguments are their names, or else `quick` or `long`.
"""

import faulthandler
import json
import os
import sys
import time
import traceback

# The client needs no fnmesh, so any import of it fails.
sys.modules.update(dict.fromkeys(["fnmesh", "fnmesh_protos", "fnmesh_graph", "fnmesh_server"]))

import tensorflow as tf  # noqa: E402

from tests.eager.programs import client_side, clusters, control_flow, failures, functions, training, values  # noqa: E402, F401
from tests.eager.programs.support import LONG, PROGRAMS  # noqa: E402

GROUPS = {"quick": [name for name in PROGRAMS if name not in LONG], "long": sorted(LONG)}


def on(task):
    return tf.device(f"/job:worker/replica:0/task:{task}/device:CPU:0")


tf.config.experimental_connect_to_cluster(
    tf.train.ClusterSpec(json.loads(os.environ["TF_CONFIG"])["cluster"])
)
for name in [name for given in sys.argv[1:] for name in GROUPS.get(given, [given])]:
    faulthandler.dump_traceback_later(120, exit=True)
    failure, began = "", time.perf_counter()
    try:
        PROGRAMS[name](on)
    except BaseException:
        failure = traceback.format_exc()
    print(json.dumps({"name": name, "failure": failure, "seconds": time.perf_counter() - began}), flush=True)
