"""Clients that move units between two workers without a pause, and the check of what they were told."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import fnmesh
from fnmesh import op
from tests.server.functions import ONE, register
from tests.server.support import FIRST, SECOND, eventually

_CLIENTS = 3


def transfer(a, b):
    """The second worker needs a tensor from the first."""
    a.assign_sub(ONE)
    with fnmesh.device(SECOND):
        b.assign(op.Neg(a.read()))
    return b.read()


class Load:
    def __init__(self, mesh, timeout=None):
        self.a = mesh.variable("a", np.int64(0), device=FIRST)
        self.b = mesh.variable("b", np.int64(0), device=SECOND)
        self.balances, self.errors = [], []
        self._mesh, self._timeout = mesh, timeout
        self._transfer = register(mesh, transfer, self.a, self.b).name
        self._stopping = threading.Event()

    def __enter__(self):
        self._threads = ThreadPoolExecutor(_CLIENTS)
        self._clients = [self._threads.submit(self._run) for _ in range(_CLIENTS)]
        return self

    def __exit__(self, *exception):
        self._stopping.set()
        self._threads.shutdown()
        for client in self._clients:
            client.result()

    def await_progress(self):
        goal = len(self.balances) + 30
        eventually(lambda: len(self.balances) >= goal, seconds=180)

    def await_error(self):
        before = len(self.errors)
        eventually(lambda: len(self.errors) > before, seconds=180)

    def assert_each_acknowledged_call_counted_once(self):
        """A lost write, or a second owner of a variable, would give some balance twice."""
        count, final = len(self.balances), self.b.read()
        in_doubt = sum("may or may not have taken effect" in error.message for error in self.errors)
        assert len(set(self.balances)) == count <= max(self.balances) <= final <= count + in_doubt
        assert self.a.read() == -final

    def _run(self):
        while not self._stopping.is_set():
            try:
                (balance,) = self._mesh.call(self._transfer, self.a, self.b, timeout=self._timeout)
                self.balances.append(int(balance))
            except fnmesh.Error as error:
                self.errors.append(error)
                self._stopping.wait(0.1)
