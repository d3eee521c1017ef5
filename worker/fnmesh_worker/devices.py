"""The devices of this worker: how it claims them, and how arrays get onto them."""

import os
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from fnmesh_protos.errors import failed_precondition
from fnmesh_protos.settings import WorkerSettings
from fnmesh_worker import jax_internals

# If set, virtual CPU devices stand in for the worker's GPUs, and are treated in every way as GPUs are.
VIRTUAL_GPUS_VARIABLE = "FNMESH_VIRTUAL_GPUS"
# XLA would approximate quotients and square roots on a GPU, and 41.0 // 41.0 would be 0.
_IEEE_ARITHMETIC = "--xla_backend_extra_options=-nvptx-prec-divf32=2,-nvvm-reflect-add=__CUDA_PREC_SQRT=1"

# JAX's devices, by our names for them.
_handles: dict[str, Any] = {}
_gpus: set[Any] = set()
_with_tf32: set[Any] = set()


@dataclass(frozen=True)
class Device:
    name: str = ""  # in full
    handle: Any = None
    is_gpu: bool = False
    has_siblings: bool = False
    uses_tf32: bool = False

    def put(self, array: Any) -> Any:
        """Returns the array on this device.

        A GPU is waited for, so that running out of its memory fails here.
        """
        placed = jax.device_put(array, self.handle)
        return placed.block_until_ready() if self.is_gpu else placed

    def is_foreign(self, value: Any) -> bool:
        """Returns whether a value lies on another of the worker's devices."""
        return isinstance(value, jax.Array) and value.device != self.handle

    def as_default(self) -> Any:
        """Returns a context in which JAX compiles for this device, and makes new arrays on it."""
        return jax.default_device(self.handle)


HOST = Device()
# The one that the running stage belongs to.
DEVICE: ContextVar[Device] = ContextVar("device", default=HOST)


def claim(settings: WorkerSettings) -> list[str]:
    """Starts JAX on exactly the worker's devices, and names them, with its default one first."""
    virtual = len(settings.gpus) if os.environ.get(VIRTUAL_GPUS_VARIABLE) else 0
    real = () if virtual else settings.gpus
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(real)
    # The first is JAX's default, so nothing gets onto a GPU unless it is put there.
    jax.config.update("jax_platforms", "cpu,cuda" if real else "cpu")
    jax.config.update("jax_num_cpu_devices", settings.cpu_devices + virtual)
    if settings.gpus:
        _configure_gpus(settings.deterministic)
    if virtual:
        jax.config.update("jax_cpu_enable_async_dispatch", True)
    if not real:
        jax_internals.silence_plugin_discovery()
    gpus = _cuda_devices(real) if real else jax.devices("cpu")[settings.cpu_devices :]
    _gpus.update(gpus)
    _with_tf32.update(gpus if settings.allow_tf32 else ())
    for kind, handles in (("GPU", gpus), ("CPU", jax.devices("cpu")[: settings.cpu_devices])):
        _handles.update((f"device:{kind}:{number}", handle) for number, handle in enumerate(handles))
    return list(_handles)


def _configure_gpus(deterministic: bool) -> None:
    """Sets up JAX for GPUs. The operator's own environment overrides all of it."""
    # JAX would take three quarters of each GPU at once, and never use the rest.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # the older name, and JAX refuses both at once
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.95")
    os.environ["XLA_FLAGS"] = f"{_IEEE_ARITHMETIC} {os.environ.get('XLA_FLAGS', '')}"
    # This also turns autotuning off, whose choice of kernels depends on their timings.
    flag, flags = "--xla_gpu_exclude_nondeterministic_ops", os.environ["XLA_FLAGS"]
    if deterministic and flag not in flags:
        os.environ["XLA_FLAGS"] = f"{flag}=true {flags}"


def _cuda_devices(names: tuple[str, ...]) -> list[Any]:
    try:
        found: list[Any] = jax.devices("cuda")
    except RuntimeError as error:
        cause = str(error).rstrip(".")
    else:
        if len(found) == len(names):
            return found
        cause = f"CUDA sees {len(found)} of them"
    raise failed_precondition(
        f"the worker cannot use its GPUs ({', '.join(names)}): {cause}; "
        "install fnmesh[cuda], and check that `nvidia-smi` lists them, with driver 580 or later and "
        "compute capability 7.5 or higher"
    )


def find(name: str) -> Device:
    """Returns this worker's device with a full name."""
    handle = _handles[name.rpartition("/")[2]]
    return Device(name, handle, handle in _gpus, len(_handles) > 1, handle in _with_tf32)


def on_gpu(value: Any) -> bool:
    """Returns whether a value is an array that NumPy could see only by copying it."""
    return bool(_gpus) and isinstance(value, jax.Array) and value.device in _gpus


def find_broken_gpu() -> str | None:
    """Returns the error of a GPU that cannot even take a number and give it back.

    After a fault such as an illegal address, CUDA fails every later call of the process.
    """
    for gpu in _gpus:
        try:
            jax.device_get(jax.device_put(np.int32(0), gpu))
        except (RuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                return str(error)
    return None


def gpu_bytes() -> int:
    return sum((gpu.memory_stats() or {}).get("bytes_in_use", 0) for gpu in _gpus)
