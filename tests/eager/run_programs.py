"""Runs the named programs against the cluster in TF_CONFIG, and prints a line of JSON for each."""

import faulthandler
import json
import sys
import time
import traceback

# The client needs no fnmesh, so any import of it fails.
sys.modules.update(
    dict.fromkeys(["fnmesh", "fnmesh_protos", "fnmesh_graph", "fnmesh_server", "fnmesh_worker"])
)

import tensorflow as tf  # noqa: E402

from tests.eager.programs import PROGRAMS  # noqa: E402


def on(task):
    return tf.device(f"/job:worker/replica:0/task:{task}/device:CPU:0")


tf.config.experimental_connect_to_cluster(
    tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec()
)
for name in sys.argv[1:] or PROGRAMS:
    faulthandler.dump_traceback_later(90, exit=True)
    failure, began = "", time.perf_counter()
    try:
        PROGRAMS[name](on)
    except BaseException:
        failure = traceback.format_exc()
    print(json.dumps({"name": name, "failure": failure, "seconds": time.perf_counter() - began}), flush=True)
