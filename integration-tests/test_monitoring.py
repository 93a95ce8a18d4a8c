"""The metrics, the dashboard and the alerts, with a real Prometheus that scrapes an overloaded server."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

import released
import soak
import traffic
from harness import wait_for

ROOT = Path(__file__).parents[1]
PROMETHEUS = ROOT / "deploy/prometheus"
PANELS = json.loads((ROOT / "deploy/grafana/shardline.json").read_text())["panels"]
ALERTS = yaml.safe_load((PROMETHEUS / "alerts.yaml").read_text())["groups"][0]["rules"]
NAME = r"\b(?:tgi|shardline)_[a-z_]+"


def tool(name):
    found = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    assert found, "run scripts/install-tools"
    return found


def promtool(*words, text=None):
    done = subprocess.run([tool("promtool"), *words], cwd=PROMETHEUS, input=text, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with traffic.serving(
        tmp_path_factory.mktemp("monitored"), "--max-concurrent-requests", 2, "--max-queued-requests", 0
    ) as server:
        yield server


@pytest.fixture(scope="module")
def query(server, tmp_path_factory):
    """Asks a Prometheus that has our configuration, but for its target and its pace, and has seen some traffic."""
    folder = tmp_path_factory.mktemp("prometheus")
    config = yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "2s", "evaluation_interval": "1s"}
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{server.port}"]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(PROMETHEUS / "alerts.yaml", folder)
    command = [tool("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with psutil.Popen([*command, "--web.listen-address=127.0.0.1:0"], cwd=folder) as process:
        try:
            port = wait_for(lambda: [c.laddr.port for c in process.net_connections() if not c.raddr], "its port")[0]

            def query(expression):
                address = f"http://127.0.0.1:{port}/api/v1/query"
                response = httpx.get(address, params={"query": expression}, trust_env=False, timeout=None)
                assert response.status_code in (200, 503), response.text  # 503 while it starts
                series = response.json()["data"]["result"] if response.is_success else []
                return [float(one["value"][1]) for one in series if one["value"][1] != "NaN"]

            def load():
                """Until Prometheus has seen every kind of event that needs no crash."""
                answers = soak.run(server, clients=4, seconds=1)["answers"]
                assert answers.keys() <= soak.ALLOWED
                counters = ('tgi_request_failure{err="overloaded"}', "shardline_cached_tokens_total")
                counters += ("shardline_image_encodings_total", "shardline_adapter_requests_total")
                return all(query(f"increase({counter}[10m]) > 0") for counter in counters)

            wait_for(lambda: query("up == 1"), "the first scrape")
            wait_for(load, "the load to show")
            yield query
        finally:
            process.terminate()


def test_the_configuration_is_valid_and_every_alert_passes_its_unit_test():
    for words in (("check", "config", "prometheus.yml"), ("test", "rules", "alerts.test.yaml")):
        status, output = promtool(*words)
        assert status == 0, output
    cases = yaml.safe_load((PROMETHEUS / "alerts.test.yaml").read_text())["tests"]
    fired = {check["alertname"] for case in cases for check in case["alert_rule_test"] if check.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in ALERTS}


@pytest.mark.parametrize("panel", PANELS, ids=[panel["title"] for panel in PANELS])
def test_each_query_of_the_dashboard_returns_data(query, panel):
    for target in panel["targets"]:
        expression = re.sub(r"\$__(rate_interval|range)", "10m", target["expr"]).replace("$instance", ".+")
        wait_for(lambda expression=expression: query(expression), expression)


@pytest.mark.parametrize("rule", ALERTS, ids=[rule["alert"] for rule in ALERTS])
def test_what_each_alert_watches_has_a_value(query, rule):
    watched = re.sub(r"^absent|\s(>|==) [\d.]+$", "", rule["expr"].strip())
    wait_for(lambda: query(watched), watched)


def test_an_overloaded_server_raises_no_alert_of_a_fault(query):
    """At any scrape so far. `ShardlineDown` is left out, because a busy machine may miss a scrape."""
    rules = {rule["alert"]: rule["expr"] for rule in ALERTS}

    def ever_true(alert):
        return query(f"count_over_time(({rules[alert]})[10m:1s])") != []

    wait_for(lambda: ever_true("ShardlineOverloaded"), "the overload")
    faults = ("ShardlineNotReady", "ShardlineRequestsFail", "ShardlineShardKeepsDying")
    assert [alert for alert in faults if ever_true(alert)] == []
    assert query("min_over_time(shardline_ready[10m])") == [1]
    assert query('sum(tgi_request_failure{err=~"generation|incomplete"})') == [0]


def test_prometheus_evaluates_the_rules_and_notices_the_overload(query):
    wait_for(lambda: query('ALERTS{alertname="ShardlineOverloaded"}'), "the alert")


@pytest.mark.usefixtures("query")
def test_promtool_objects_only_to_names_that_are_tgis(server):
    status, output = promtool("check", "metrics", text=server.http.get("/metrics").text)
    assert status in (0, 3), output  # 3: it parsed, with remarks
    assert [line for line in output.splitlines() if line and not line.startswith("tgi_")] == []


@pytest.mark.usefixtures("query")
def test_the_manual_lists_the_metrics_that_are_exported(server):
    exported = set(re.findall(r"^# TYPE (\w+)", server.http.get("/metrics").text, re.MULTILINE))
    manual = (ROOT / "docs/operations.md").read_text().split("\n## Metrics\n")[1].split("\n## ")[0]
    rows = [line.split("|")[1] for line in manual.splitlines() if line.startswith("| `")]
    assert exported == set(re.findall(NAME, " ".join(rows)))


@pytest.mark.usefixtures("query")
def test_the_released_metrics_remain_with_their_types_and_labels(server):
    released.assert_kept("metrics", released.metrics(server))
