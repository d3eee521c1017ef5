"""Who gets in, and what a function may touch."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import fnmesh
from fnmesh import op
from fnmesh_protos.transport import link, rpc
from fnmesh_protos.transport.link import Security
from fnmesh_protos.v1 import mesh_pb2 as pb
from fnmesh_protos.v1.link_pb2 import Join, Message
from tests.server.certificates import Authority, flags
from tests.server.functions import ONE, Accounts, move, register
from tests.server.support import (
    FIRST,
    PATIENCE,
    PLUGIN,
    SECOND,
    Command,
    Server,
    await_workers,
    refused,
    run_to_end,
)

TOKEN = "correct horse"


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls"), "authority")


@pytest.fixture(scope="module")
def member(authority):
    return authority.issue("member")


@pytest.fixture(scope="module")
def guarded(authority):
    with Server(*flags(authority.issue("coordinator")), "--mutual-tls", workers=1, token=TOKEN) as server:
        yield server


def is_heard(address, security):
    """Whether a link's first message gets any answer before the link closes."""

    class Listener:
        def on_message(self, link, message, values):
            answers.put_nowait(True)

        def on_close(self, link):
            answers.put_nowait(False)

    async def ask():
        try:
            made = await link.dial(address, Listener(), security)
        except OSError:
            return False
        made.send(Message(join=Join(version="none")))
        try:
            return await asyncio.wait_for(answers.get(), PATIENCE)
        finally:
            made.close()

    answers = asyncio.Queue()
    return asyncio.run(ask())


def test_every_rpc_but_the_health_check_needs_the_token(guarded, member):
    for token in ("", "wrong"):
        with refused("UNAUTHENTICATED", "FNMESH_TOKEN"):
            guarded.connect(token=token, tls=member)
    with rpc.open_channel(guarded.address, member) as channel:
        for method in pb.DESCRIPTOR.services_by_name["Mesh"].methods:
            with pytest.raises(grpc.RpcError) as caught:
                next(channel.stream_stream(f"/fnmesh.v1.Mesh/{method.name}")(iter([b""]), timeout=PATIENCE))
            assert caught.value.code() is grpc.StatusCode.UNAUTHENTICATED
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING


def test_mutual_tls_turns_away_clients_without_a_trusted_certificate(guarded, authority, member, tmp_path):
    foreign = Authority(tmp_path, "foreign").issue("outsider")

    def connect(tls):
        with refused("UNAVAILABLE", "TLS settings"):
            guarded.connect(tls=tls)

    strangers = [
        None,
        authority.path,
        fnmesh.TLS(authority.path, foreign.cert, foreign.key),
        fnmesh.TLS(foreign.ca, member.cert, member.key),
    ]
    with ThreadPoolExecutor(len(strangers)) as threads:
        list(threads.map(connect, strangers))


def test_the_link_needs_the_secret_and_a_trusted_certificate(guarded, authority, member, tmp_path):
    with guarded.connect(tls=member) as mesh:
        invitation = mesh.transport.request("Join", pb.JoinRequest())
    address = f"127.0.0.1:{invitation.link_port}"
    foreign = Authority(tmp_path, "foreign").issue("outsider")
    assert is_heard(address, Security(invitation.secret, None, member.client_context()))
    assert not is_heard(address, Security(bytes(32), None, member.client_context()))
    assert not is_heard(address, Security(invitation.secret))
    for stranger in (fnmesh.TLS(authority.path), fnmesh.TLS(authority.path, foreign.cert, foreign.key)):
        assert not is_heard(address, Security(invitation.secret, None, stranger.client_context()))


def test_a_worker_joins_with_the_token_and_exchanges_tensors_over_tls(guarded, member):
    def copy(source, target):
        fnmesh.op.AssignVariableOp(target, source.read())

    join = ("worker", "--join", guarded.address, *PLUGIN, *flags(member), "--mutual-tls")
    stranger = run_to_end(*join, token="wrong")
    assert stranger.returncode == 1
    assert "the token is wrong" in stranger.stderr
    with Command(*join, token=TOKEN), guarded.connect(tls=member) as mesh:
        await_workers(mesh, 2)
        value = np.arange(3 << 20)
        source = mesh.variable("source", value, device=FIRST)
        target = mesh.variable("target", ONE, device=SECOND)
        register(mesh, copy, source, target)(source, target)
        np.testing.assert_array_equal(target.read(), value)
        assert Accounts(mesh).bind(move, ONE)(3).result() == [3]


def test_plain_tls_asks_for_no_certificate(authority):
    with Server(*flags(authority.issue("plain")), workers=0) as server:
        with server.connect(tls=authority.path) as mesh:
            invitation = mesh.transport.request("Join", pb.JoinRequest())
        address = f"127.0.0.1:{invitation.link_port}"
        assert is_heard(
            address, Security(invitation.secret, None, fnmesh.TLS(authority.path).client_context())
        )
        assert not is_heard(address, Security(invitation.secret))


def test_a_worker_cannot_use_tls_without_a_certificate_of_its_own(authority):
    with refused("INVALID_ARGUMENT", "--tls-cert"):
        fnmesh.TLS(authority.path).link_contexts(mutual=False)


def test_listening_beyond_loopback_needs_a_token(tmp_path):
    # The state is no folder, so even a coordinator that failed to refuse would stop before it listened.
    (tmp_path / "file").touch()
    ended = run_to_end("serve", "--workers", 0, "--listen", "0.0.0.0:0", "--state", tmp_path / "file")
    assert ended.returncode == 1
    assert "--allow-anonymous" in ended.stderr


def test_a_function_cannot_read_or_write_files(mesh, tmp_path):
    secret, target = tmp_path / "secret", tmp_path / "target"
    secret.write_text("word\n")

    def read(path):
        return op.ReadFile(path)

    def write(path):
        op.WriteFile(path, b"text")

    def save(path):
        op.SaveV2(path, [b"x"], [b""], [op.Neg(1.0)])

    def print_to(path):
        op.PrintV2(path, output_stream=f"file://{target}")

    def fill_table(path):
        table = op.HashTableV2(key_dtype="string", value_dtype=np.int64, shared_name="words")
        op.InitializeTableFromTextFileV2(table, path, key_index=-2, value_index=-1)
        return op.LookupTableSizeV2(table)

    for function, path in (
        (read, secret),
        (fill_table, secret),
        (write, target),
        (save, target),
        (print_to, target),
    ):
        library = fnmesh.trace(function).build(b"").library
        with pytest.raises(fnmesh.Error) as caught:
            mesh.register(library)(os.fsencode(path))
        assert caught.value.code.name in ("UNIMPLEMENTED", "PERMISSION_DENIED"), caught.value
    assert list(tmp_path.iterdir()) == [secret]


def test_namespaces_keep_names_and_call_ids_apart(server, mesh, accounts):
    assert accounts.bind(move, ONE)(1, call_id="same").result() == [1]
    with server.connect(namespace=f"{mesh.namespace}-other") as other:
        assert not other.variables
        assert not other.functions
        others = Accounts(other)
        assert others.bind(move, ONE)(5, call_id="same").result() == [5]
        with refused("NOT_FOUND"):
            register(other, move, others.a, others.b, ONE)(accounts.a, accounts.b, 1)
    assert accounts.read() == (99, 1)
