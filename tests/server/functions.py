"""Functions for the tests of the mesh's promises."""

import numpy as np

import fnmesh
from fnmesh import op
from tests.server.support import FIRST, SECOND

ONE = np.int64(1)


def register(mesh, function, *examples):
    return mesh.register(fnmesh.trace(function).build(*examples).library)


def add(variable, amount):
    variable.assign_add(amount)
    return variable.read()


class Accounts:
    """A variable on each of two workers, whose sum every function here keeps at 100."""

    def __init__(self, mesh):
        self.mesh = mesh
        self.a = mesh.variable("a", np.int64(100), device=FIRST)
        self.b = mesh.variable("b", np.int64(0), device=SECOND)

    def read(self):
        return int(self.a.read()), int(self.b.read())

    def bind(self, function, *examples):
        """Returns what submits `function(a, b, *args)`."""
        registered = register(self.mesh, function, self.a, self.b, *examples)
        return lambda *args, **options: registered.submit(self.a, self.b, *args, **options)


def move(a, b, amount):
    a.assign_sub(amount)
    b.assign_add(amount)
    return b.read()


def move_through_gate(a, b, gate):
    """The first worker has written and reported by the time that the second waits at the gate."""
    before = a.read()
    a.assign_sub(ONE)
    with fnmesh.device(SECOND):
        b.assign_add(op.TestGate(before, gate) - before + ONE)
    return b.read()


def move_and_crash(a, b):
    a.assign_sub(ONE)
    with fnmesh.device(SECOND):
        b.assign_add(op.TestCrash(a.read()))


def spin_on_each(a, b):
    """An endless compiled loop on each worker, after a write."""
    move(a, b, ONE)
    ends = []
    for variable, device in ((a, FIRST), (b, SECOND)):
        with fnmesh.device(device):
            start = variable.read().astype(np.float32)
            ends += fnmesh.while_loop(lambda x: x > -2.0, lambda x: (op.Sin(x),), (start,))
    return ends


def spin_together(a, b):
    """An endless loop whose body spans the workers."""

    def body(balance):
        return (move(a, b, op.Sign(a.read() * a.read() + ONE)),)

    return fnmesh.while_loop(lambda balance: balance >= 0, body, (np.int64(0),))
