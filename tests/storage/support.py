"""What the storage tests share: a web server, checkpoints made by TensorFlow, and a check for errors."""

import re
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from fnmesh_protos.errors import Error

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


@contextmanager
def fails(code, pattern=None):
    with pytest.raises(Error, match=pattern) as caught:
        yield
    assert caught.value.code.name == code, caught.value


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype == object:
        assert actual.tolist() == expected.tolist()
    else:
        assert actual.tobytes() == expected.tobytes()


def save_with_tensorflow(prefix, whole=None, slices=()):
    """`slices` holds a key, a spec such as "4 2 0,2:-", and the values."""
    import tensorflow as tf

    rows = [(key, "", value) for key, value in (whole or {}).items()] + list(slices)
    keys, specs, values = zip(*rows)
    values = [tf.constant(value, tf.string if value.dtype == object else None) for value in values]
    tf.raw_ops.SaveV2(prefix=str(prefix), tensor_names=keys, shape_and_slices=specs, tensors=values)


def read_with_tensorflow(prefix):
    import tensorflow as tf

    reader = tf.train.load_checkpoint(str(prefix))
    dtypes = reader.get_variable_to_dtype_map()
    return {key: np.array(reader.get_tensor(key), dtype.as_numpy_dtype) for key, dtype in dtypes.items()}


class WebServer(ThreadingHTTPServer):
    """Serves a folder on loopback. Tests choose its manners, and see what it was asked for."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), lambda *args: _Handler(*args, directory=root))
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.ranges = True
        self.lists = False
        self.most_bytes = None
        self.hangs_up = False
        self.redirects = {}
        self.statuses = {}
        self.faults = []  # for the next requests in turn: None, "drop", "truncate", or a status and headers
        self.requests = []
        self.headers = []
        self.connections = 0

    def handle_error(self, request, client_address):
        """Clients hang up early on purpose."""


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.connections += 1

    def do_GET(self):
        server, file = self.server, Path(self.translate_path(self.path))
        server.requests.append(self.path)
        server.headers.append(self.headers)
        self._fault = server.faults.pop(0) if server.faults else None
        self.close_connection = server.hangs_up or self._fault in ("drop", "truncate")
        if self._fault == "drop":
            return
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if isinstance(self._fault, tuple):
            self._reply(*self._fault)
        elif self.path in server.redirects:
            self._reply(302, {"Location": server.redirects[self.path]})
        elif self.path in server.statuses:
            self._reply(server.statuses[self.path], {})
        elif file.is_dir() and not server.lists:
            self._reply(404, {})
        elif file.is_file() and server.hangs_up:
            self._reply(200, {"Content-Length": file.stat().st_size + 1}, file.read_bytes())
        elif file.is_file() and span and server.ranges:
            self._send_range(file.read_bytes(), int(span[1]), int(span[2]) + 1)
        elif file.is_file():
            self._reply(200, {}, file.read_bytes())
        else:
            super().do_GET()

    def _send_range(self, content, start, stop):
        body = content[start:stop][: self.server.most_bytes]
        span = f"bytes {start}-{start + len(body) - 1}/{len(content)}"
        self._reply(206 if body else 416, {"Content-Range": span, "ETag": f'"{hash(content)}"'}, body)

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if self._fault == "truncate" else body)

    def log_message(self, *args):
        """Keeps the tests' output quiet."""
