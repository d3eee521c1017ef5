"""Holds the mesh to its model config, whether flags, a file or an RPC gave it."""

import asyncio
import functools
import logging
from collections.abc import Sequence

from google.protobuf.empty_pb2 import Empty
from grpc import StatusCode

from fnmesh_protos import model_files
from fnmesh_protos.errors import Error, failed_precondition
from fnmesh_protos.settings import ServingSettings
from fnmesh_protos.v1.journal_pb2 import Watch
from fnmesh_protos.v1.serving_config_pb2 import ModelConfig
from fnmesh_server.coordinator import Coordinator
from fnmesh_server.serving import config
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.changes import SetWatch
from fnmesh_server.state.membership import Membership
from fnmesh_server.state.model import EVERY_WORKER
from fnmesh_server.state.outcomes import CallKey
from fnmesh_server.state.resources import DEFAULT_NAMESPACE
from fnmesh_server.tasks import on_thread
from fnmesh_server.workflows.models.registry import ModelRegistry
from fnmesh_server.workflows.models.replicas import Replicas
from fnmesh_server.workflows.models.routing import RoutePublisher
from fnmesh_server.workflows.models.versions import Reconciler, Services
from fnmesh_storage.files import Access, Folder

log = logging.getLogger(__name__)

_CONCURRENT_LOADS = 4


class Watcher:
    def __init__(
        self,
        coordinator: Coordinator,
        catalog: Catalog,
        membership: Membership,
        registry: ModelRegistry,
        routes: RoutePublisher,
        access: Access,
        settings: ServingSettings,
    ) -> None:
        self._coordinator = coordinator
        self._catalog = catalog
        self._registry = registry
        self._routes = routes
        self._settings = settings
        # TensorFlow Serving lets a reload name any folder of its machine.
        self._access = access.with_prefixes("/") if settings.is_model_server else access
        self._trusted: set[str] = set()  # the base paths that the operator gave, which need no --allow
        replicas, loads = Replicas(catalog, membership), asyncio.Semaphore(_CONCURRENT_LOADS)
        self._services = Services(
            coordinator, catalog, registry, replicas, routes, settings, self._open, loads
        )
        self._reconcilers: dict[tuple[str, str], tuple[Reconciler, asyncio.Task[None]]] = {}
        self._one_at_a_time = asyncio.Lock()
        self._from_operator: Sequence[ModelConfig] | None = None

    async def start(self, models: Sequence[ModelConfig] | None) -> None:
        """Applies the operator's config, and returns once each of its models has been tried."""
        if models is not None:
            await self._apply_operators(models)
        self._polling = asyncio.create_task(self._poll_config())
        self._routes.has_started = True
        self.tick()
        await self._routes.publish()

    async def _poll_config(self) -> None:
        """Applies the config file whenever it changes. One that is wrong changes nothing."""
        said = ""
        while self._settings.config_file and self._settings.config_poll_seconds > 0:
            await asyncio.sleep(self._settings.config_poll_seconds)
            try:
                models = await on_thread(config.read_models, self._settings)
                if models is not None and models != self._from_operator:
                    await self._apply_operators(models)
                said = ""
            except Error as error:
                if said != (said := str(error)):
                    log.error("the model config stays as it was: %s", error)

    async def reload(self, namespace: str, models: Sequence[ModelConfig]) -> None:
        """Applies a client's config, and raises unless each of its models then has a version in service."""
        config.check_models(models)
        for model in models:
            self._open(model.base_path)
        reconcilers = await self._apply(namespace, models)
        if lacking := [name for name in reconcilers if not self._catalog.versions(namespace, name)]:
            reasons = "; ".join(f"{name}: {reconcilers[name].problem}" for name in lacking)
            raise Error(StatusCode.UNKNOWN, f"Some models did not become available: {reasons}")

    def tick(self) -> None:
        watches = self._catalog.watches()
        watched = {(watch.namespace, watch.config.name) for watch in watches}
        for key in self._reconcilers.keys() - watched:
            self._reconcilers.pop(key)[1].cancel()
        for key in watched if self._routes.has_started else ():
            self._reconciler(*key).tick()
        if (
            self._routes.has_started
            and not self._routes.is_ready
            and all(self._catalog.versions(*key) for key in watched)
        ):
            self._routes.is_ready = True
            self._routes.announce()

    def _reconciler(self, namespace: str, name: str) -> Reconciler:
        if (namespace, name) not in self._reconcilers:
            reconciler = Reconciler(self._services, namespace, name)
            self._reconcilers[namespace, name] = reconciler, asyncio.create_task(reconciler.follow())
        return self._reconcilers[namespace, name][0]

    def _open(self, base_path: str) -> Folder:
        if base_path not in self._trusted:
            return self._access.folder(base_path)
        return self._access.with_prefixes(base_path if model_files.is_url(base_path) else "/").folder(
            base_path
        )

    async def _apply_operators(self, models: Sequence[ModelConfig]) -> None:
        self._trusted.update(model.base_path for model in models)
        await self._apply(DEFAULT_NAMESPACE, models)
        self._from_operator = models

    async def _apply(self, namespace: str, models: Sequence[ModelConfig]) -> dict[str, Reconciler]:
        """Commits a config in place of the last, and waits until each of its models has been reconciled."""
        replicas = self._settings.replicas or EVERY_WORKER
        new: dict[str, Watch | None] = {
            model.name: Watch(namespace=namespace, config=model, replicas=replicas, is_from_config=True)
            for model in models
        }
        async with self._one_at_a_time:
            old = dict(self._catalog.namespace(namespace).watches)
            ended = [name for name, watch in old.items() if watch.is_from_config and name not in new]
            changed = {name: watch for name, watch in new.items() if old.get(name) != watch} | dict.fromkeys(
                ended
            )
            async with self._registry.locked(namespace, *changed):
                for model in models:
                    self._check_labels(namespace, model, old.get(model.name))
                drop = functools.partial(
                    self._registry.drop,
                    models=[
                        model for name in ended for model in self._catalog.versions(namespace, name).values()
                    ],
                    changes=[SetWatch(namespace, name, watch) for name, watch in changed.items()],
                    response=Empty(),
                )
                await self._coordinator.run_job(CallKey(), drop)
        for name in (
            model.name for model in models if model.HasField("logging_config") and model.name in changed
        ):
            log.warning("model %r: requests are not logged, so its logging_config has no effect", name)
        reconcilers = {name: self._reconciler(namespace, name) for name in new}
        await asyncio.gather(*(reconciler.reconcile() for reconciler in reconcilers.values()))
        await self._routes.publish()
        return reconcilers

    def _check_labels(self, namespace: str, model: ModelConfig, old: Watch | None) -> None:
        """Refuses to point a label at a version that cannot take requests, as TensorFlow Serving does."""
        for label, version in model.version_labels.items():
            before = None if old is None else old.config.version_labels.get(label)
            is_allowed = before == version or (before is None and self._settings.allows_early_labels)
            if not is_allowed and version not in self._catalog.versions(namespace, model.name):
                flag = ", or pass --allow_version_labels_for_unavailable_models" if before is None else ""
                raise failed_precondition(
                    f"Request to assign label to version {version} of model {model.name}, which is not "
                    "currently "
                    f"available for inference; load that version before it gets the label {label!r}{flag}"
                )
