"""Tiny random checkpoints, and transformers' answers for them.

No size is a multiple of a vector's width, and the weights are large enough that a wrong mask or position shows.
"""

import copy
import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import peft
import pytest
import tokenizers
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

WORDS = "the of a cat sat on mat river stone light 中文 字 🦀 naïve café 12 3456 def return ( ) : \n".split(" ")
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}" + (
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": 331,
    "hidden_size": 60,
    "intermediate_size": 74,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 400,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}
# Smaller than the prompts, and no multiple of a page.
SMALL_CHUNKS = ("--max-batch-prefill-tokens", 50)


def text(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


@cache
def tokenizer():
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "</s>", "<|turn|>", "<|end|>"]
    trained.train_from_iterator([text(2000)], vocab_size=310, special_tokens=special, show_progress=False)
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


def randomize(model):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.dim() == 1:
                parameter.add_(0.3 * noise)
            else:
                parameter.copy_(noise * (0.3 if "embed" in name or "wte" in name else 0.17))
        for name, buffer in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "expert_bias")):
                buffer.normal_(0, 0.1, generator=generator)
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.7, 1.3, generator=generator)
    return model.eval()


def model(model_type="llama", **settings):
    config = AutoConfig.for_model(model_type, **{k: v for k, v in (SIZES | settings).items() if v is not ...})
    return randomize(AutoModelForCausalLM.from_config(config, **PLAIN))


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def load(folder, dtype=torch.float32, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, use_kernels=False, **PLAIN | options)


def adapter(model, folder, safetensors=True, seed=0, retrain_embedding=False, **settings):
    """Saves a LoRA adapter in which every trained value has moved, and gives peft's model as loaded from that."""
    generator = torch.Generator().manual_seed(seed)
    torch.manual_seed(seed)
    trained = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**{"r": 5, "lora_alpha": 7} | settings))
    if retrain_embedding:
        trained.get_input_embeddings().requires_grad_()
    with torch.no_grad():
        for parameter in trained.parameters():
            if parameter.requires_grad:
                parameter.add_(0.08 * torch.randn(parameter.shape, generator=generator))
    trained.peft_config["default"].base_model_name_or_path = None
    trained.save_pretrained(folder, safe_serialization=safetensors)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(model), folder).eval()
    edit_json(folder / "adapter_config.json", base_model_name_or_path="/scratch/elsewhere/base")
    return loaded


def edit_json(path, **changes):
    """`...` removes a key."""
    path.write_text(json.dumps({k: v for k, v in (json.loads(path.read_text()) | changes).items() if v is not ...}))


@torch.no_grad()
def assert_matches(server, model, lengths=(1, 19, 70, 120), new_tokens=8, **more):
    """Sends prompts of so many words at once, and again from the prefix cache. They share their starts."""
    prompts = [text(length) for length in lengths]
    with ThreadPoolExecutor() as pool:
        answers = list(
            pool.map(lambda p: server.generate(p, max_new_tokens=new_tokens, top_n_tokens=5, **more), prompts * 2)
        )
    for prompt, answer in zip(prompts * 2, answers, strict=True):
        ids = server.token_ids(prompt)
        for token, top in zip(answer["details"]["tokens"], answer["details"]["top_tokens"], strict=True):
            expected = model(torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(-1)
            assert token["id"] == expected.argmax(), f"after {len(ids)} tokens"
            found = [candidate["logprob"] for candidate in [token, *top]]
            assert found == pytest.approx(expected[[c["id"] for c in [token, *top]]].tolist(), abs=1e-3)
            ids.append(token["id"])
