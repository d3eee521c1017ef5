"""A plugin whose workers treat every device as a GPU, and also compile each piece for an H100.

The CPU still computes the results. Each compilation adds a line of JSON to the file that REPORT names.
"""

import json
import os

from fnmesh_graph import plugins

REPORT = "FNMESH_H100_REPORT"
# The published figures of the H100 SXM, in the form in which XLA describes a device.
_TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 85899345920 memory_bandwidth: 3350000000000
}
"""


@plugins.on_worker
def compile_twice():
    import jax
    from jax.experimental import topologies

    from fnmesh_worker import devices
    from fnmesh_worker.execution import compiled

    devices._gpus.update(jax.devices())
    devices._with_tf32.update(jax.devices())
    (h100,) = topologies.get_topology_desc("h100", "cuda", target_config=_TARGET, topology="1x1x1").devices
    on_h100, compile_here = jax.sharding.SingleDeviceSharding(h100), compiled._compile

    def compile_both(function, outlines):
        executable = compile_here(function, outlines)
        if devices.DEVICE.get().is_gpu:
            error = ""
            try:
                placed = jax.jit(function, in_shardings=on_h100, out_shardings=on_h100)
                placed.lower(*outlines).compile()
            except Exception as exception:
                error = f"{type(exception).__name__}: {' '.join(str(exception).split())[:300]}"
            with open(os.environ[REPORT], "a") as report:
                print(json.dumps(error), file=report)
        return executable

    compiled._compile = compile_both
