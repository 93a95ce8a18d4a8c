"""Trains SmolLM2 with TRL on the CPU, and checks the server against the trainer. It needs `pip install trl`.

    python integration-tests/trl_runs.py sft | grpo | clients

It takes minutes, so the tests do not run it.
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import peft
import torch
import trl
from accelerate import PartialState
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl.generation import vllm_client
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_trainer import select_adapter_sync

from harness import SMOLLM, Server

# Unlike bfloat16, it lets the two be compared closely.
FLOAT32 = ("--dtype", "float32", "--max-total-tokens", 256, "--max-batch-total-tokens", 4096)
TRAINING = {"max_steps": 3, "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
LORA = {"r": 4, "target_modules": ["q_proj", "v_proj"]}
TOLERANCE = 2e-3


def base_model():
    return AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)


@torch.no_grad()
def distance(model, prompt, answer, logprobs):
    """The largest difference between the server's logprobs of an answer and the model's."""
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return (logits.log_softmax(-1)[range(len(answer)), answer] - torch.tensor(logprobs)).abs().max().item()


def trl_client(server):
    """It asks for the vllm package, which it needs only to send weights over NCCL."""
    with mock.patch.object(vllm_client, "is_vllm_available", return_value=True):
        return vllm_client.VLLMClient(base_url=server.url)


def sft(out):
    """LoRA and two added tokens. The output folder is served as the model, and as an adapter."""
    tokenizer, model = AutoTokenizer.from_pretrained(SMOLLM), base_model()
    tokenizer.add_tokens(["<tide>", "</tide>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    question = [{"role": "user", "content": "When is <tide> high?"}]
    rows = [{"prompt": question, "completion": [{"role": "assistant", "content": "<tide>At noon.</tide>"}]}] * 3
    config = trl.SFTConfig(out, per_device_train_batch_size=1, learning_rate=1e-2, save_only_model=True, **TRAINING)
    lora = peft.LoraConfig(**LORA, modules_to_save=["embed_tokens", "lm_head"])
    trainer = trl.SFTTrainer(
        model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, peft_config=lora
    )
    trainer.train()
    print("The trainer left", sorted(path.name for path in out.iterdir()))
    model = base_model()
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = peft.PeftModel.from_pretrained(model, out / "checkpoint-3").eval()
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
    for name, flags in ((str(out), [out]), ("tide", [SMOLLM, "--lora-adapters", f"tide={out}"])):
        with Server(*flags, *FLOAT32) as server:
            asked = {"temperature": 0, "max_tokens": 8, "logprobs": True, "return_token_ids": True}
            reply = server.post("/v1/chat/completions", model=name, messages=question, **asked)
        (choice,) = reply["choices"]
        found = distance(model, prompt, choice["token_ids"], [t["logprob"] for t in choice["logprobs"]["content"]])
        print(f"As {name}: {choice['message']['content']!r}, within {found:.1e} of peft's logprobs")
        assert reply["prompt_token_ids"] == prompt
        assert found < TOLERANCE


def grpo(out):
    """Three steps of GRPOTrainer on all weights, with every rollout from the server."""
    model, distances = base_model(), []
    first = base_model()
    with Server(SMOLLM, "--enable-adapter-api", *FLOAT32) as server:
        client = trl_client(server)

        def rollout(prompts, trainer):
            sampled = client.generate(prompts, max_tokens=6)
            sampled["logprobs"] = [[top[0] for top in answer] for answer in sampled["logprobs"]]
            answers = [*zip(*(sampled[key] for key in ("prompt_ids", "completion_ids", "logprobs")), strict=True)]
            distances.append([max(distance(own, *answer) for answer in answers) for own in (model, first)])
            return {key: sampled[key] for key in ("prompt_ids", "completion_ids", "logprobs")}

        class SendWeights(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                model.save_pretrained(out / f"step-{state.global_step}")
                server.post("/update_weights_from_disk", model_path=str(out / f"step-{state.global_step}"))

        def length(completions, **_):
            return [float(len(completion)) for completion in completions]

        batch = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 6}
        config = trl.GRPOConfig(out, learning_rate=1e-4, save_strategy="no", **batch, **TRAINING)
        data = Dataset.from_list([{"prompt": "The sea is"}] * 3)
        trainer = trl.GRPOTrainer(model, length, config, data, rollout_func=rollout, callbacks=[SendWeights()])
        trainer.train()
        rollout(["The sea is"] * 4, trainer)
    for step, (current, original) in enumerate(distances):
        print(f"After {step} steps: within {current:.1e} of the trainer's weights, {original:.1e} from the first")
        assert current < TOLERANCE
        assert step == 0 or original > 10 * TOLERANCE


def clients(out):
    """The calls of the trainers that need a GPU or the vllm package, made by TRL's own clients."""
    PartialState(cpu=True)
    model = peft.get_peft_model(base_model(), peft.LoraConfig(**LORA))
    with Server(SMOLLM, "--enable-adapter-api", *FLOAT32) as server:
        client, control = trl_client(server), AsyncVLLMClient(server.url)
        control.wait_for_server_ready()
        assert select_adapter_sync(control.get_server_info(), model, mock.Mock(max_staleness=4))
        assert (control.get_dtype(), control.get_max_model_len(), control.get_world_size()) == ("torch.float32", 256, 1)
        for version in (1, 2, 3):
            for parameter in model.parameters():
                parameter.data += 0.02 * torch.randn_like(parameter) if parameter.requires_grad else 0
            control.pause()
            model.save_pretrained(out / f"v{version}")
            control.load_lora_adapter(f"policy-v{version}", str(out / f"v{version}"))
            control.resume()
            control.unload_lora_adapter(f"policy-v{version - 1}")
            client.model = f"policy-v{version}"
            sampled = client.generate([[504, 3426]], max_tokens=6, generation_kwargs={"cache_salt": f"v{version}"})
            found = distance(
                model, [504, 3426], sampled["completion_ids"][0], [top[0] for top in sampled["logprobs"][0]]
            )
            print(f"Version {version}: within {found:.1e} of peft's logprobs")
            assert found < TOLERANCE
        assert len(client.generate([[504 + index] for index in range(64)], n=4, max_tokens=1)["completion_ids"]) == 256
        chats = client.chat([[{"role": "user", "content": "Hi"}]] * 2, n=2, max_tokens=2)
        assert (len(chats["prompt_ids"]), len(chats["completion_ids"])) == (2, 4)
        assert len(client.get_sequence_logprobs([[504, 3426, 314, 253]], [2], top_logprobs=5)["logprobs"][0]) == 2
        client.reset_prefix_cache()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"sft": sft, "grpo": grpo, "clients": clients}[sys.argv[1]](Path(folder))
