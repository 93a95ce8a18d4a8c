"""Starts `vllm serve` lines of the kinds that model cards give, on a tiny model, and has each server answer a chat.

python integration-tests/vllm_lines.py
"""

import shlex
import tempfile
from pathlib import Path

import tiny
from harness import SHARDLINE, Server

LINES = [
    "--enable-reasoning --reasoning-parser deepseek_r1",
    "--max-model-len 262144 --enable-auto-tool-choice --tool-call-parser qwen3_coder --reasoning-parser qwen3"
    """ --speculative-config '{"method":"qwen3_next_mtp","num_speculative_tokens":2}' --language-model-only""",
    """--rope-scaling '{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":262144}'"""
    " --max-model-len 300000",
    "--tensor-parallel-size 2 --max-model-len 32768 --enforce-eager",
    "--tokenizer_mode mistral --config_format mistral --load_format mistral --tool-call-parser mistral"
    " --enable-auto-tool-choice --limit_mm_per_prompt 'image=10'",
    "--tool-call-parser glm45 --reasoning-parser glm45 --enable-auto-tool-choice --served-model-name glm-4.5-air"
    " --enable-expert-parallel --swap-space 16",
    "--host 127.0.0.1 --dtype bfloat16 --gpu-memory-utilization 0.9 --max-num-seqs 256 --max-num-batched-tokens 8192"
    " --enable-prefix-caching --enable-chunked-prefill --disable-log-requests --seed 0",
    "--enable-lora --max-lora-rank 64 --lora-modules sql={folder}/lora --dtype auto --api-key token-abc123",
    """--limit-mm-per-prompt.video 0 --async-scheduling --mm-encoder-tp-mode data --mm-processor-cache-gb 0"""
    """ --default-chat-template-kwargs '{"enable_thinking": false}' --trust-remote-code"""
    " --mamba_ssm_cache_dtype float32",
    """--quantization fp8 --kv-cache-dtype auto --download-dir {folder}/hub --no-enable-prefix-caching -O3"""
    """ --hf-overrides '{"max_position_embeddings": 4096}' --override-generation-config '{"temperature": 0.6}'""",
]


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.model(max_position_embeddings=262144, hidden_size=192, intermediate_size=128)
        tiny.save(model, folder)
        tiny.adapter(model, Path(folder, "lora"), target_modules=["q_proj"])
        for line in LINES:
            words = shlex.split(line.replace("{folder}", folder))
            with Server(None, *words, command=(SHARDLINE, "serve", folder)) as server:
                server.http.headers["Authorization"] = "Bearer token-abc123"
                server.post("/v1/chat/completions", messages=[{"role": "user", "content": "the cat"}], max_tokens=2)
            print(f"Answered: shardline serve MODEL {line}")


if __name__ == "__main__":
    main()
