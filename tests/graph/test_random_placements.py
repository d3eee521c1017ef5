"""Random programs give the same results however they are placed, and never deadlock."""

import contextlib
import functools
import random

import numpy as np
import pytest

import fnmesh

WORKERS = 3


class Program:
    """Draws its operations from one seed and its devices from another. It can also run as plain NumPy."""

    def __init__(self, seed, placement):
        self.seed, self.placement = seed, placement

    def block(self, seed, values, variables, depth):
        draw, place = random.Random(seed), random.Random(f"{seed} {self.placement}")
        values = list(values)

        def nested(inner, key, *own):
            return self.block(f"{inner}{key}", [*values, *own], variables, depth + 1)

        for _ in range(draw.randint(1, 12 >> depth)):
            a, b, variable, inner = (
                draw.choice(values),
                draw.choice(values),
                draw.choice(variables),
                draw.random(),
            )
            kind = draw.choice(
                ["add", "mul", "add", "constant", "read", "assign", "update", "check"]
                + ["branch", "loop"] * (depth < 2)
            )
            with self.device(place.choice([None, *range(WORKERS)])):
                values += self.step(kind, a, b, variable, functools.partial(nested, inner))
        return [values[-1], draw.choice(values)]

    def step(self, kind, a, b, variable, block):
        match kind:
            case "add":
                return [(a + b) % 1009]
            case "mul":
                return [a * b % 1009]
            case "constant":
                return [self.constant(7)]
            case "read":
                return [variable.read()]
            case "assign":
                variable.assign(a)
            case "update":
                variable.assign((variable.read() + a) % 1009)
            case "check":
                self.check(a >= 0)
            case "branch":
                return list(self.cond(a % 2 == 0, lambda: block("then"), lambda: block("else")))
            case "loop":
                return list(
                    self.loop(
                        lambda i, x, y: i < a % 4 * 12,
                        lambda i, x, y: (i + 1, *block("body", x, y)),
                        (self.constant(0), a, b),
                    )[1:]
                )
        return []

    def main(self, x, y, u, v, w):
        return self.block(self.seed, [x, y], [u, v, w], 0)


class Traced(Program):
    cond, loop = staticmethod(fnmesh.cond), staticmethod(fnmesh.while_loop)

    def device(self, task):
        return (
            contextlib.nullcontext()
            if task is None
            else fnmesh.device(f"/task:{task if self.placement else 0}")
        )

    def constant(self, value):
        return fnmesh.op.Identity(np.int64(value))

    def check(self, condition):
        fnmesh.op.Assert(condition, [condition])


class Direct(Program):
    constant = staticmethod(np.int64)

    class Variable:
        def __init__(self, value):
            self.assign(value)

        def assign(self, value):
            self.value = value

        def read(self):
            return self.value

    def device(self, task):
        return contextlib.nullcontext()

    def check(self, condition):
        assert condition

    def cond(self, condition, if_true, if_false):
        return if_true() if condition else if_false()

    def loop(self, condition, body, state):
        while condition(*state):
            state = body(*state)
        return state


@pytest.fixture(scope="module")
def mesh():
    with fnmesh.local(workers=WORKERS) as mesh:
        yield mesh


@pytest.mark.parametrize("seed", range(30))
def test_any_placement_gives_the_one_worker_result(mesh, seed):
    args = np.int64(seed * 7 + 1), np.int64(seed + 2)
    local = [Direct.Variable(np.int64(i)) for i in range(3)]
    wanted = [*Direct(seed, 0).main(*args, *local), *(variable.read() for variable in local)]
    for placement in range(3):
        homes = random.Random(seed + placement).choices(range(WORKERS) if placement else [0], k=3)
        variables = [
            mesh.variable(f"{seed}/{placement}/{i}", np.int64(i), f"/task:{task}")
            for i, task in enumerate(homes)
        ]
        built = fnmesh.trace(Traced(seed, placement).main).build(*args, *variables)
        results = mesh.register(built.library)(*args, *variables, timeout=120)
        assert [*results, *(variable.read() for variable in variables)] == wanted
