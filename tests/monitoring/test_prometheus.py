"""The files under deploy/, judged by Prometheus itself."""

import json
import re
import subprocess
import urllib.parse

import pytest
import yaml

from tests.monitoring.support import get, program
from tests.server.support import ROOT, eventually, free_port

FOLDER = ROOT / "deploy/prometheus"
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((ROOT / "deploy/grafana/fnmesh.json").read_text())["panels"]


def promtool(*args, text=None):
    done = subprocess.run([program("promtool"), *args], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_has_a_unit_test_that_passes():
    promtool("test", "rules", FOLDER / "alerts_test.yml")
    tested = re.findall(r"alertname: (\w+)", (FOLDER / "alerts_test.yml").read_text())
    assert tested == [rule["alert"] for rule in RULES]


def test_the_alerts_for_a_standby_pass_their_unit_test():
    promtool("test", "rules", FOLDER / "standby_alerts_test.yml")
    promtool("check", "config", "--syntax-only", FOLDER / "standby.yml")


def test_the_metrics_follow_the_conventions(server):
    promtool("check", "metrics", text=server.get("metrics").text)


@pytest.fixture
def query(server, tmp_path):
    """Asks a Prometheus that has scraped the mesh. Its configuration is ours, but for places and times."""
    config = yaml.safe_load((FOLDER / "prometheus.yml").read_text())
    (job,) = config["scrape_configs"]
    job["static_configs"][0]["targets"] = [urllib.parse.urlsplit(server.url).netloc]
    job["authorization"]["credentials_file"] = "token"
    config["global"]["scrape_interval"] = "1s"
    (tmp_path / "token").write_text(server.token)
    (tmp_path / "alerts.yml").symlink_to(FOLDER / "alerts.yml")
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    promtool("check", "config", tmp_path / "prometheus.yml")
    address = f"127.0.0.1:{free_port()}"
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]

    def query(expression):
        response = get(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}")
        assert response.status == 200, f"{expression}: {response.text}"
        return json.loads(response.text)["data"]["result"]

    def has_scraped():
        assert process.poll() is None
        try:
            return get(f"http://{address}/-/ready").status == 200 and query("fnmesh_info")
        except OSError:
            return False

    with subprocess.Popen([program("prometheus"), *options], cwd=tmp_path) as process:
        try:
            eventually(has_scraped)
            yield query
        finally:
            process.kill()


def test_every_query_parses_and_selects_series_that_exist(query):
    instance = query("fnmesh_info")[0]["metric"]["instance"]
    expressions = [item["expr"] for item in (*RULES, *(t for panel in PANELS for t in panel["targets"]))]
    for written in expressions:
        expression = written.replace("$instance", instance).replace("$__rate_interval", "1m")
        query(expression)
        selectors = re.findall(r"\b(?:fnmesh_\w+|up(?={))(?:{[^}]*})?", expression)
        assert selectors, expression
        assert [selector for selector in selectors if not query(selector)] == []
