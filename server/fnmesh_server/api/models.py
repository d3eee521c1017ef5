"""Puts together the parts of the coordinator that keep models and answer for them."""

from collections.abc import Sequence

from fnmesh_protos.settings import ServingSettings
from fnmesh_protos.v1.serving_config_pb2 import BatchingParameters, ModelConfig
from fnmesh_server.api.direct_backend import DirectBackend
from fnmesh_server.api.model_calls import CoreBackend, RoutedCalls
from fnmesh_server.auth.callers import CALLER
from fnmesh_server.auth.calls import check_path
from fnmesh_server.cluster.links import WorkerLinks
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.monitoring.call_stats import CallStats, NoStats
from fnmesh_server.monitoring.profiling import Profiler
from fnmesh_server.serving.inference import Inference
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.membership import Membership
from fnmesh_server.workflows.models.registry import ModelRegistry
from fnmesh_server.workflows.models.repairing import Repairer
from fnmesh_server.workflows.models.replicas import Replicas
from fnmesh_server.workflows.models.routing import RoutePublisher
from fnmesh_server.workflows.models.targets import Targets
from fnmesh_server.workflows.models.watching import Watcher
from fnmesh_storage.files import Access


class Models:
    def __init__(
        self,
        coordinator: Coordinator,
        catalog: Catalog,
        membership: Membership,
        access: Access,
        links: WorkerLinks,
        profiler: Profiler,
        stats: CallStats | NoStats,
        settings: ServingSettings,
        batching: BatchingParameters | None,
    ) -> None:
        self._access = access
        self._gate = coordinator.gate
        self.replicas = Replicas(catalog, membership)
        self.targets = Targets(coordinator, catalog, membership)
        self.routes = RoutePublisher(catalog, membership, self.targets, batching)
        self.registry = ModelRegistry(coordinator, catalog, membership, self.routes)
        self.repairer = Repairer(coordinator, catalog, membership, self.registry, self.routes)
        self.watcher = Watcher(coordinator, catalog, membership, self.registry, self.routes, access, settings)
        self.backend = CoreBackend(coordinator, catalog, self.replicas, self.routes, self.targets)
        self._direct = DirectBackend(self.backend, self.routes, links, profiler, stats)
        self.inference = Inference(self._direct, stats, settings.checks_methods)
        self.calls = RoutedCalls(catalog, self.routes, self.backend, self.inference)

    async def reload(self, namespace: str, models: Sequence[ModelConfig], authorization: str) -> None:
        """Applies the model config that a client has sent."""
        caller, action = CALLER.get(), "HandleReloadConfigRequest"
        for model in models:
            check_path(caller, self._access, action, namespace, model.base_path)
        # Before it is applied, since it stays in force even if its models then fail to load.
        caller.changed(action, namespace, ",".join(model.name for model in models))
        await self.watcher.reload(namespace, models)

    def tick(self) -> None:
        self.routes.tick()
        self._direct.tick()
        # Until the workers have attached, replicas that are intact would look lost.
        if self._gate.is_open(is_for_model=True):
            self.repairer.tick()
            self.watcher.tick()
