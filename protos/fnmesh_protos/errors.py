"""The one exception that every failure becomes, and its trip between processes."""

from typing import Any

from grpc import StatusCode


class Error(Exception):
    """A failure, with TensorFlow's status code and, where known, the place where it happened."""

    def __init__(
        self,
        code: StatusCode,
        message: str,
        function: str | None = None,
        node: str | None = None,
        worker: str | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.function = function
        self.node = node
        self.worker = worker
        self.source: str | None = None  # the lines of the user's code that made the node

    def at(
        self, *, function: str | None = None, node: str | None = None, worker: str | None = None
    ) -> "Error":
        """Fills in the parts of the place that are still unknown: the innermost report wins."""
        self.function = self.function or function
        self.node = self.node or node
        self.worker = self.worker or worker
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.message), vars(self)

    def __str__(self) -> str:
        parts = {"node": self.node, "function": self.function, "worker": self.worker}
        place = ", ".join(f"{kind} {name}" for kind, name in parts.items() if name)
        text = f"{self.message} [{place}]" if place else self.message
        return f"{text}\nThe node was made at:\n{self.source}" if self.source else text


def invalid(message: str) -> Error:
    return Error(StatusCode.INVALID_ARGUMENT, message)


def unimplemented(message: str) -> Error:
    return Error(StatusCode.UNIMPLEMENTED, message)


def not_found(message: str) -> Error:
    return Error(StatusCode.NOT_FOUND, message)


def failed_precondition(message: str) -> Error:
    return Error(StatusCode.FAILED_PRECONDITION, message)


def exhausted(message: str) -> Error:
    return Error(StatusCode.RESOURCE_EXHAUSTED, message)


def unavailable(message: str) -> Error:
    return Error(StatusCode.UNAVAILABLE, message)


def data_loss(message: str) -> Error:
    return Error(StatusCode.DATA_LOSS, message)
