"""Times loading a large checkpoint, beside reading its bytes and sending them to the workers.

Usage: python benchmarks/loading.py [--mebibytes 2048] [--variables 16] [--repeats 3]
TensorFlow builds the model's graph. The exit status is 1 if loading takes more than twice as long.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import fnmesh
from fnmesh_protos.tf.saved_model_pb2 import SavedModel
from fnmesh_storage.bundle import write_bundle
from fnmesh_storage.files import open_folder

COLUMNS = 256
MAX_RATIO = 2


def write_model(folder: Path, names: list[str], rows: int) -> None:
    """Sums one row of each table. The values never pass through TensorFlow."""
    import tensorflow as tf

    v1 = tf.compat.v1
    with tf.Graph().as_default():
        ids = v1.placeholder(tf.int32, [None])
        tables = [v1.get_variable(name, [rows, COLUMNS], use_resource=True) for name in names]
        total = tf.add_n([tf.gather(table, ids) for table in tables])
        graph = v1.train.Saver().export_meta_graph()
        signature = v1.saved_model.predict_signature_def({"ids": ids}, {"total": total})
    graph.meta_info_def.tags.append("serve")
    graph.signature_def["serving_default"].CopyFrom(signature)
    model = SavedModel()
    model.meta_graphs.add().ParseFromString(graph.SerializeToString())
    (folder / "saved_model.pb").write_bytes(model.SerializeToString())
    with write_bundle(open_folder(folder), "variables/variables") as writer:
        for name in names:
            writer.add(name, np.broadcast_to(np.float32(1), (rows, COLUMNS)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mebibytes", type=int, default=2048)
    parser.add_argument("--variables", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    names = [f"table{i}" for i in range(options.variables)]
    rows = (options.mebibytes << 20) // (len(names) * COLUMNS * 4)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_model(folder, names, rows)
        with fnmesh.local(workers=2) as mesh:

            def read_and_send() -> None:
                with (folder / "variables/variables.data-00000-of-00001").open("rb") as data:
                    for name in names:
                        mesh.variable(name, np.fromfile(data, np.float32, rows * COLUMNS).reshape(rows, -1))

            ways: dict[str, Callable[[], object]] = {
                "read and send": read_and_send,
                "mesh.load": lambda: mesh.load(folder, name="tables"),
                "mesh.restore": lambda: mesh.restore(folder / "variables/variables"),
            }
            seconds: dict[str, list[float]] = {way: [] for way in ways}
            for _ in range(options.repeats):
                for way, run in ways.items():
                    start = time.perf_counter()
                    run()
                    seconds[way].append(time.perf_counter() - start)
                    held = sum(worker.memory_used for worker in mesh.workers())
                    assert held == len(names) * rows * COLUMNS * 4
                    for model in mesh.models.values():
                        total = model.signatures["serving_default"](ids=[0, rows - 1])["total"]
                        assert (total == len(names)).all()
                        model.unload()
                    for variable in mesh.variables.values():
                        variable.delete()
    medians = {way: statistics.median(times) for way, times in seconds.items()}
    baseline = medians["read and send"]
    print(f"{options.mebibytes:,} MiB in {len(names)} variables, median of {options.repeats}")
    for way, median in medians.items():
        print(f"{way:<14}{median:7.2f} s{median / baseline:7.2f}x")
    return int(max(medians.values()) > MAX_RATIO * baseline)


if __name__ == "__main__":
    sys.exit(main())
