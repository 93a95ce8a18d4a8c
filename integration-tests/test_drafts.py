"""Drafts change no byte of an answer, and draft models draft what transformers would."""

import copy
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from transformers import modeling_layers

import tiny
import tiny_types
from drafting import NEW_TOKENS, generate, generate_on_two_ranks
from harness import Server, wait_for
from in_process import InProcess, random_prompt
from shardline.errors import Problem
from shardline.proto import shard_pb2 as pb
from test_families import FAMILIES
from test_hybrids import HYBRIDS
from test_quantization import edit_tensors

PROMPTS = [random_prompt(length, length) for length in (1, 31, 70)]
KINDS = {
    "llama": ("llama", {}),
    "sliding": ("gemma3_text", {"head_dim": 16, "sliding_window": 40, "sliding_window_pattern": 3}),
    "hybrid": HYBRIDS["qwen3.5"],
    "latent": FAMILIES["deepseek v3"],
}
DEEPSEEK_HEAD = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "post_norm": "shared_head.norm"}
QWEN_HEAD = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}


def build(kind, folder, **more):
    """Four bits hold its matrices exactly, so a copy differs from it only by its rounded activations."""
    torch.manual_seed(0)
    model = tiny.model(KINDS[kind][0], **KINDS[kind][1] | more)
    for matrix in (parameter.data for parameter in model.parameters() if parameter.dim() > 1):
        step = matrix.std() / 3
        matrix.div_(step).round_().clamp_(-7, 7)[..., ::32] = -8
        matrix.mul_(step)
    tiny.save(model, folder)
    return model


def assert_same_answers(found, expected):
    for answer, plain in zip(found, expected, strict=True):
        assert (answer.tokens[:NEW_TOKENS], answer.logprobs[:NEW_TOKENS]) == (plain.tokens, plain.logprobs)
        assert answer.drafts


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_drafts_on_the_models_own_cache(kind, tmp_path):
    build(kind, tmp_path)
    plain, drafting = InProcess(tmp_path), InProcess(tmp_path, draft_model="self")
    assert (drafting.cache.page_bytes, drafting.cache.state_bytes) == (plain.cache.page_bytes, plain.cache.state_bytes)
    for sampling in ({}, {"temperature": 0.3, "top_k": 5}):
        assert_same_answers(found := generate(drafting, PROMPTS, **sampling), generate(plain, PROMPTS, 0, **sampling))
        assert min(answer.acceptance for answer in found) > 0.7


def test_a_copy_drafts_with_the_requests_adapter(tmp_path):
    tiny.adapter(build("llama", tmp_path), tmp_path / "adapter", target_modules="all-linear", lora_alpha=40)
    prompts = [random_prompt(20, adapter=tmp_path / "adapter"), random_prompt(20)]
    found = generate(InProcess(tmp_path, draft_model="self"), prompts)
    assert_same_answers(found, generate(InProcess(tmp_path), prompts, 0))
    assert found[0].tokens[:9] != found[1].tokens[:9]
    assert min(answer.acceptance for answer in found) > 0.7


@pytest.mark.parametrize(
    ("kind", "draft_kind", "options"),
    [
        ("llama", "sliding", {}),
        ("sliding", "sliding", {}),
        ("hybrid", "hybrid", {}),
        ("hybrid", "latent", {"disable_custom_kernels": True}),
    ],
)
def test_a_separate_model_drafts_its_own_greedy_tokens(kind, draft_kind, options, tmp_path):
    build(kind, tmp_path / "model")
    draft_model = build(draft_kind, tmp_path / "draft", hidden_size=60 if kind == draft_kind else 48)
    found = generate(InProcess(tmp_path / "model", draft_model=tmp_path / "draft", **options), PROMPTS)
    if not options:
        assert_same_answers(found, generate(InProcess(tmp_path / "model"), PROMPTS, 0))
    for prompt, answer in zip(PROMPTS, found, strict=True):
        assert answer.acceptance == 1 or kind != draft_kind
        for at, draft in answer.drafts[::7]:
            logits = draft_model(
                torch.tensor([prompt.tokens + answer.tokens[:at] + draft[:-1]]), use_cache=False
            ).logits
            assert logits[0, -len(draft) :].argmax(-1).tolist() == draft


def test_a_native_model_drafts_for_one_on_the_transformers_back_end(tmp_path):
    # No native family has this activation, which is close to the draft model's.
    build("llama", tmp_path / "model", hidden_act="mish"), build("llama", tmp_path / "draft")
    shard = InProcess(tmp_path / "model", draft_model=tmp_path / "draft")
    assert shard.model.implementation == "transformers"
    found, expected = generate(shard, PROMPTS), generate(InProcess(tmp_path / "model"), PROMPTS, 0)
    for answer, plain in zip(found, expected, strict=True):
        assert answer.tokens[:NEW_TOKENS] == plain.tokens
        # That back end is not batch invariant.
        assert answer.logprobs[:NEW_TOKENS] == pytest.approx(plain.logprobs, abs=1e-4)
        assert answer.acceptance > 0.3

    with pytest.raises(Problem, match="only a native family can draft"):
        InProcess(tmp_path / "model", draft_model="self")
    tiny_types.build("mpt", tmp_path / "own cache")
    with pytest.raises(Problem, match="keeps no KV cache in pages"):
        InProcess(tmp_path / "own cache", draft_model=tmp_path / "draft")


def test_drafts_stop_where_they_do_not_pay_and_are_tried_again(tmp_path):
    build("llama", tmp_path / "model"), build("sliding", tmp_path / "other")
    useless, exact = (InProcess(tmp_path / "model", draft_model=tmp_path / name) for name in ("other", "model"))
    (answer,) = generate(useless, PROMPTS[:1], cost=0.3)
    assert 4 < len(answer.drafts) < NEW_TOKENS / 3
    assert answer.drafts[-1][0] > NEW_TOKENS / 2
    assert len(generate(exact, PROMPTS[:1], cost=0.3)[0].drafts[-1][1]) == 3
    assert not generate(exact, PROMPTS[:1], cost=1)[0].drafts


def add_head(model, folder):
    """Stores transformers' prediction layer as releases do. It repeats the model's last layer of attention."""
    is_deepseek = model.config.model_type == "deepseek_v3"
    count = model.config.num_hidden_layers
    index = count - 1 - model.config.model_type.startswith("qwen")
    head = modeling_layers.MtpLayer(model.config, type(model.model.layers[index]), type(model.model.norm), index)
    tiny.randomize(head).mtp_block = copy.deepcopy(model.model.layers[index])
    outer, layer = [f"model.layers.{count}."] * 2 if is_deepseek else ("mtp.", "mtp.layers.0.")
    stored, prefix = load_file(folder / "model.safetensors"), f"model.layers.{index}."
    tensors = {layer + name.removeprefix(prefix): x.clone() for name, x in stored.items() if name.startswith(prefix)}
    for ours, theirs in (DEEPSEEK_HEAD if is_deepseek else QWEN_HEAD).items():
        tensors[f"{outer}{theirs}.weight"] = getattr(head, ours).weight.detach()
    edit_tensors(folder, tensors)
    return head


@torch.no_grad()
def head_draft(model, head, tokens, length):
    states, tokens = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state, tokens[1:]
    for _ in range(length):
        embedded, positions = model.model.embed_tokens(torch.tensor([tokens])), torch.arange(len(tokens))[None]
        mask = torch.full((len(tokens), len(tokens)), -torch.inf).triu(1)[None, None]
        axes = positions.expand(3, 1, -1) if model.config.model_type.startswith("qwen") else positions
        own = head(embedded, states, model.model.rotary_emb(embedded, axes), mask, positions, None)[:, -1:]
        states, tokens = torch.cat([states, own], 1), [*tokens, int(model.lm_head(own).argmax())]
    return tokens[-length:]


needs_mtp = pytest.mark.skipif(not hasattr(modeling_layers, "MtpLayer"), reason="this transformers has no such layer")


@needs_mtp
@pytest.mark.parametrize("kind", ["hybrid", "latent"])
def test_a_prediction_head_is_used_and_drafts_as_transformers_does(kind, tmp_path):
    model = build(kind, tmp_path)
    plain = generate(headless := InProcess(tmp_path), PROMPTS, 0)
    # As after a swap for weights without a head: the router still leaves room for drafts.
    assert generate(headless, PROMPTS) == plain
    pinned = headless.shard.describe(pb.DescribeRequest()).pinned
    head = add_head(model, tmp_path)
    swapped_in = headless.shard.describe(pb.DescribeRequest(pinned=pinned))
    assert (swapped_in.cache.page_bytes, swapped_in.model.HasField("draft_model")) == (headless.cache.page_bytes, False)
    shard = InProcess(tmp_path)
    assert "prediction head" in shard.model.draft_model.description
    assert_same_answers(found := generate(shard, PROMPTS, cost=-1), plain)
    for prompt, answer in zip(PROMPTS, found, strict=True):
        for at, draft in answer.drafts[::4]:
            assert draft == head_draft(model, head, prompt.tokens + answer.tokens[:at], 3)


@pytest.mark.parametrize("draft_model", ["self", "separate", pytest.param(None, marks=needs_mtp)])
def test_two_ranks_draft_alike(draft_model, tmp_path):
    model = build("hybrid", tmp_path)
    plain = generate(InProcess(tmp_path), PROMPTS, 0)
    if draft_model is None:
        add_head(model, tmp_path)
    draft_model = tmp_path if draft_model == "separate" else draft_model
    first, second = generate_on_two_ranks(tmp_path, PROMPTS, draft_model=draft_model)
    assert first == second
    assert [answer.tokens[:NEW_TOKENS] for answer in first] == [answer.tokens for answer in plain]
    assert all(answer.drafts and (draft_model is None or answer.acceptance > 0.7) for answer in first)


def test_a_draft_model_that_cannot_work_is_refused_with_the_cause(tmp_path):
    model, draft = tmp_path / "model", tmp_path / "draft"

    def refusal(draft_model=draft, **options):
        with pytest.raises(Problem, match=r"draft[- ]model") as raised:
            InProcess(model, draft_model=draft_model, **options)
        return raised.value.cause

    build("llama", model, hidden_size=192, intermediate_size=256)
    assert "hardly larger than a 4-bit copy" in refusal("self", quantize="int4")
    assert str(draft) in refusal()
    build("hybrid", draft)
    assert "has recurrent layers" in refusal()
    tiny.save(tiny.model("gpt2", max_position_embeddings=100, num_key_value_heads=...), draft)
    assert "has 100 positions" in refusal()
    build("llama", draft)
    tiny.tokenizer().train_new_from_iterator(["some other text"], 300).save_pretrained(draft)
    assert "tokenizer is not the model's" in refusal()
    tiny.save(tiny.model("mistral", sliding_window=40), model), build("llama", draft)
    assert "attends to more earlier tokens" in refusal()


@pytest.mark.parametrize("draft_model", ["self", "separate"])
def test_load_preemption_grammars_and_a_kill_change_no_byte(draft_model, tmp_path):
    def ask(server, number):
        sampling = {"temperature": 0} if number % 2 else {"temperature": 0.4, "seed": number, "frequency_penalty": 0.1}
        grammar = {"structured_outputs": {"regex": "[a-z ]{200}"}} if number == 3 else {}
        prompt = tiny.text(25) + tiny.text(9 * number, number)
        return server.post("/v1/completions", prompt=prompt, max_tokens=120, logprobs=1, **sampling | grammar)[
            "choices"
        ]

    build("hybrid", tmp_path)
    draft_model = shutil.copytree(tmp_path, tmp_path / "draft") if draft_model == "separate" else draft_model
    with Server(tmp_path, "--draft-model", draft_model, "--speculate", 0) as plain:
        assert (plain.info["draft_model"], plain.info["speculate"]) == (None, 0)
        expected = [ask(plain, number) for number in range(5)]
    flags = ("--draft-model", draft_model, "--max-batch-total-tokens", 512, *tiny.SMALL_CHUNKS)
    with Server(tmp_path, *flags) as server, ThreadPoolExecutor(5) as pool:
        assert server.info["draft_model"]
        assert [ask(server, number) for number in range(2)] == expected[:2]
        assert server.metric("tgi_request_skipped_tokens_sum") > 0
        shard, generated = server.shard, server.metric("shardline_generated_tokens_total")
        answers = pool.map(ask, [server] * 10, [*range(5)] * 2)
        wait_for(lambda: server.metric("shardline_generated_tokens_total") > generated + 50, "some tokens")
        shutil.rmtree(tmp_path / "draft", ignore_errors=True)  # a restart then goes on without it
        shard.kill()
        assert list(answers) == expected * 2
        assert server.metric("shardline_preemptions_total") > 0


def test_ngrams_are_drafted_with_no_flag_but_not_under_a_grammar_and_change_no_byte_or_budget(llama_folder):
    def ask(server, **body):
        before = server.metric("tgi_request_skipped_tokens_sum")
        answer = server.post("/v1/completions", prompt=tiny.text(20), max_tokens=100, logprobs=2, **body)
        return answer["choices"], server.metric("tgi_request_skipped_tokens_sum") > before

    # With so few tokens to choose from, the text repeats itself, and drafts both hit and miss.
    few = {"logit_bias": {"40": 14, "41": 12, "42": 11}, "ignore_eos": True}
    grammar = {"temperature": 0, "response_format": {"type": "regex", "value": "(one, two; ){9}"}}
    with Server(llama_folder, "--speculate", 0) as plain, Server(llama_folder) as default:
        assert (plain.info["speculate"], default.info) == (0, plain.info | {"speculate": 7})
        for body, drafts in ((few | {"temperature": 0}, True), (few | {"seed": 1}, True), (grammar, False)):
            expected, drafted = ask(plain, **body)
            assert not drafted
            assert ask(default, **body) == (expected, drafts)


@pytest.mark.parametrize(
    ("kind", "settings", "flags"),
    [("hybrid", {}, ()), ("llama", {"hidden_act": "tanh"}, ()), ("llama", {}, ("--disable-custom-kernels",))],
    ids=["recurrent layers", "transformers back end", "reference back end"],
)
def test_nothing_is_drafted_by_default_where_that_takes_state_slots_or_changes_bits(kind, settings, flags, tmp_path):
    build(kind, tmp_path, **settings)
    with Server(tmp_path, *flags) as server:
        assert server.info["speculate"] == 0
