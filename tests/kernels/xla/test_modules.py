"""XlaCallModule, on functions that JAX exports and on modules that are written by hand."""

import os
import random
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax.experimental import jax2tf
from jaxlib.mlir.dialects import stablehlo
from tensorflow.compiler.tf2xla.python import xla

from fnmesh_graph.xla import bytecode
from fnmesh_protos import dtypes
from fnmesh_protos.errors import Error
from fnmesh_worker.stablehlo import sandbox
from fnmesh_worker.stablehlo.messages import Request
from tests.execution.direct import Direct
from tests.kernels.oracle import assert_same, normal
from tests.server.support import refused
from tests.traced import assert_close, assert_matches_tensorflow, library_of

ALSO_TESTED = {"XlaCallModule"}

ROWS = tf.TensorSpec([None, 4])
DOUBLE = "%y = stablehlo.add %x, %x : tensor<2x2xf32>"


def module_text(body):
    return f"func.func @main(%x: tensor<2x2xf32>) -> tensor<2x2xf32> {{ {body} return %y : tensor<2x2xf32> }}"


def custom_call(target, attributes="", result="tensor<2x2xf32>"):
    return f"stablehlo.custom_call @{target}(%x) {{{attributes}}} : (tensor<2x2xf32>) -> ({result})"


def serialized(body, release="1.0.0"):
    return stablehlo.serialize_portable_artifact_str(module_text(body), release)


def calling(module, **attrs):
    attrs = {"version": 9, "platforms": ["CPU"], "Tout": [tf.float32], "Sout": [[2, 2]], **attrs}
    return lambda x: xla.call_module([x], module=module, **attrs)[0]


def register(mesh, function):
    return mesh.register(library_of(tf.function(function).get_concrete_function(tf.TensorSpec([2, 2]))))


def prepare(code):
    floats = (dtypes.to_enum(np.dtype(np.float32)),)
    return sandbox.prepare(Request(((2, 2),), floats, floats, None, True), code)


def test_a_polymorphic_module_for_several_platforms_runs_with_its_gradient_and_assertions(mesh):
    def pairs(x):
        scale = jax.lax.platform_dependent(x, cpu=lambda x: x * 2, default=lambda x: x * 3)
        return jnp.tanh(scale.reshape(-1, 8)).sum(1)

    converted = jax2tf.convert(
        pairs, polymorphic_shapes=["2*b, 4"], native_serialization_platforms=["cuda", "cpu", "tpu"]
    )

    @tf.autograph.experimental.do_not_convert
    def with_gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = converted(x)
        return y, tape.gradient(y, x)

    assert_matches_tensorflow(mesh, with_gradient, [normal(2, 4)], [normal(6, 4)], [normal(3, 4)])
    with refused("INVALID_ARGUMENT", "Division had remainder 1"):
        mesh.function(tf.function(converted, input_signature=[ROWS], autograph=False))(normal(3, 4))


def factorizations(x):
    square, linalg = x.T @ x + jnp.eye(4, dtype=x.dtype), jnp.linalg
    return [
        linalg.cholesky(square),
        linalg.inv(square),
        linalg.eigh(square)[0],
        abs(linalg.qr(square)[0]),
        linalg.svd(square, compute_uv=False),
        abs(linalg.svd(square[:3])[2]),
        linalg.pinv(square[:3]),
    ]


def sampling(x):
    key = jax.random.fold_in(jax.random.key(7), x.shape[0])
    return jax.random.normal(key, x.shape, x.dtype), jax.random.categorical(key, x)


def sharded(x):
    devices = jax.make_mesh((1,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    rows = jax.sharding.NamedSharding(devices, jax.sharding.PartitionSpec("rows"))
    return jax.lax.with_sharding_constraint(x * 2, rows) + 1


PROGRAMS = {
    "factorizations": factorizations,
    "eigenvalues": lambda x: [abs(jnp.linalg.eigvals(y.T @ y)).sum() for y in (x, x * 1j)],
    "sampling": sampling,
    "sharded": sharded,
    "ranking": lambda x: (jax.lax.top_k(x, 2), jax.lax.approx_max_k(x, 2), jnp.argsort(x, 0), jax.lax.erf(x)),
    "scan": lambda x: jax.lax.scan(lambda total, row: (jnp.tan(total) + row, total), x[0], x / 9),
    "windows": lambda x: (jnp.cumsum(x, 0), jnp.fft.rfft(x), x.astype(jnp.bfloat16) > 0),
    "no inputs": lambda x: jnp.arange(3),
}


@pytest.mark.long
@pytest.mark.parametrize("name", PROGRAMS)
def test_exported_programs_give_what_jax_does(name):
    """JAX is the judge here, since TensorFlow has no LAPACK calls."""
    platforms = ["cpu"] if name == "eigenvalues" else ["cuda", "cpu"]
    converted = jax2tf.convert(
        PROGRAMS[name], polymorphic_shapes=["b, 4"], native_serialization_platforms=platforms
    )
    direct = Direct(tf.autograph.experimental.do_not_convert(converted), ROWS)
    for x in (normal(1, 4), normal(5, 4)):
        for got, want in zip(direct(x), jax.tree.leaves(jax.jit(PROGRAMS[name])(x)), strict=True):
            assert_close(got, np.asarray(want))


@pytest.mark.parametrize(("version", "release"), [(4, "0.9.0"), (6, "0.14.0")])
def test_older_versions_run(version, release):
    platforms = ["CPU"] if version > 4 else []
    function = calling(serialized(DOUBLE, release), version=version, platforms=platforms)
    Direct(function, tf.TensorSpec([2, 2])).check(normal(2, 2))


@pytest.mark.long
def test_tokens_are_given_and_dropped():
    text = """func.func @main(%t: !stablehlo.token, %x: tensor<2x2xf32>)
        -> (!stablehlo.token, tensor<2x2xf32>) {
        return %t, %x : !stablehlo.token, tensor<2x2xf32> }"""
    function = calling(stablehlo.serialize_portable_artifact_str(text, "1.0.0"))
    assert_same(Direct(function, tf.TensorSpec([2, 2]))(normal(2, 2))[0], normal(2, 2))


CALLBACK = "%y = " + custom_call("xla_ffi_python_cpu_callback")
ALL_GATHER = """%y = "stablehlo.all_gather"(%x)
    {all_gather_dim = 0 : i64, replica_groups = dense<0> : tensor<1x1xi64>}
    : (tensor<2x2xf32>) -> tensor<2x2xf32>"""
NEVER_RUN = [
    *(
        ("UNIMPLEMENTED", "custom call 'xla_ffi_python_cpu_callback'", calling(serialized(CALLBACK, release)))
        for release in ("0.9.0", "0.12.0", "0.14.0", "1.0.0", stablehlo.get_current_version())
    ),
    ("UNIMPLEMENTED", "custom call 'xla_ffi_python_cpu_callback'", calling(module_text(CALLBACK))),
    ("UNIMPLEMENTED", "cusolver_getrf_ffi", calling(serialized("%y = " + custom_call("cusolver_getrf_ffi")))),
    ("UNIMPLEMENTED", "operation all_gather", calling(serialized(ALL_GATHER))),
    ("UNIMPLEMENTED", "only for TPU", calling(serialized(DOUBLE), platforms=["TPU"])),
    ("UNIMPLEMENTED", "version 11", calling(serialized(DOUBLE), version=11)),
    ("INVALID_ARGUMENT", "malformed", calling(serialized(DOUBLE)[:-20])),
    ("INVALID_ARGUMENT", "malformed", calling(b"\x00\x01")),
]


@pytest.mark.parametrize(("code", "reason", "function"), NEVER_RUN)
def test_register_refuses(mesh, code, reason, function):
    with refused(code, reason):
        register(mesh, function)


def test_the_coordinator_reads_any_damaged_module_without_another_error():
    rng, intact, refusals = random.Random(0), serialized(CALLBACK), 0
    for _ in range(2000):
        damaged = bytearray(intact)
        damaged[rng.randrange(4, len(intact))] = rng.randrange(256)
        try:
            bytecode.operations(bytes(damaged))
        except bytecode.BytecodeError:
            refusals += 1
    assert refusals > 100


SPREAD = "%y = stablehlo.broadcast_in_dim %a, dims = [0, 1] : (tensor<1x1xf32>) -> tensor<2x2xf32>"
TOO_SMALL = "%a, %info = " + custom_call(
    "lapack_spotrf_ffi", "mhlo.backend_config = {uplo = 76 : ui8}", "tensor<1x1xf32>, tensor<i32>"
)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (CALLBACK, "custom call"),
        ("%y = " + custom_call("cusolver_getrf_ffi"), "custom call"),
        (
            f"{TOO_SMALL} {SPREAD}",
            "potrf",
        ),
    ],
)
def test_a_worker_checks_custom_calls_itself(body, reason):
    with pytest.raises(Error, match=reason):
        prepare(serialized(body))


@pytest.mark.long
def test_a_module_that_does_not_suit_its_node_is_refused():
    module = serialized(DOUBLE)
    with pytest.raises(Error, match=r"has shape \[3, 2\], but the module was exported for tensor<2x2xf32>"):
        Direct(calling(module, Sout=[None]), tf.TensorSpec(None))(normal(3, 2))
    with pytest.raises(Error, match=r"gives \(f32\), and its node declares \(i32\)"):
        Direct(calling(module, Tout=[tf.int32]), tf.TensorSpec([2, 2]))(normal(2, 2))


@pytest.mark.long
def test_a_module_that_crashes_the_compiler_fails_only_its_own_call(mesh):
    endless = serialized("%y = func.call @main(%x) : (tensor<2x2xf32>) -> tensor<2x2xf32>")
    kept = [mesh.variable(f"kept{task}", np.float32(3), device=f"/task:{task}") for task in (0, 1)]
    with refused("INVALID_ARGUMENT", "the compiler crashed"):
        register(mesh, calling(endless))(normal(2, 2))
    assert [variable.read() for variable in kept] == [3, 3]
    assert_matches_tensorflow(mesh, calling(serialized(DOUBLE)), [normal(2, 2)])


KERAS_MODELS = """
import sys
import keras
from keras import layers

def transformer(ids):
    x = layers.Embedding(50, 16)(ids)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True))
    return layers.GlobalAveragePooling1D()(layers.Dropout(0.1)(layers.Dense(16, "gelu")(x)))

convnet = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.MaxPool2D(), layers.Flatten()]
for name, x, body in [
    ("convnet", keras.Input((12, 12, 3), name="x"), keras.Sequential(convnet)),
    ("lstm", keras.Input((None, 4), name="x"), layers.Bidirectional(layers.LSTM(8))),
    ("transformer", keras.Input((None,), dtype="int32", name="x"), transformer),
]:
    model = keras.Model(x, layers.Dense(3, "softmax")(body(x)))
    model.export(f"{sys.argv[1]}/{name}", verbose=False)
"""


@pytest.mark.long
def test_models_that_keras_exports_from_jax_are_served(mesh, tmp_path):
    environment = {**os.environ, "KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, "-c", KERAS_MODELS, tmp_path], env=environment, check=True)
    requests = {
        "convnet": [normal(1, 12, 12, 3), normal(5, 12, 12, 3)],
        "lstm": [normal(1, 9, 4), normal(3, 2, 4)],
        "transformer": [np.int32([[3, 1, 4, 1, 5]]), np.int32([[9, 2], [6, 5]])],
    }
    for name, inputs in requests.items():
        theirs, ours = tf.saved_model.load(tmp_path / name), mesh.load(tmp_path / name)
        for x in inputs:
            wanted = theirs.signatures["serving_default"](x=tf.constant(x))["output_0"]
            assert_close(ours.signatures["serving_default"](x=x)["output_0"], wanted)
