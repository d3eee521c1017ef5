"""The workloads on `fnmesh.local()`, and their first calls again after a restart."""

import contextlib
import functools
import tempfile
import time

import psutil
import tensorflow as tf

import fnmesh
from benchmarks.runtimes import timing, workloads
from benchmarks.runtimes.data import SMALL
from fnmesh.tensorflow.traces.naming import library_of


def traced(name):
    """What puts the workload on a mesh, and returns a call of it."""
    variables = workloads.Variables(lambda task: contextlib.nullcontext())
    body, args = workloads.ALL[name](variables)
    concrete = tf.function(body).get_concrete_function(*args)
    local = {id(variable.handle): variable for variable in concrete.variables}

    def set_up(mesh):
        captured = [
            mesh.variable(f"{name}/{i}", v.numpy(), f"/task:{variables.tasks.get(id(v), 0)}")
            if (v := local.get(id(tensor))) is not None
            else tensor.numpy()
            for i, tensor in enumerate(concrete.captured_inputs)
        ]
        return functools.partial(mesh.register(library_of(concrete)[0]), *args, *captured)

    return set_up


def run(names):
    set_ups, figures = {name: traced(name) for name in names}, {}
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        with fnmesh.local(workers=2, compile_cache=cache) as mesh:
            start, idle = time.perf_counter() - began, psutil.Process(mesh.workers()[0].pid).memory_info().rss
            for name, set_up in set_ups.items():
                call = set_up(mesh)
                figures[name] = timing.latency(call)
                if name in SMALL:
                    figures[name]["rate"] = timing.rate(call)
        with fnmesh.local(workers=2, compile_cache=cache) as mesh:
            for name, set_up in set_ups.items():
                call, began = set_up(mesh), time.perf_counter()
                call()
                figures[name]["restarted"] = time.perf_counter() - began
    return {"start": start, "idle": idle, "workloads": figures}
