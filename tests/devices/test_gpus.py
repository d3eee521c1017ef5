"""Each test runs on virtual GPUs, and on real ones if there are any. NumPy is the oracle."""

import os
import signal

import jax
import numpy as np
import pytest
from grpc import StatusCode

import fnmesh
from fnmesh import op
from tests.devices.support import location, probe

GPU = "/task:0/device:GPU:0"
TABLE = (4096, 64)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def own_devices(mesh):
    return [name.rpartition("/")[2] for name in mesh.workers()[0].devices]


def test_gpus_are_listed_first_and_numbered_within_their_worker(mesh):
    assert own_devices(mesh)[0] == "device:GPU:0"
    assert own_devices(mesh)[-2:] == ["device:CPU:0", "device:CPU:1"]
    assert [name.rpartition("/")[2] for name in mesh.workers()[-1].devices] == own_devices(mesh)


def test_a_variable_is_kept_on_its_device(mesh):
    for size, device in enumerate(own_devices(mesh), 1):
        variable = mesh.variable(f"v{size}", normal(size), device=f"/task:0/{device}")
        fnmesh.trace(lambda v: v.assign_add(v.read()))(variable)
        assert location(mesh, (size,))["device"] == device
        np.testing.assert_array_equal(variable.read(), 2 * normal(size))


def test_training_leaves_the_weights_on_the_gpu_and_keeps_float32_whole(mesh):
    weights, x = mesh.variable("weights", normal(256, 128), device=GPU), normal(8, 256)
    count = mesh.variable("count", np.int64(0), device=GPU)

    @fnmesh.trace
    def step(x):
        y = x @ op.Reshape(weights.read(), op.Shape(weights.read()))
        weights.assign_sub(0.001 * op.MatMul(x, y, transpose_a=True))
        count.assign_add(1)
        return y

    probe(mesh)
    wanted = normal(256, 128).astype(np.float64)
    for _ in range(3):
        np.testing.assert_allclose(step.on(mesh)(x), x @ wanted, atol=2e-4)  # TF32 would be off by 1e-2
        wanted -= 0.001 * x.T @ (x @ wanted)
    report = probe(mesh)
    assert report["arrays"]["(256, 128)"]["device"] == report["arrays"]["()"]["device"] == "device:GPU:0"
    assert report["fetched"] == 8 * 128 * 4
    assert report["precisions"] == ["HIGHEST"]


def test_quotients_and_square_roots_are_correctly_rounded(mesh):
    @fnmesh.trace
    def arithmetic(x, y):
        with fnmesh.device(GPU):
            return (
                op.FloorDiv(x * y, y),
                x / y,
                x / op.Max(x, 1, keep_dims=True),
                op.Reciprocal(y),
                op.Sqrt(x),
            )

    x, y = np.random.default_rng(0).integers(1, 4096, (2, 64, 128)).astype(np.float32)
    wanted = x, x / y, x / x.max(1, keepdims=True), 1 / y, np.sqrt(x)
    for found, own in zip(arithmetic.on(mesh)(x, y), wanted, strict=True):
        np.testing.assert_array_equal(found, own)


def test_a_module_from_jax_keeps_float32_whole(mesh):
    def layers(x, filters, weights):
        return jax.lax.conv(x, filters, (1, 1), "SAME") @ weights

    args = normal(2, 32, 16, 16), normal(32, 32, 3, 3), normal(16, 64)
    with jax.default_matmul_precision("default"):
        exported = jax.export.export(jax.jit(layers), platforms=["cpu"])(*args)
    wanted = np.lib.stride_tricks.sliding_window_view(
        np.pad(args[0], [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3)
    )
    wanted = np.einsum("nchwij,kcij->nkhw", wanted.astype(np.float64), args[1]) @ args[2]

    @fnmesh.trace
    def call(*args):
        with fnmesh.device(GPU):
            return op.XlaCallModule(
                list(args), module=exported.mlir_module_serialized, Tout=[np.float32], Sout=[wanted.shape],
                version=exported.calling_convention_version, platforms=["CPU"],
            )  # fmt: skip

    probe(mesh)
    (found,) = call.on(mesh)(*args)
    np.testing.assert_allclose(found, wanted, atol=2e-3)  # TF32 would be off by 0.1
    assert probe(mesh)["precisions"] == ["HIGHEST"]


FACTORIZATIONS = {
    "Cholesky": op.Cholesky,
    "MatrixDeterminant": op.MatrixDeterminant,
    "LogMatrixDeterminant": lambda x: op.LogMatrixDeterminant(x)[1],
    "MatrixInverse": op.MatrixInverse,
    "Qr": lambda x: op.Qr(x)[1],
}


@pytest.mark.parametrize("name", FACTORIZATIONS)
def test_a_nan_in_a_matrix_reaches_the_result_or_is_refused(mesh, name):
    @fnmesh.trace
    def factor(x):
        with fnmesh.device(GPU):
            return FACTORIZATIONS[name](x)

    for row, column in zip(*np.tril_indices(4)):
        x = np.eye(4, dtype=np.float32) + 1
        x[row, column] = np.nan
        if name == "MatrixInverse":
            with pytest.raises(fnmesh.Error, match="not invertible"):
                factor.on(mesh)(x)
        else:
            assert np.isnan(factor.on(mesh)(x)).any(), (row, column)


def test_a_loop_runs_on_the_gpu(mesh):
    weights = mesh.variable("weights", 0.1 * normal(64, 64), device=GPU)

    @fnmesh.trace
    def iterate(x, weights):
        held = weights.read()
        return fnmesh.while_loop(lambda i, x: i < 20, lambda i, x: (i + 1, op.Tanh(x @ held + 0.1)), (0, x))[
            1
        ]

    wanted = normal(2, 64)
    for _ in range(20):
        wanted = np.tanh(wanted @ (0.1 * normal(64, 64)) + 0.1)
    probe(mesh)
    np.testing.assert_allclose(iterate(normal(2, 64), weights), wanted, atol=1e-5)
    assert probe(mesh)["fetched"] == wanted.size * 4 + 1  # one byte says that its checks passed


@fnmesh.trace
def update_rows(ids, step, divisor, table):
    before = table.gather(ids)
    table.scatter_add(ids, step)
    return before, table.gather(ids), 1 // divisor


def test_row_updates_neither_move_nor_copy_the_table(mesh):
    table, wanted = mesh.variable("table", normal(*TABLE), device=GPU), normal(*TABLE)
    addresses = set()
    probe(mesh)
    for ids in ([5, 4095, 5], [0], list(range(17)), []):
        ids, step = np.array(ids, np.int32), normal(len(ids), 64)
        before, after, _ = update_rows(ids, step, 1, table)
        np.testing.assert_array_equal(before, wanted[ids])
        np.add.at(wanted, ids, step)
        np.testing.assert_array_equal(after, wanted[ids])
        report = probe(mesh)
        assert report["fetched"] <= 32 * 64 * 4
        assert report["arrays"][str(TABLE)]["device"] == "device:GPU:0"
        addresses.add(report["arrays"][str(TABLE)]["address"])
    assert len(addresses) == 1
    np.testing.assert_array_equal(table.read(), wanted)


def test_a_failed_row_update_changes_nothing_and_a_read_stays_a_snapshot(mesh):
    table, other = (mesh.variable(name, normal(*TABLE), device=GPU) for name in ("table", "other"))
    ids, step = np.array([1, 2], np.int32), np.ones((2, 64), np.float32)
    update_rows(ids, step, 1, table)
    wanted = normal(*TABLE)
    wanted[ids] += 1
    fnmesh.trace(lambda source, target: target.assign(source.read()))(table, other)
    update_rows(ids, step, 1, table)
    with pytest.raises(fnmesh.Error, match="zero"):
        update_rows(ids, step, 0, table)
    np.testing.assert_array_equal(other.read(), wanted)
    wanted[ids] += 1
    np.testing.assert_array_equal(table.read(), wanted)


def test_a_dense_read_sees_the_rows_written_before_it(mesh):
    table = mesh.variable("table", np.zeros(TABLE, np.float32), device=GPU)

    @fnmesh.trace
    def write_and_sum(table):
        table.scatter_update([7, 9], np.ones((2, 64), np.float32))
        return op.Sum(table.read(), [0, 1]), op.ResourceGatherNd(table, [[7, 3], [8, 3]], dtype=np.float32)

    probe(mesh)
    total, picked = write_and_sum(table)
    assert (total, picked.tolist()) == (128, [1, 0])
    assert probe(mesh)["fetched"] <= total.nbytes + picked.nbytes + 1


def test_rows_written_after_a_dense_write_stay_on_the_gpu(mesh):
    table = mesh.variable("table", np.ones(TABLE, np.float32), device=GPU)

    @fnmesh.trace
    def double_and_clear(table):
        table.assign_add(table.read())
        table.scatter_update([0], np.zeros((1, 64), np.float32))

    for _ in range(2):
        double_and_clear(table)
        assert location(mesh, TABLE)["device"] == "device:GPU:0"
    assert table.read()[:2, 0].tolist() == [0, 4]


def test_values_cross_between_all_devices(mesh):
    route = [name for worker in mesh.workers() for name in worker.devices]
    total = mesh.variable("total", np.zeros(1 << 19, np.float32), device="/task:0/device:CPU:1")

    @fnmesh.trace
    def tour(x):
        for device in [*route, *reversed(route)]:
            with fnmesh.device(device):
                x = x + 1.0
        total.assign(x)
        return x

    for _ in range(2):
        np.testing.assert_array_equal(tour.on(mesh)(np.zeros(1 << 19, np.float32)), 2 * len(route))
    assert location(mesh, (1 << 19,))["device"] == "device:CPU:1"


@pytest.mark.parametrize("refuser", ["JAX", "XLA"])
def test_ops_with_no_gpu_kernel_run_on_the_host(mesh, refuser):
    @fnmesh.trace
    def mixed(x):
        with fnmesh.device(GPU):
            doubled = op.TestCpuOnly(x + 1.0, refuser=refuser)
            return op.AsString(op.Unique(doubled)[0].astype(np.int32) + 1)

    assert mixed.on(mesh)(np.float32([1, 2, 1])).tolist() == [b"5", b"7"]


def test_a_table_does_not_follow_a_refused_op_to_the_host(mesh):
    table = mesh.variable("table", normal(*TABLE), device=GPU)
    look_up = fnmesh.trace(lambda ids, table: op.TestCpuOnly(table.gather(ids), refuser="XLA"))
    probe(mesh)
    np.testing.assert_array_equal(look_up(np.int32([7, 1]), table), 2 * normal(*TABLE)[[7, 1]])
    assert probe(mesh)["fetched"] <= 32 * 64 * 4


def test_shards_prefer_gpus(mesh):
    gpus = {name for worker in mesh.workers() for name in worker.devices if ":GPU:" in name}
    table, ids = mesh.variable("table", normal(*TABLE), shards=2 * len(gpus)), np.int32([4095, 0, 2048])
    assert sorted(shard.device for shard in table.shards) == sorted(2 * [*gpus])
    np.testing.assert_array_equal(fnmesh.trace(lambda i, v: v.gather(i))(ids, table), normal(*TABLE)[ids])


def test_a_worker_is_restarted_only_by_an_error_that_breaks_its_gpu(mesh, tmp_path):
    total, pid = mesh.variable("total", np.float32(1), device=GPU), mesh.workers()[0].pid

    def add_one(fuse):
        fnmesh.trace(lambda total: total.assign(op.TestFault(total.read(), fuse=fuse) + 1.0))(total)

    with pytest.raises(fnmesh.Error, match="ILLEGAL_ADDRESS"):
        add_one("")
    assert mesh.workers()[0].pid == pid
    (tmp_path / "fuse").touch()
    add_one(str(tmp_path / "fuse"))
    assert total.read() == 2
    assert mesh.workers()[0].pid != pid


def test_a_convolution_takes_the_gpus_own_form(mesh):
    @fnmesh.trace
    def blur(x, filters):
        with fnmesh.device(GPU):
            return op.DepthwiseConv2dNative(x, filters, strides=[1, 1, 1, 1], padding="VALID")

    x, filters = normal(2, 6, 6, 4), normal(3, 3, 4, 1)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
    wanted = np.einsum("nhwcij,ijc->nhwc", windows, filters[..., 0])
    np.testing.assert_allclose(blur.on(mesh)(x, filters), wanted, atol=1e-5)


def test_running_out_of_memory_fails_only_that_call(mesh):
    variable, pid = mesh.variable("v", normal(3), device=GPU), mesh.workers()[0].pid

    @fnmesh.trace
    def refill(size, x, variable):
        with fnmesh.device(GPU):
            op.AssignVariableOp(variable, op.Fill([size], x))

    with pytest.raises(fnmesh.Error) as raised:
        refill(np.int64(1 << 48), 1.0, variable)
    assert raised.value.code is StatusCode.RESOURCE_EXHAUSTED, raised.value
    np.testing.assert_array_equal(variable.read(), normal(3))
    refill(np.int64(3), 1.0, variable)
    assert (variable.read().tolist(), mesh.workers()[0].pid) == ([1, 1, 1], pid)


def test_restored_variables_return_to_their_devices(mesh, tmp_path):
    table, wanted = mesh.variable("table", normal(*TABLE), device=GPU), normal(*TABLE)
    small = mesh.variable("small", normal(5), device="/task:0/device:CPU:1")
    ids, step = np.array([3], np.int32), normal(1, 64)
    update_rows(ids, step, 1, table)
    wanted[ids] += step
    os.kill(mesh.workers()[0].pid, signal.SIGKILL)
    np.testing.assert_array_equal(update_rows(ids, 0 * step, 1, table)[0], wanted[ids])
    np.testing.assert_array_equal(small.read(), normal(5))
    assert [location(mesh, shape)["device"] for shape in (TABLE, (5,))] == ["device:GPU:0", "device:CPU:1"]

    mesh.save(str(tmp_path / "saved"))
    table.assign(np.zeros(TABLE, np.float32))
    mesh.restore(str(tmp_path / "saved"))
    assert location(mesh, TABLE)["device"] == "device:GPU:0"
    np.testing.assert_array_equal(table.read(), wanted)
