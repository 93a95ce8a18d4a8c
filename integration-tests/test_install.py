"""`scripts/serve` with the real uv, on a stand-in project. Every index is a mock on loopback that forwards nothing."""

import io
import os
import shutil
import ssl
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import shutil, sys
def build_wheel(folder, *args, **options):
    print("Compiling shardline-router", file=sys.stderr)
    shutil.copy("shardline-1-py3-none-any.whl", folder)
    return "shardline-1-py3-none-any.whl"
"""
# The installed command says which torch it got, and its flags.
COMMAND = "import importlib.metadata, sys\ndef main(): print(importlib.metadata.version('torch'), *sys.argv[1:])"


def wheel(name, version, requires="", module="", scripts=""):
    data, info = io.BytesIO(), f"{name}-{version}.dist-info"
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr(f"{name}.py", module)
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/entry_points.txt", f"[console_scripts]\n{scripts}")
        archive.writestr(f"{info}/RECORD", "")
    return data.getvalue()


class Index(BaseHTTPRequestHandler):
    """The default index; and, as the HTTPS proxy, the one that uv asks for the CPU build."""

    version = "2.11"

    def do_GET(self):
        link = f'<a href="/torch-{self.version}-py3-none-any.whl">torch</a>'
        body = wheel("torch", self.version) if self.path.endswith(".whl") else link.encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def do_CONNECT(self):
        self.server.tunnels += 1
        self.send_response(200 if self.server.reachable else 502)
        self.end_headers()
        if self.server.reachable:
            with self.tls(self.path.partition(":")[0]).wrap_socket(self.connection, server_side=True) as secure:
                CpuIndex(secure, self.client_address, self.server)

    def tls(self, host):
        stem = self.server.folder / str(self.client_address[1])
        authority = f"-CA {self.server.folder}/ca.pem -CAkey {self.server.folder}/ca.key"
        certify(stem, f"{authority} -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:{host}")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(f"{stem}.pem", f"{stem}.key")
        return context


class CpuIndex(Index):
    version = "2.11+cpu"


def certify(stem, options=""):
    key = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {stem}.key"
    command = f"openssl req -x509 {key} -subj /CN={stem.name} -out {stem}.pem {options}"
    subprocess.run(command.split(), check=True, capture_output=True)


@pytest.fixture
def index(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Index) as server:
        server.folder, server.tunnels = tmp_path, 0
        certify(tmp_path / "ca")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("gpu", "reachable", "torch", "said"),
    [
        (False, True, "2.11+cpu", "Installing the CPU build of torch"),
        (False, False, "2.11", "CPU index cannot be reached"),
        (True, True, "2.11", "Building Shardline"),
    ],
)
def test_serve_shows_the_build_and_takes_cpu_torch_where_it_can(tmp_path, index, gpu, reachable, torch, said):
    index.reachable = reachable
    project, tools = tmp_path / "project", tmp_path / "project/.venv/bin"
    shutil.copytree(ROOT / "scripts", project / "scripts")
    (project / "pyproject.toml").write_text(PYPROJECT)
    (project / "backend.py").write_text(BACKEND)
    built = wheel("shardline", "1", "Requires-Dist: torch\n", COMMAND, "shardline = shardline:main")
    (project / "shardline-1-py3-none-any.whl").write_bytes(built)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project / ".venv"], check=True)
    (tools / "uv").symlink_to(Path(sys.executable).with_name("uv"))
    for name, status in {"cargo": 0, "nvidia-smi": int(not gpu)}.items():
        (tools / name).write_text(f"#!/bin/sh\nexit {status}\n")
        (tools / name).chmod(0o755)
    url = f"http://127.0.0.1:{index.server_port}"
    env = {"PATH": f"{tools}:{os.defpath}", "HOME": str(tmp_path), "SSL_CERT_FILE": str(tmp_path / "ca.pem")}
    env |= {"UV_NO_CONFIG": "1", "UV_DEFAULT_INDEX": url, "HTTPS_PROXY": url}

    def serve():
        command = [project / "scripts/serve", "--port", "0"]
        ran = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert ran.stdout == f"{torch} --port 0\n", ran.stderr
        return ran.stderr

    output = serve()
    assert said in output
    assert "Compiling shardline-router" in output
    assert (index.tunnels == 0) == gpu
    assert "CPU" not in serve(), "an installed torch is kept without a look at the index"
