"""Runs the coordinator's own requests to a model as a front end does: straight on a worker, if it can."""

from collections.abc import Sequence

from fnmesh_protos.tensors import Tensor
from fnmesh_server.api.model_calls import CoreBackend
from fnmesh_server.cluster.links import WorkerLinks
from fnmesh_server.monitoring.call_stats import CallStats, NoStats
from fnmesh_server.monitoring.profiling import Profiler
from fnmesh_server.serving.direct import DirectLinks
from fnmesh_server.serving.methods import ModelCall
from fnmesh_server.serving.routes import RouteTable
from fnmesh_server.workflows.models.routing import RoutePublisher


class DirectBackend:
    def __init__(
        self,
        core: CoreBackend,
        routes: RoutePublisher,
        links: WorkerLinks,
        profiler: Profiler,
        stats: CallStats | NoStats,
    ) -> None:
        self._core = core
        self._routes = routes
        self._links = links
        self._profiler = profiler
        self._stats = stats
        self._direct: DirectLinks | None = None  # made for the first request
        self._generation = 0  # of the routes that the links follow
        # The workers that have had a target. Calls may still run on one whose last target has gone.
        self._used: set[str] = set()
        routes.own_busy_workers = lambda: self._direct.busy_workers() if self._direct else ()

    @property
    def routes(self) -> RouteTable:
        return self._routes.table

    async def run(self, call: ModelCall) -> Sequence[Tensor]:
        # Only the core knows calls by their ids, and records profiles.
        may_pass = call.version.targets and not call.call_id and not self._profiler.is_recording
        if may_pass and (outputs := await self._follow_routes().run(call)) is not None:
            self._stats.on_tensors(call.inputs, outputs)
            return outputs
        return await self._core.run(call)

    def tick(self) -> None:
        """Leaves a worker that has been given up, so that the calls which wait for it go elsewhere."""
        if self._direct is not None:
            self._follow_routes()

    def _follow_routes(self) -> DirectLinks:
        security, routes = self._links.security, self._routes.routes
        if self._direct is None:
            self._direct = DirectLinks(security, self._links.budget.allocate)
        if routes.generation != self._generation:
            self._generation = routes.generation
            versions = (version for model in routes.models for version in model.versions)
            self._used.update(target.worker for version in versions for target in version.targets)
            addresses = {name: address for name, address in routes.workers.items() if name in self._used}
            self._direct.update(addresses, security.secret, "127.0.0.1")
        return self._direct
