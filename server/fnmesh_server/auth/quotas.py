"""The quotas of the namespaces, and the count of their calls in flight. The core enforces that of memory."""

from collections import Counter
from collections.abc import Iterable

from fnmesh_protos.errors import Error, exhausted
from fnmesh_protos.policy import EVERY_NAMESPACE
from fnmesh_protos.v1.policy_pb2 import Quota
from fnmesh_server import limits
from fnmesh_server.auth.callers import CALLER

_NONE = Quota()


class Quotas:
    def __init__(self) -> None:
        self._quotas: dict[str, Quota] = {}
        self._calls: Counter[str] = Counter()  # in flight, by namespace
        self._bytes: Counter[str] = Counter()  # the arguments of those

    def apply(self, quotas: Iterable[Quota]) -> None:
        self._quotas = {quota.namespace: quota for quota in quotas}

    def of(self, namespace: str) -> Quota:
        return self._quotas.get(namespace) or self._quotas.get(EVERY_NAMESPACE, _NONE)

    def memory(self, namespace: str) -> int:
        return self.of(namespace).memory

    def enter(self, namespace: str, size: int, is_retry: bool = False) -> None:
        """Counts a call whose arguments have so many bytes, or refuses it. The empty namespace has no quota.

        A refusal says that a call had no effect, so a retry gets more room, to reach its outcome.
        """
        if namespace and (error := self._refusal(namespace, size, 2 if is_retry else 1)):
            raise CALLER.get().refused("Call", namespace, error)
        self._calls[namespace] += 1
        self._bytes[namespace] += size

    def leave(self, namespace: str, size: int) -> None:
        self._calls[namespace] -= 1
        self._bytes[namespace] -= size
        if not self._calls[namespace]:
            del self._calls[namespace], self._bytes[namespace]

    def _refusal(self, namespace: str, size: int, slack: int) -> Error | None:
        quota, calls, held = self.of(namespace), self._calls[namespace], self._bytes[namespace]
        if quota.calls and calls >= slack * quota.calls:
            return exhausted(
                f"the namespace {namespace!r} has used its quota of {quota.calls:,} calls in flight; "
                "wait for some of them, and try again"
            )
        if quota.memory and size > limits.SMALL_CALL_BYTES and held + size > slack * quota.memory:
            return exhausted(
                f"the arguments take {size:,} bytes and those of other calls in {namespace!r} {held:,}, "
                f"but its quota of memory is {quota.memory:,}; send less at once"
            )
        return None
