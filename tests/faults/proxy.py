"""A TCP relay between two ports on loopback, whose connections a test can cut."""

import contextlib
import socket
import threading
import time


class Proxy:
    def __init__(self, port):
        self.pause = 0  # the seconds that each block takes, as on a slow link
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = set()
        self._fatal = self._held = None
        self._is_passing = threading.Event()
        self._is_passing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        _shut(self._listener)
        self._listener.close()
        self.cut()
        self._is_passing.set()

    def cut(self):
        for connection in list(self._sockets):
            _shut(connection)

    def cut_at_next(self, what):
        """Cuts a connection in place of passing on the next "request" or "answer"."""
        self._fatal = what

    @contextlib.contextmanager
    def silenced(self):
        """Holds every byte back for the block, with no error at either end, as a cut cable does."""
        self._is_passing.clear()
        try:
            yield
        finally:
            self._is_passing.set()

    @contextlib.contextmanager
    def holding(self, what, mark):
        """For the block, holds back the next "request" that has some bytes in it, or else its "answer"."""
        self._held, self._mark, self._marked, self.is_holding = what, mark, None, False
        try:
            yield
        finally:
            self._held = None

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[near], daemon=True).start()

    def _relay(self, near):
        with near, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as far:
            self._sockets |= {near, far}
            back = threading.Thread(target=self._copy, args=[far, near, "answer"], daemon=True)
            back.start()
            self._copy(near, far, "request")
            back.join()
            self._sockets -= {near, far}

    def _copy(self, source, sink, what):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self._is_passing.wait()
                time.sleep(self.pause)
                if self._held and what == "request" and self._mark in data:
                    self._marked = source
                while self._held == what and self._marked in (source, sink):
                    self.is_holding = True
                    time.sleep(0.01)
                if self._fatal == what:
                    self._fatal = None
                    break
                sink.sendall(data)
        self._is_passing.wait()
        _shut(source)
        _shut(sink)


def _shut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
