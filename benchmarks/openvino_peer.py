"""OpenVINO GenAI, with the checkpoints in its format. Its exporter needs an environment with an older torch."""

import sys
from dataclasses import dataclass
from pathlib import Path

import workloads
from checkpoints import checkpoint
from servers import run_to_end, serving

_PACKAGES = ("openvino-genai", "optimum-intel[openvino]", "nncf", "torch==2.13.0")
_FORMATS = {"16": "fp16", "int8": "int8"}
_MODELS = ("small", "large", "dense")


@dataclass(frozen=True)
class OpenVino:
    folder: Path
    threads: int
    force_avx2: bool

    @staticmethod
    def runs(model: str, weights: str) -> bool:
        return model in _MODELS and weights in _FORMATS

    def export(self, model: str, weights: str) -> Path:
        path = self.folder / f"{model}-openvino-{weights}"
        if not path.exists():
            command = [self._program("optimum-cli"), "export", "openvino", "-m", checkpoint(model, self.folder)]
            command += ["--task", "text-generation-with-past", "--weight-format", _FORMATS[weights]]
            run_to_end(*command, unfinished := path.with_suffix(".part"))
            unfinished.rename(path)
        return path

    def speed(self, model: str, weights: str, work: workloads.Workload) -> float:
        command: list[object] = ["env", "ONEDNN_MAX_CPU_ISA=AVX2"] if self.force_avx2 else []
        command += [self._program("python"), Path(__file__).with_name("openvino_server.py")]
        command += [self.export(model, weights), "--threads", self.threads]
        with serving(command, self.folder / "openvino.log") as port:
            return workloads.run(port, work).tokens_per_second

    def _program(self, name: str) -> Path:
        environment, uv = self.folder / "openvino", Path(sys.executable).with_name("uv")
        if not (environment / "complete").exists():
            run_to_end(uv, "venv", "--clear", "--python", sys.executable, environment)
            run_to_end(uv, "pip", "install", "--system-certs", "--python", environment, *_PACKAGES)
            run_to_end(environment / "bin/opt_in_out", "--opt_out")  # of its telemetry
            (environment / "complete").touch()
        return environment / "bin" / name
