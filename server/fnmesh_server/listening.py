"""Checks the addresses that a server is asked to listen on, and binds them."""

import contextlib
import ipaddress
import os
import re
import resource
import socket
import tempfile
from collections.abc import Iterator
from typing import Any

import grpc

from fnmesh_protos.errors import failed_precondition, invalid
from fnmesh_protos.settings import Settings
from fnmesh_protos.transport import link, rpc
from fnmesh_server import limits

# A socket's path has about 100 bytes.
_MAX_FOLDER_LENGTH = 60
GRPC_OPTIONS = {
    **dict(rpc.SERVER_OPTIONS),
    # By default, gRPC cancels requests at random once a thousand wait to be taken.
    "grpc.server.max_pending_requests": limits.MAX_CALLS,
    "grpc.server.max_pending_requests_hard_limit": limits.MAX_CALLS,
}


def check_tls(settings: Settings) -> None:
    tls = settings.tls
    if (tls is not None and tls.cert is None) or (settings.mutual_tls and (tls is None or tls.ca is None)):
        raise invalid("TLS needs --tls-cert and --tls-key, and mutual TLS also --tls-ca")


def is_protected(address: str, settings: Settings, token: str) -> bool:
    """Returns whether only those who are trusted with the mesh can use an address."""
    return bool(
        token or settings.mutual_tls or settings.allow_anonymous or not address or is_loopback(address)
    )


def check_exposure(address: str, risk: str, settings: Settings, token: str) -> None:
    if not is_protected(address, settings, token):
        raise failed_precondition(
            f"anyone who can reach {address} could {risk}; "
            f"set {rpc.TOKEN_VARIABLE}, or pass --allow-anonymous"
        )


def allow_many_connections() -> int:
    """Raises this process's limit on open files, which is often only 1,024, and returns the new one."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS reports a hard limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def private_folder() -> "tempfile.TemporaryDirectory[str]":
    """Returns a folder for sockets, which only this user can enter."""
    parent = tempfile.gettempdir()
    fits = len(os.fsencode(parent)) <= _MAX_FOLDER_LENGTH and re.fullmatch(r"[\w./-]+", parent, re.ASCII)
    return tempfile.TemporaryDirectory(
        prefix="fnmesh-", dir=parent if fits else "/tmp", ignore_cleanup_errors=True
    )


def bind(server: grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None, flag: str) -> str:
    """Returns the address with the port that it got. `flag` is the one that chose it."""
    try:
        port = (
            server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        )
    except RuntimeError:
        raise failed_precondition(
            f"cannot listen on {address}: it may be in use; choose another with {flag}"
        ) from None
    return address if address.startswith("unix:") else link.join_address(link.split_address(address)[0], port)


@contextlib.contextmanager
def reserved(address: str, flag: str) -> Iterator[str]:
    """Holds a free port for processes that will share it, and yields the address with its number."""
    if not address:
        yield address
        return
    family, *_, place = _resolve(address)[0]
    with socket.socket(family) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind(place)
        except OSError as error:
            raise failed_precondition(
                f"cannot listen on {address}: {error.strerror}; choose another with {flag}"
            ) from None
        # Only now, or the port of another server that shares its own would have seemed free.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        yield link.join_address(link.split_address(address)[0], holder.getsockname()[1])


def is_loopback(address: str) -> bool:
    return all(ipaddress.ip_address(info[4][0]).is_loopback for info in _resolve(address))


def _resolve(address: str) -> list[Any]:
    try:
        return socket.getaddrinfo(*link.split_address(address), type=socket.SOCK_STREAM)
    except OSError as error:
        raise invalid(f"cannot listen on {address}: {error.strerror}") from None
