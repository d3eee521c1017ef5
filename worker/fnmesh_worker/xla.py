"""Sets JAX up as kernels expect it. Import this before computing anything."""

import os

import jax

from fnmesh_protos import machine

_FLAGS = {
    # YNNPACK shares out a convolution by blocks of 64 output channels, and leaves cores idle. Eigen does not.
    "--xla_cpu_experimental_ynn_fusion_type": "-individual_convolution",
    # Or compiled code would skip the roundings of bfloat16 that TensorFlow and NumPy make.
    "--xla_allow_excess_precision": "false",
    # Products go to cuBLAS, as TensorFlow's do. Tuning Triton's kernels for them makes a model compile
    # about three times as long, and XLA can fail to tile them.
    "--xla_gpu_enable_triton_gemm": "false",
    # Each part of a module has a fixed cost, so more parts than cores only slow its compilation.
    "--xla_cpu_parallel_codegen_split_count": str(min(machine.cores(), 32)),
}
_given = os.environ.get("XLA_FLAGS", "")
os.environ["XLA_FLAGS"] = " ".join(
    [*(f"{flag}={value}" for flag, value in _FLAGS.items() if flag not in _given), _given]
)
# XLA would start a thread for each of the machine's cores, whatever the cgroup allows.
os.environ.setdefault("PJRT_NPROC", str(machine.cores()))

jax.config.update("jax_enable_x64", True)
# Stages already run off the event loop, so a hand-off to another thread would only add delay.
jax.config.update("jax_cpu_enable_async_dispatch", False)
# Recent GPUs would otherwise use a 10-bit mantissa in every product, also within a resize or a solver.
jax.config.update("jax_default_matmul_precision", "highest")
# Errors name the graph's node. Python's frames would only slow the lowering.
jax.config.update("jax_traceback_in_locations_limit", 0)
