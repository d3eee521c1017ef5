"""The status page, and the pictures of plans that it links to."""

import asyncio
import functools
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import jinja2
from aiohttp import web

from fnmesh_graph.library import Entry
from fnmesh_graph.pictures import labels, svg
from fnmesh_protos import dtypes
from fnmesh_protos.tensors import describe_shape
from fnmesh_protos.tf.graph_pb2 import OpDef
from fnmesh_protos.v1.mesh_pb2 import VariableInfo
from fnmesh_server.auth.callers import CALLER
from fnmesh_server.monitoring import charts
from fnmesh_server.monitoring.inventory import HeldModel, take_inventory
from fnmesh_server.monitoring.monitor import Monitor
from fnmesh_server.planning.cache import PlanCache
from fnmesh_server.planning.planner import Plan
from fnmesh_server.state.model import Model
from fnmesh_server.workflows import explaining

_ASSETS = files(__package__) / "assets"
_MAX_TEXT = 1000


class Page:
    def __init__(self, monitor: Monitor, plans: PlanCache) -> None:
        self._monitor = monitor
        self._catalog = monitor.catalog
        self._plans = plans
        # One thread, so that however many look, they take little from the calls.
        self._thread = ThreadPoolExecutor(1, "pictures")
        self._pictures: weakref.WeakKeyDictionary[Plan, asyncio.Future[str]] = weakref.WeakKeyDictionary()
        templates = jinja2.Environment(
            autoescape=True, undefined=jinja2.StrictUndefined, finalize=_visible, trim_blocks=True
        )
        templates.filters.update(
            size=labels.short_size,
            device=labels.short_device,
            duration=labels.short_duration,
            argument=_argument,
            type=_type,
        )
        self._template = templates.from_string((_ASSETS / "status.html").read_text("utf-8"))
        self._style = (_ASSETS / "status.css").read_text("utf-8")

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._page),
            web.get("/status.css", self._css),
            web.get("/plan.svg", self._picture),
            web.get("/favicon.ico", _no_icon),
        ]

    async def _page(self, request: web.Request) -> web.Response:
        inventory = await take_inventory(self._catalog, self._monitor.replicas)
        text = self._template.render(
            status=self._monitor.status(inventory),
            inventory=inventory,
            models=sorted(inventory.models.entries(), key=lambda entry: self._concern(*entry), reverse=True),
            plan_of=self._plan_of,
            entry_of=_entry_of,
            stats_of=self._monitor.stats.models.get,
            failures_of=self._monitor.routes.failures,
            labels_of=self._labels_of,
            charts_of=charts.of_model,
        )
        return web.Response(text=text, content_type="text/html")

    async def _css(self, request: web.Request) -> web.Response:
        return web.Response(text=self._style, content_type="text/css")

    async def _picture(self, request: web.Request) -> web.Response:
        namespace, name = request.query.get("namespace", ""), request.query.get("name", "")
        CALLER.get().require_namespace(namespace, request.path)
        held = self._catalog.namespace(namespace)
        if "model" not in request.query:
            entry = held.library.entries.get(name)
        else:
            versions = held.models.get(request.query["model"])
            model = versions[max(versions)] if versions else None
            entry = _entry_of(model, name) if model is not None and name in model.signatures else None
        if entry is None or (plan := self._plan_of(entry)) is None:
            raise web.HTTPNotFound(text="there is no such plan; a function has one once it has been called\n")
        if plan not in self._pictures:
            draw = functools.partial(_draw, plan, name)
            self._pictures[plan] = asyncio.get_running_loop().run_in_executor(self._thread, draw)
        return web.Response(text=await asyncio.shield(self._pictures[plan]), content_type="image/svg+xml")

    def _concern(self, namespace: str, held: HeldModel) -> tuple[bool, bool]:
        """Ranks a model that is in trouble first, and then one that is taking requests."""
        stats = self._monitor.stats.models.get(namespace, held.name)
        is_down = not held.versions or any(info.lost for _, info in held.versions)
        return (
            is_down or bool(self._monitor.routes.failures(namespace, held.name)),
            bool(stats and stats.history and stats.history[-1].rate),
        )

    def _labels_of(self, model: Model) -> list[str]:
        watch = self._catalog.namespace(model.namespace).watches.get(model.name)
        named = {} if watch is None else watch.config.version_labels
        return sorted(label for label, version in named.items() if version == model.version)

    def _plan_of(self, entry: Entry) -> Plan | None:
        return self._plans.latest_plan(entry.identity)


async def _no_icon(request: web.Request) -> web.Response:
    return web.Response(status=204)


def _draw(plan: Plan, name: str) -> str:
    return svg.draw(explaining.describe(plan, name))


def _entry_of(model: Model, signature: str) -> Entry:
    return model.library.entry(model.signatures[signature].function)


def _visible(value: object) -> object:
    """Returns a user's text kept short, and with nothing invisible that could disguise it or its
    neighbours.
    """
    if type(value) is not str:
        return value  # a number, or the template's own markup
    if not (text := value[:_MAX_TEXT]).isprintable():
        text = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    return text + "…" * (len(value) > _MAX_TEXT)


def _argument(arg: OpDef.ArgDef) -> str:
    return f"{arg.name}: {dtypes.name(dtypes.from_enum(arg.type)) if arg.type else arg.type_attr or 'list'}"


def _type(info: VariableInfo) -> str:
    dtype = dtypes.from_enum(info.dtype)
    return "table" if dtype == dtypes.RESOURCE else dtypes.name(dtype) + describe_shape(info.shape)
