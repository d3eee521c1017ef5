"""The status page, in Chromium."""

import asyncio
import urllib.parse

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from fnmesh_protos.v1.mesh_pb2 import VariableInfo
from fnmesh_server.monitoring import charts
from fnmesh_server.monitoring.inventory import take_inventory
from fnmesh_server.monitoring.model_stats import Period
from fnmesh_server.state.catalog import Catalog
from fnmesh_server.state.changes import SetResource
from fnmesh_server.state.membership import Membership
from fnmesh_server.state.resources import Resource, ResourceKey, Scope
from fnmesh_server.workflows.models.replicas import Replicas
from tests.functions import function, node, unary
from tests.models.conftest import doubler  # noqa: F401
from tests.monitoring.support import WORKERS, program
from tests.server.support import PATIENCE, eventually, refused
from tests.serving.conftest import plus  # noqa: F401

HOSTILE = "\"'><img src=x onerror=alert(1)></code><script>alert(2)</script>{{7*7}}&name=#"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture
def page(server):
    """It fails the test on any dialog, complaint in the console, or request to another place."""
    trouble = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        page = browser.new_page(http_credentials={"username": "operator", "password": server.token})
        page.set_default_timeout(1000 * PATIENCE)
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("request", lambda request: request.url.startswith(server.url) or trouble.append(request.url))
        yield page
    assert trouble == []


def test_hostile_names_stay_text_and_their_plans_are_drawn(server, page, doubler):  # noqa: F811
    with server.connect(namespace=HOSTILE) as mesh:
        mesh.register(function(HOSTILE, node("<script>", "Neg", "x"), result="<script>:y:0"))(
            1, call_id=HOSTILE
        )
        mesh.load(doubler, name=HOSTILE)
        mesh.variable(HOSTILE, np.zeros((1000, 1000), np.float32), shards=2)
        mesh.variable("\u202e" + "W" * 200, np.zeros(1 << 18))
        with refused("NOT_FOUND"):
            mesh.call(HOSTILE + "\0" * 100_000)
    response = page.goto(server.url)
    assert response.headers["content-security-policy"].startswith("default-src 'none';")
    assert len(response.body()) < 100_000
    for section in ("functions", "models", "variables", "errors", "calls"):
        assert HOSTILE in page.locator(f"#{section}").inner_text()
    assert "2 shards" in page.locator("#variables").inner_text()
    assert r"\u202eWWW" in page.locator("#variables").inner_text()
    expect(page.locator("#workers .badge")).to_have_text(["up", "up"])
    assert page.locator("script, img:not(details img)").count() == 0
    assert page.locator("section").evaluate_all("all => all.every(s => s.scrollWidth <= s.clientWidth)")
    for section in ("models", "functions"):
        details = page.locator(f"#{section} tr", has_text=HOSTILE).locator("details").first
        details.locator("summary").click()
        expect(details.locator("img")).not_to_have_js_property("naturalWidth", 0, timeout=1000 * PATIENCE)
    page.goto(urllib.parse.urljoin(server.url, details.locator("a").get_attribute("href")))
    assert "<script>" in page.locator("text").all_text_contents()


def test_a_model_shows_its_versions_replicas_and_charts(server, mesh, page, plus):  # noqa: F811
    model = mesh.load(plus[2], name="charted", replicas=2, batching={})
    row = page.locator("#models tbody", has_text="charted")

    def has_charts():
        model.signatures["serving_default"](x=[[1]])
        page.goto(server.url)
        # A batch counts as it starts and its request as it ends, so their lines can begin a period apart.
        return row.locator("figure path.first:not([d=''])").count() == 3

    eventually(has_charts)
    assert row.locator("td.number").first.inner_text() == "2"
    assert "Rows in a batch mean 1.0" in row.inner_text()
    assert row.locator("path.first").evaluate_all("all => all.every(path => path.getBBox().x > 0)")
    model.unload()


def test_a_chart_grows_by_the_minute_and_draws_no_line_for_no_failures():
    for periods, minutes in ((12, 1), (24, 2), (60, 5)):
        rates, _ = charts.of_model([Period(3, 0, 0.1, 0.2, None)] * periods)
        every, failed = (line.path for line in rates.lines)
        assert (rates.minutes, failed) == (minutes, "")
        assert every.startswith("M0.0 0.0") and every.endswith("L300.0 0.0")


def test_only_a_function_that_has_run_has_a_picture(server, mesh):
    negate = mesh.register(unary("negate"))
    query = f"plan.svg?namespace={mesh.namespace}&name="
    assert [server.get(query + rest).status for rest in ("negate", "absent", "negate&model=absent")] == [
        404
    ] * 3
    negate(1)
    assert "Plan of negate" in server.get(query + "negate").text


def test_an_inventory_of_many_variables_lists_few_and_lets_the_loop_turn():
    catalog = Catalog()
    for size in range(100_000):
        info = VariableInfo(name=f"v{size}", size=size, device=f"{WORKERS[0]}/device:CPU:0", lost=size == 7)
        catalog.apply(SetResource(Resource(ResourceKey(Scope("default"), info.name), size, info)))

    async def count_turns():
        turns, taking = 0, asyncio.create_task(take_inventory(catalog, Replicas(catalog, Membership())))
        while not taking.done():
            turns += 1
            await asyncio.sleep(0)
        return turns, taking.result()

    turns, inventory = asyncio.run(count_turns())
    assert (inventory.variables.count, inventory.lost) == (100_000, 1)
    assert [info.size for _, info in inventory.variables.entries()] == [7, *range(99_999, 99_950, -1)]
    assert turns > 100
