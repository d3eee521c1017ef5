"""The local socket: a Unix socket that spares gRPC's threads for clients on the coordinator's machine.

It carries one call at a time. The client first sends the secret that the OpenShortcut RPC gave it. Then each
side sends frames of a CallStream, each after its length, and the bytes of large results follow theirs raw.
While a call lasts, the coordinator sends a length of 0 every second.
"""

import os
import socket
import struct
from typing import Any

LENGTH = struct.Struct("<I")
SECRET_BYTES = 32
_CREDENTIALS = struct.Struct("iII")


def address_of(name: str) -> str:
    """Returns an abstract address, which leaves no file behind."""
    return f"\0{name}"


def is_own_user(connection: Any) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())
