"""Tells the audit log of each call that wrote, and of each that the core refused for its role or quota."""

from collections.abc import Sequence

from grpc import StatusCode

from fnmesh_protos.errors import Error
from fnmesh_server.auth.callers import log_change, log_refusal
from fnmesh_server.monitoring.call_stats import identify
from fnmesh_server.state.outcomes import Reply
from fnmesh_server.transactions.actions import Send
from fnmesh_server.transactions.calls import Call
from fnmesh_server.transactions.quotas import QuotaError


class CallAuditor:
    def on_dispatch(self, call: Call, orders: Sequence[Send]) -> None:
        pass

    def on_end(self, call: Call, answer: Reply | Error) -> None:
        key, action = call.request.key, type(call.request.operation).__name__
        if not key.namespace:  # the coordinator's own
            return
        if not isinstance(answer, Error):
            if call.binding is not None and call.binding.writes_state:
                log_change(key.owner, action, key.namespace, identify(call)[1])
        elif answer.code is StatusCode.PERMISSION_DENIED or isinstance(answer, QuotaError):
            log_refusal(key.owner, action, key.namespace, answer)
