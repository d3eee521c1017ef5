"""A plugin with which a test sees where a worker's arrays really are."""

import gc
import json
import os
import re

from fnmesh_graph import plugins

plugins.declare_op("TestProbe", 'output_arg { name: "report" type: DT_STRING } is_stateful: true')
_UNARY = 'input_arg { name: "x" type: DT_FLOAT } output_arg { name: "y" type: DT_FLOAT }'
plugins.declare_op("TestCpuOnly", _UNARY + ' attr { name: "refuser" type: "string" }')
plugins.declare_op("TestFault", _UNARY + ' attr { name: "fuse" type: "string" } is_stateful: true')


@plugins.on_worker
def define_kernels():
    import jax
    import numpy as np
    from jax.extend.core import Primitive
    from jax.interpreters import mlir

    from fnmesh_worker import devices
    from fnmesh_worker.kernels.registry import host_kernel, xla_kernel
    from fnmesh_worker.store import Store
    from fnmesh_worker.values.rows import EditedRows

    fetched = [0]

    def watched(convert):
        def watch(value, *args, **kwargs):
            if not isinstance(value, jax.core.Tracer) and devices.on_gpu(value):
                fetched.append(value.nbytes)
            return convert(value, *args, **kwargs)

        return watch

    np.asarray, np.array = watched(np.asarray), watched(np.array)

    def report_unwatched(*args, report=Store.journal_value):
        """The journal has to see what was written."""
        before = len(fetched)
        reported = report(*args)
        del fetched[before:]
        return reported

    Store.journal_value = report_unwatched

    precisions = set()

    def noting_precision(lowered, compile=jax.stages.Lowered.compile):
        precisions.update(re.findall(r"precision\W+(?:stablehlo<precision )?([A-Z]+)", lowered.as_text()))
        return compile(lowered)

    jax.stages.Lowered.compile = noting_precision

    def locate(array):
        if not isinstance(array, jax.Array):
            return {"device": "host"}
        names = {handle: name for name, handle in devices._handles.items()}
        return {"device": names[array.device], "address": array.unsafe_buffer_pointer()}

    @host_kernel("TestProbe")
    def probe():
        """Variables are known by their shapes. `fetched` is the largest array to leave a GPU lately."""
        (store,) = (item for item in gc.get_objects() if type(item) is Store)
        arrays = [
            state._base.array if isinstance(state, EditedRows) else state for state in store._states.values()
        ]
        report = {
            "arrays": {str(array.shape): locate(array) for array in arrays},
            "fetched": max(fetched),
            "precisions": sorted(precisions),
            "flags": os.environ["XLA_FLAGS"],
            "visible": os.environ["CUDA_VISIBLE_DEVICES"],
        }
        del fetched[1:]
        precisions.clear()
        return json.dumps(report).encode()

    def lower(context, x, refuser):
        if jax.config.jax_default_device in devices._gpus:
            raise {
                "JAX": NotImplementedError("no lowering for this platform"),
                "XLA": jax.errors.JaxRuntimeError("UNIMPLEMENTED: no kernel for this platform"),
            }[refuser]
        return mlir.lower_fun(lambda x: x * 2, multiple_results=False)(context, x)

    double = Primitive("double")
    double.def_abstract_eval(lambda x, refuser: x)
    mlir.register_lowering(double, lower)

    @xla_kernel("TestCpuOnly")
    def cpu_only(x, *, refuser):
        return double.bind(x, refuser=refuser)

    def fail(*args):
        raise jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS")

    @host_kernel("TestFault")
    def fault(x, *, fuse):
        """With no file, it only fails. It uses up a file, and then every later transfer fails too."""
        if not fuse:
            fail()
        if os.path.exists(fuse):
            os.remove(fuse)
            jax.device_put = fail
            fail()
        return x
