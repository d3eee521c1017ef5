"""ONNX Runtime itself: what it can compute, and its sessions. No other module imports it."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fnmesh_protos import dtypes
from fnmesh_protos.dtypes import DType
from fnmesh_protos.onnx import model_pb2 as pb
from fnmesh_protos.tensors import Tensor
from fnmesh_worker import denormals
from fnmesh_worker.onnx.builder import NoFormError

# Its builds send usage reports to their maker, unless this is set before the import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from onnxruntime.capi import _pybind_state

IR_VERSION = 10
OPERATOR_SETS = {"": 21, "com.microsoft": 1}

# ONNX's number and ONNX Runtime's name for each dtype.
_TYPES: dict[DType, tuple[int, str]] = {
    np.dtype(np.float32): (1, "float"),
    np.dtype(np.uint8): (2, "uint8"),
    np.dtype(np.int8): (3, "int8"),
    np.dtype(np.uint16): (4, "uint16"),
    np.dtype(np.int16): (5, "int16"),
    np.dtype(np.int32): (6, "int32"),
    np.dtype(np.int64): (7, "int64"),
    np.dtype(bool): (9, "bool"),
    np.dtype(np.float16): (10, "float16"),
    np.dtype(np.float64): (11, "double"),
    np.dtype(np.uint32): (12, "uint32"),
    np.dtype(np.uint64): (13, "uint64"),
    dtypes.BFLOAT16: (16, "bfloat16"),
}
_TO_BLOCKS = "com.microsoft.nchwc.ReorderInput"
_FATAL = 4
_EXTEND_AS_REQUESTED = 1
# Folding would otherwise expand a tensor of zeros, however large, and keep it as long as the session.
_LARGEST_FOLDED_BYTES = 1 << 16
# A pointwise convolution reads this many channels in a pass. The usual 128 take 2 to 4% longer on AVX2.
_POINTWISE_CHANNELS = 48
# During a training step, the client and the coordinator prepare the next ones, and may need the cores too.
_TRAINING_SPIN_US = 30
# The first takes -0.0 + 0 for -0.0, and the second 1 / x * y for y / x, which hides an overflow.
_UNSAFE_REWRITES = ["NoopElimination", "DivMulFusion"]

onnxruntime.set_default_logger_severity(_FATAL)

RunOptions = onnxruntime.RunOptions


class RunError(Exception):
    """ONNX Runtime refused a model or its inputs."""

    @property
    def is_out_of_memory(self) -> bool:
        return any(words in str(self) for words in ("bad_alloc", "Failed to allocate", "Available memory of"))


def has_type(dtype: DType) -> bool:
    return dtype in _TYPES


def type_number(dtype: DType) -> int:
    if not has_type(dtype):
        raise NoFormError(f"ONNX Runtime has no {dtypes.name(dtype)} tensors")
    return _TYPES[dtype][0]


def require_kernel(op: str, inputs: Sequence[DType]) -> None:
    """Refuses an op that ONNX Runtime has no kernel for, in the dtype of its operands."""
    dtype = inputs[-1 if op == "Where" else 0]
    if op not in ("Loop", "If") and (
        not has_type(dtype) or f"tensor({_TYPES[dtype][1]})" not in _KERNELS[op]
    ):
        raise NoFormError(f"ONNX Runtime has no {op.rpartition('.')[2]} for {dtypes.name(dtype)}")


def _find_kernels() -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for kernel in _pybind_state.get_all_opkernel_def():
        first, last = kernel.version_range
        if kernel.provider == "CPUExecutionProvider" and first <= OPERATOR_SETS.get(kernel.domain, 1) <= last:
            types = kernel.type_constraints
            op = f"{kernel.domain}.{kernel.op_name}".lstrip(".")
            found.setdefault(op, set()).update(types.get("T") or types.get("T1") or types.get("V") or ())
    return found


_KERNELS = _find_kernels()


class Model(NamedTuple):
    message: pb.Model
    weights: Mapping[str, Tensor]  # the contiguous values of the constants that the message only names
    has_loop: bool


class Session:
    def __init__(
        self,
        model: Model,
        threads: int,
        arena_bytes: int = 0,
        keeps_memory: bool = False,
        trains: bool = False,
    ) -> None:
        """The `threads` include the caller's.

        The sessions with `arena_bytes` share that much memory, and a run that would pass it fails. A session
        that `keeps_memory` has an arena of its own. The idle threads of one that `trains` soon sleep.
        """
        self._outputs = [output.name for output in model.message.graph.output]
        options = _options(threads, keeps_memory)
        if trains:
            options.add_session_config_entry("session.intra_op.spin_duration_us", str(_TRAINING_SPIN_US))
        self._has_arena = bool(arena_bytes)
        if arena_bytes:
            _register_arena(arena_bytes)
            options.add_session_config_entry("session.use_env_allocators", "1")
        # The session reads these where they lie, for as long as it lives. It never copies one, and does not
        # say which of them a kernel has packed, so even those must be kept.
        self._weights = model.weights
        if self._weights:
            contents = [x.reshape(-1).view(np.uint8) for x in self._weights.values()]
            options.add_external_initializers_from_files_in_memory(
                [*self._weights], contents, [*map(len, contents)]
            )
        try:
            self._session = onnxruntime.InferenceSession(
                model.message.SerializeToString(),
                options,
                providers=["CPUExecutionProvider"],
                enable_fallback=False,
                disabled_optimizers=_UNSAFE_REWRITES,
            )
        except Exception as error:  # its exceptions have no base class of their own
            raise RunError(str(error)) from None

    def run(self, inputs: Mapping[str, Tensor], options: Any) -> list[Tensor]:
        if self._has_arena:
            free_memory_after(options)
        try:
            # The public method first checks the inputs in Python, which takes longer than a small run.
            outputs: list[Tensor] = self._session._sess.run(self._outputs, inputs, options)
        except Exception as error:
            raise RunError(str(error)) from None
        return outputs


@functools.cache
def channel_block() -> int | None:
    """Returns how many channels make a block in the layout of convolutions, if this processor has one."""
    domain, _, op = _TO_BLOCKS.rpartition(".")
    if _TO_BLOCKS not in _KERNELS:
        return None
    model = pb.Model(ir_version=IR_VERSION, opset_import=[{"domain": domain, "version": 1}])
    model.graph.node.add(domain=domain, op_type=op, input=["planes"], output=["blocks"])
    for infos, name in ((model.graph.input, "planes"), (model.graph.output, "blocks")):
        infos.add(name=name).type.tensor_type.elem_type = type_number(np.dtype(np.float32))
    session = Session(Model(model, {}, has_loop=False), threads=1)
    (blocks,) = session.run({"planes": np.zeros((1, 4, 1, 1), np.float32)}, None)
    return int(blocks.shape[1])


def free_memory_after(options: Any) -> None:
    """Has the runs with these options end by freeing what their session's arena no longer uses."""
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")


@functools.cache
def _register_arena(size: int) -> None:
    place = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    settings = {"max_mem": size, "arena_extend_strategy": _EXTEND_AS_REQUESTED}
    onnxruntime.create_and_register_allocator(place, onnxruntime.OrtArenaCfg(settings))


def _options(threads: int, keeps_memory: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL
    # A pattern is kept for every shape, and an arena holds its peak. The C allocator reuses memory too.
    options.enable_mem_pattern, options.enable_cpu_mem_arena = False, keeps_memory
    # A pool that sessions share would spin for 55 ms after every run, and starve the other processes.
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.set_denormal_as_zero", str(int(denormals.are_flushed())))
    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    options.add_session_config_entry("session.prepack.enable_parallel", "1")
    options.add_session_config_entry(
        "mlas.nchwc_pointwise_conv_max_input_channel_batch", str(_POINTWISE_CHANNELS)
    )
    options.add_session_config_entry(
        "optimization.constant_folding_max_output_size_in_bytes", str(_LARGEST_FOLDED_BYTES)
    )
    return options
