"""One step of each of cuDNN's cells, and its gradient.

A step takes the products of the gates' weights with the input and with the hidden state, biases included.
The hidden state is the first of the states.
"""

from dataclasses import dataclass
from typing import ClassVar, Protocol

from fnmesh_graph.rewrites.gate_order import MIOPEN
from fnmesh_worker.kernels.recurrent.steps import Arrays, join_gates, sigmoid, split_gates
from fnmesh_worker.kernels.registry import Array, Xp


class Cell(Protocol):
    state_count: ClassVar[int]

    @property
    def order(self) -> str:
        """A letter for each gate, as the weights list them."""

    def forward(self, xp: Xp, by_input: Array, by_hidden: Array, state: Arrays) -> tuple[Arrays, Arrays]:
        """Returns the new state, and what `backward` needs."""

    def backward(self, xp: Xp, saved: Arrays, grads: Arrays) -> tuple[Array, Array, Arrays]:
        """Returns the gradients of `by_input`, of `by_hidden`, and of the state where it is used directly."""


@dataclass(frozen=True)
class Lstm:
    order: str
    state_count: ClassVar[int] = 2

    def forward(self, xp: Xp, by_input: Array, by_hidden: Array, state: Arrays) -> tuple[Arrays, Arrays]:
        gates = split_gates(by_input + by_hidden, self.order)
        i, f, o = (sigmoid(xp, gates[name]) for name in "ifo")
        candidate = xp.tanh(gates["c"])
        cell = f * state[1] + i * candidate
        squashed = xp.tanh(cell)
        return (o * squashed, cell), (i, f, o, candidate, squashed, state[1])

    def backward(self, xp: Xp, saved: Arrays, grads: Arrays) -> tuple[Array, Array, Arrays]:
        i, f, o, candidate, squashed, old_cell = saved
        of_hidden, of_cell = grads
        of_cell = of_cell + of_hidden * o * (1 - squashed * squashed)
        gates = join_gates(
            xp,
            self.order,
            i=of_cell * candidate * i * (1 - i),
            f=of_cell * old_cell * f * (1 - f),
            c=of_cell * i * (1 - candidate * candidate),
            o=of_hidden * squashed * o * (1 - o),
        )
        return gates, gates, (xp.zeros_like(of_hidden), of_cell * f)


@dataclass(frozen=True)
class Gru:
    """The reset gate applies after the product with the hidden state."""

    order: str
    state_count: ClassVar[int] = 1

    def forward(self, xp: Xp, by_input: Array, by_hidden: Array, state: Arrays) -> tuple[Arrays, Arrays]:
        x, h = split_gates(by_input, self.order), split_gates(by_hidden, self.order)
        reset, update = (sigmoid(xp, x[name] + h[name]) for name in "rz")
        candidate = xp.tanh(x["h"] + reset * h["h"])
        return (update * state[0] + (1 - update) * candidate,), (reset, update, candidate, h["h"], state[0])

    def backward(self, xp: Xp, saved: Arrays, grads: Arrays) -> tuple[Array, Array, Arrays]:
        (reset, update, candidate, product, old), (grad,) = saved, grads
        h = grad * (1 - update) * (1 - candidate * candidate)
        r = h * product * reset * (1 - reset)
        z = grad * (old - candidate) * update * (1 - update)
        by_input, by_hidden = (join_gates(xp, self.order, r=r, z=z, h=last) for last in (h, h * reset))
        return by_input, by_hidden, (grad * update,)


@dataclass(frozen=True)
class Plain:
    uses_tanh: bool  # or else Relu
    order: str = "h"
    state_count: ClassVar[int] = 1

    def forward(self, xp: Xp, by_input: Array, by_hidden: Array, state: Arrays) -> tuple[Arrays, Arrays]:
        total = by_input + by_hidden
        hidden = xp.tanh(total) if self.uses_tanh else xp.maximum(total, 0)
        return (hidden,), (hidden,)

    def backward(self, xp: Xp, saved: Arrays, grads: Arrays) -> tuple[Array, Array, Arrays]:
        (hidden,), (grad,) = saved, grads
        gate = grad * (1 - hidden * hidden) if self.uses_tanh else xp.where(hidden > 0, grad, 0)
        return gate, gate, (xp.zeros_like(grad),)


# By `rnn_mode`.
CELLS: dict[str, Cell] = {
    "lstm": Lstm("ifco"),
    "gru": Gru("rzh"),
    "rnn_tanh": Plain(uses_tanh=True),
    "rnn_relu": Plain(uses_tanh=False),
    f"lstm{MIOPEN}": Lstm("ifoc"),
    f"gru{MIOPEN}": Gru("zrh"),
}
