"""The call socket, which carries the frames of a CallStream without gRPC's threads and copies.

It is a Unix socket for the coordinator's own machine and user, and the call port for all others. On the port,
the coordinator first sends its name. The client then sends the secret that the OpenShortcut RPC gave it.
After that each side sends frames, each after its length. The client's first frame decides the rest:

- A call: the connection carries one at a time, and the bytes of large results follow their frame raw. While a
  call arrives or lasts, the coordinator sends a length of 0 every second.
- A notice that asks for heartbeats: the connection is a CallStream, on which calls may also be staged.
- `relay_to`: the connection is joined to that worker's tensor port, which `staging.py` describes.
"""

import os
import socket
import struct
from typing import Any

LENGTH = struct.Struct("<I")
SECRET_BYTES = 32
_CREDENTIALS = struct.Struct("iII")
# A cut cable gives no error of its own, and a router forgets a connection that stays idle.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 30_000}


def address_of(name: str) -> str:
    """Returns an abstract address, which leaves no file behind."""
    return f"\0{name}"


def is_own_user(connection: Any) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def tune_tcp(connection: Any) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def framed(raw: bytes) -> bytes:
    return LENGTH.pack(len(raw)) + raw


def take_frame(unread: bytearray) -> bytes | None:
    """Removes the first frame from the bytes that have arrived and returns it, once it is whole."""
    if len(unread) < LENGTH.size or len(unread) < (end := LENGTH.size + LENGTH.unpack_from(unread)[0]):
        return None
    raw = bytes(memoryview(unread)[LENGTH.size : end])
    del unread[:end]
    return raw
