"""llama.cpp, built for this machine, with the checkpoints in its formats."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import to_gguf
import workloads
from checkpoints import checkpoint
from servers import run_to_end, serving

QUANTIZED = {"int8": "Q8_0", "int4": "Q4_0", "Q4_K_M": "Q4_K_M"}
# Some prefill and some decoding, to tell which of F16 and BF16 this CPU runs faster.
_TRIAL = workloads.Workload(clients=4, requests=4, shared_words=0, own_words=128, new_tokens=64)


@dataclass(frozen=True)
class Peer:
    folder: Path
    threads: int
    force_avx2: bool

    def build(self) -> None:
        command = [Path(__file__).with_name("build-peer"), self.folder, *["avx2"] * self.force_avx2]
        run_to_end(*command)

    def format_for(self, weights: str) -> str:
        if weights in QUANTIZED:
            return QUANTIZED[weights]
        choice = self.folder / f"faster-16-bits{'-avx2' * self.force_avx2}"
        if not choice.exists():
            speeds = {name: self.speed("small", name, _TRIAL) for name in ("F16", "BF16")}
            print(f"llama.cpp's trial: {speeds}", file=sys.stderr)
            choice.write_text(max(speeds, key=speeds.__getitem__))
        return choice.read_text()

    def converter(self) -> list[object]:
        return [sys.executable, *self.folder.glob("llama_cpp_python-*/vendor/llama.cpp/convert_hf_to_gguf.py")]

    def gguf(self, model: str, name: str) -> Path:
        path, unfinished = self.folder / f"{model}-{name}.gguf", self.folder / f"{model}-{name}.part"
        if not path.exists():
            if name == "F16" and model != "large":
                command = [*self.converter(), checkpoint(model, self.folder), "--outfile", unfinished]
                # The checkpoint has no weights for multi-token prediction, which the converter expects of its type.
                command += ["--outtype", "f16", *["--no-mtp"] * (model == "hybrid")]
                run_to_end(*command)
            elif name == "F16":
                to_gguf.main(str(checkpoint(model, self.folder)), str(unfinished))
            else:
                command = [self.folder / "llama/bin/llama-quantize", self.gguf(model, "F16"), unfinished, name]
                subprocess.run(list(map(str, command)), check=True, capture_output=True)
            unfinished.rename(path)
        return path

    def speed(self, model: str, name: str, work: workloads.Workload, least_speed: float = 0) -> float:
        """On a fresh server, because its slots and their context are fixed when it starts."""
        context = 2 * work.clients * (work.shared_words + work.own_words + work.new_tokens)
        command: list[object] = ["env", f"LD_LIBRARY_PATH={self.folder}/avx2/bin"] if self.force_avx2 else []
        command += [self.folder / "llama/bin/llama-server", "-m", self.gguf(model, name), "--host", "127.0.0.1"]
        command += ["-t", self.threads, "-np", work.clients, "-c", context]
        with serving(command, self.folder / "peer.log") as port:
            return workloads.run(port, work, least_speed=least_speed).tokens_per_second
