"""The devices of this worker."""

from contextvars import ContextVar

DEVICE: ContextVar[str] = ContextVar("device", default="")
