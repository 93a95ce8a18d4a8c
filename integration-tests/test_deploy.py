"""The compose files, the Kubernetes manifests and the image's health check. scripts/check-image builds the image."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

import harness

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"
RESOURCES = yaml.safe_load((DEPLOY / "kubernetes/kustomization.yaml").read_text())["resources"]
MANIFESTS = {name: yaml.safe_load((DEPLOY / "kubernetes" / name).read_text()) for name in RESOURCES}
POD = MANIFESTS["deployment.yaml"]["spec"]["template"]
CONTAINER = POD["spec"]["containers"][0]
VARIABLES = {variable["name"]: variable["value"] for variable in CONTAINER["env"]}
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]


def succeeds(*command, text=None):
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", RESOURCES)
def test_a_manifest_fits_its_schema_and_a_misspelt_key_would_not(name):
    kubernetes_validate.validate(MANIFESTS[name], "1.34", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(
            MANIFESTS[name] | {"spec": MANIFESTS[name]["spec"] | {"slector": {}}}, "1.34", True
        )


def test_the_manifests_agree_on_labels_port_and_the_time_to_drain():
    labels = POD["metadata"]["labels"]
    assert MANIFESTS["service.yaml"]["spec"]["selector"] == labels
    assert MANIFESTS["disruption-budget.yaml"]["spec"]["selector"]["matchLabels"] == labels
    port = str(CONTAINER["ports"][0]["containerPort"])
    assert port == VARIABLES["PORT"] == POD["metadata"]["annotations"]["prometheus.io/port"]
    drain = CONTAINER["lifecycle"]["preStop"]["sleep"]["seconds"] + int(VARIABLES["GRACEFUL_TERMINATION_TIMEOUT"])
    assert drain < POD["spec"]["terminationGracePeriodSeconds"]


def test_the_compose_files_fit_their_schema_and_mount_files_that_exist():
    files = sorted(DEPLOY.glob("compose*.yaml"))
    succeeds(sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec", *files)
    mounts = [volume.split(":")[0] for service in SERVICES.values() for volume in service["volumes"]]
    assert {(DEPLOY / mount).exists() for mount in mounts if mount.startswith(".")} == {True}


def test_the_launcher_knows_every_variable_that_they_set():
    known = set(re.findall(r"\[env: (\w+)", " ".join(harness.run("--help").stdout.split())))
    assert {*VARIABLES, *SERVICES["shardline"]["environment"]} - known == {"HF_TOKEN"}  # which the hub's client reads


def test_the_dockerfiles_commands_and_the_scripts_pass_shellcheck():
    instructions = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    commands = re.findall(r"^RUN (?:--mount=\S+\s+)*(.+)", instructions, re.MULTILINE)
    assert commands
    succeeds("shellcheck", "--shell=sh", "-", text="\n".join(commands))
    succeeds("shellcheck", DEPLOY / "healthcheck", DEPLOY / "install-in-image")
    succeeds("shellcheck", *(ROOT / "scripts" / name for name in ("check-image", "install", "install-tools", "serve")))


def test_the_probes_answer_and_the_health_check_finds_the_port_as_the_launcher_does(llama_folder, tmp_path):
    def healthy(arguments, port, **more):
        (tmp_path / "cmdline").write_text("".join(f"{word}\0" for word in shlex.split(arguments)))
        environment = harness.environment({"PORT": str(port)} | more)
        return subprocess.run([DEPLOY / "healthcheck", tmp_path / "cmdline"], env=environment).returncode == 0

    with harness.Server(llama_folder, env={"API_KEY": "no probe has it"}) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.http.get(CONTAINER[probe]["httpGet"]["path"]).status_code == 200
        assert healthy("shardline --model-id 'a folder'", server.port)
        for flag in ("--port ", "--port=", "-p ", "-p"):
            assert healthy(f"shardline {flag}{server.port} --json-output", "none")
        assert healthy("shardline serve", "none", SAGEMAKER_BIND_TO_PORT=str(server.port))
        assert not healthy("shardline --port none", server.port)
