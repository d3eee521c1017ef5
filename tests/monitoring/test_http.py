"""Who may see what, and what the probes say."""

import base64
import socket
import subprocess
import sys

import numpy as np
import pytest

from fnmesh import op
from tests.monitoring.support import TOKEN, Watched, get
from tests.server.certificates import Authority, flags
from tests.server.functions import ONE, register
from tests.server.support import Gate, eventually, run_to_end


def basic(credentials):
    return "Basic " + base64.b64encode(credentials.encode()).decode()


@pytest.mark.parametrize("path", ["healthz", "readyz"])
def test_probes_need_no_token(server, path):
    assert get(server.url + path).status == 200


@pytest.mark.parametrize(
    "path", ["", "metrics", "status.css", "plan.svg?name=f", "absent", "healthz/../metrics"]
)
def test_all_else_needs_the_token(server, path):
    wrong = [
        "",
        "Bearer",
        "Bearer open",
        f"Bearer {TOKEN}!",
        "Bearer é",
        "Basic é",
        "Basic A",
        basic(TOKEN),
        TOKEN,
    ]
    for authorization in wrong:
        refusal = get(server.url + path, {"Authorization": authorization})
        assert (refusal.status, refusal.headers["WWW-Authenticate"]) == (401, 'Basic realm="fnmesh"')


@pytest.mark.parametrize("authorization", [f"Bearer {TOKEN}", basic(f"anyone:{TOKEN}"), basic(f":{TOKEN}")])
def test_the_token_is_a_bearer_or_a_password(server, authorization):
    assert get(server.url + "metrics", {"Authorization": authorization}).status == 200


def test_a_malformed_request_is_refused_and_not_logged(server):
    with socket.create_connection(("127.0.0.1", int(server.url.strip("/").rpartition(":")[2]))) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nno colon\r\n\r\n")
        assert b" 400 " in connection.recv(100)
    assert [record for record in server.records() if "exc_info" in record] == []


def test_an_open_port_needs_a_token():
    ended = run_to_end("serve", "--workers=0", "--listen=127.0.0.1:0", "--http=0.0.0.0:0")
    assert ended.returncode == 1
    assert "anyone who can reach 0.0.0.0:0 could see what the mesh holds" in ended.stderr


def test_mutual_tls_without_certificates_does_not_pass_for_protection():
    ended = run_to_end("serve", "--workers=0", "--listen=127.0.0.1:0", "--mutual-tls")
    assert "TLS needs --tls-cert" in ended.stderr


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        ended = run_to_end("serve", "--workers=0", "--listen=127.0.0.1:0", "--http", address)
    assert f"cannot listen on {address}" in ended.stderr and "--http" in ended.stderr


def test_with_mutual_tls_only_probes_need_no_certificate(tmp_path):
    authority = Authority(tmp_path, "authority")
    known = authority.issue("client")
    anonymous = type(known)(authority.path).client_context()
    with Watched(tmp_path, *flags(authority.issue("server")), "--mutual-tls", workers=0) as server:
        assert server.url.startswith("https://")
        assert [server.get(path, tls=anonymous).status for path in ("readyz", "metrics", "")] == [
            200,
            403,
            403,
        ]
        assert server.get("metrics", tls=known.client_context()).status == 200
        assert "None has joined" in server.get("", tls=known.client_context()).text


def test_with_no_token_it_answers_only_to_its_own_names_and_is_unready_while_it_stops(tmp_path):
    gate = Gate(tmp_path / "gate")
    with Watched(tmp_path, workers=1) as server, server.connect() as mesh:
        hosts = {"localhost:80": 200, "[::1]:80": 200, "rebound.example": 403}
        assert {host: get(server.url, {"Host": host}).status for host in hosts} == hosts
        folder = np.array(gate.path, object)
        waiting = register(mesh, lambda x, path: op.TestGate(x, path), ONE, folder).submit(ONE, folder)
        gate.await_arrivals()
        assert server.metrics()("fnmesh_calls_in_progress") == 1
        server.process.terminate()
        eventually(lambda: server.get("readyz")[:2] == (503, "stopping\n"))
        assert server.get("healthz").status == 200
        gate.open()
        assert waiting.result() == [1]


def test_a_coordinator_without_http_imports_nothing_for_it():
    script = "import sys, fnmesh_server.process; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"aiohttp", "jinja2", "prometheus_client"}.isdisjoint(imported)
