"""A plugin with which a test sees where a worker's arrays really are."""

import gc
import json
import os

from fnmesh_graph import plugins

plugins.declare_op("TestProbe", 'output_arg { name: "report" type: DT_STRING } is_stateful: true')
plugins.declare_op(
    "TestCpuOnly", 'input_arg { name: "x" type: DT_FLOAT } output_arg { name: "y" type: DT_FLOAT }'
)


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
            "precision": jax.config.jax_default_matmul_precision,
            "visible": os.environ["CUDA_VISIBLE_DEVICES"],
        }
        del fetched[1:]
        return json.dumps(report).encode()

    def lower(context, x):
        if jax.config.jax_default_device in devices._gpus:
            raise NotImplementedError("no lowering for this platform")
        return mlir.lower_fun(lambda x: x * 2, multiple_results=False)(context, x)

    double = Primitive("double")
    double.def_abstract_eval(lambda x: x)
    mlir.register_lowering(double, lower)

    @xla_kernel("TestCpuOnly")
    def cpu_only(x):
        return double.bind(x)
