"""Sets JAX up as kernels expect it. Import this before computing anything."""

import jax

jax.config.update("jax_enable_x64", True)
# Recent GPUs would otherwise multiply float32 matrices with a 10-bit mantissa.
jax.config.update("jax_default_matmul_precision", "highest")
