"""A plugin that counts the arrays which a worker moves to, from and between its devices.

JAX logs each array that it puts on a device. It does not log one that NumPy views on a virtual GPU, so the
ways to an array's contents are watched instead.
"""

import json
import os
import tempfile

from fnmesh_graph import plugins

plugins.declare_op("TestTransfers", 'output_arg { name: "report" type: DT_STRING } is_stateful: true')


@plugins.on_worker
def define_kernels():
    import jax
    import numpy as np
    from jax._src.array import ArrayImpl

    from fnmesh_worker import devices
    from fnmesh_worker.kernels.registry import host_kernel

    # JAX keeps an array's copy on the host, so each counts once.
    downloaded = {}

    def watched(convert):
        def watch(value, *args, **kwargs):
            if not isinstance(value, jax.core.Tracer) and devices.on_gpu(value):
                downloaded[id(value)] = value
            return convert(value, *args, **kwargs)

        return watch

    np.asarray, np.array = watched(np.asarray), watched(np.array)
    ArrayImpl._value = property(watched(ArrayImpl._value.fget))

    log, path = tempfile.mkstemp()
    unread, stderr = os.fdopen(os.open(path, os.O_RDONLY)), os.fdopen(os.dup(2), "w", buffering=1)
    os.remove(path)
    os.dup2(log, 2)
    jax.config.update("jax_transfer_guard", "log_explicit")

    @host_kernel("TestTransfers")
    def transfers():
        """Reports those since the last report."""
        lines = unread.readlines()
        stderr.writelines(line for line in lines if " transfer: " not in line)
        report = {
            "uploads": sum("host-to-device transfer" in line for line in lines),
            "between_devices": sum("device-to-device transfer" in line for line in lines),
            "downloads": sorted(array.nbytes for array in downloaded.values()),
        }
        downloaded.clear()
        return json.dumps(report).encode()
