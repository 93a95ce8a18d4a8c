"""How GGUF files are found, what their tokenizers do, and what is said of those that are cut or corrupt."""

import json
import random
import shutil
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece
from huggingface_hub import constants
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Regex, Tokenizer, pre_tokenizers

import tiny
import tiny_gguf
from harness import refusal
from in_process import InProcess
from shardline.backends.selection import DeviceOptions
from shardline.checkpoint.gguf.files import locate_files
from shardline.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from shardline.checkpoint.options import CheckpointOptions
from shardline.errors import Problem
from shardline.proto.shard_pb2 import DescribeRequest
from shardline.startup.planner import make_plan
from test_hub import SHA, hub  # noqa: F401 (a fixture)
from tiny_gguf import rewrite

LLAMA = tiny_gguf.path("llama")
TEXTS = ["", " ", "the  cat\n\n sat", " naïve cafe\u0301 中文 🦀", "12 3456 it's", "Привет, नमस्ते"]


@pytest.fixture
def describe(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))

    def describe(model_id, headers_only=False, **options):
        device, request = DeviceOptions(cpu_threads=1), DescribeRequest(headers_only=headers_only)
        return make_plan(
            CheckpointOptions(str(model_id), **options), device, Path(tempfile.mkdtemp(dir=tmp_path)), request
        )[0]

    return describe


def only_problem(description):
    (found,) = description.problems
    return f"{found.cause}. {found.remedy}"


FILES = [
    *(f"Tiny-{kind}.gguf" for kind in ("Q4_K_M", "UD-Q4_K_M", "Q4_K_S", "F16", "BF16", "IQ4_XS")),
    *(f"Q8_0/tiny.q8_0-0000{part}-of-00002.gguf" for part in (1, 2)),
    *("a-Q5_0.gguf", "b-Q5_0.gguf", "Tiny-Q6_K-00001-of-00002.gguf", "mmproj-F32.gguf", "config.json"),
]


@pytest.fixture
def many(tmp_path):
    for file in FILES:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("ending", "chosen"),
    [
        ("", FILES[:1]),
        (":q4_k_m", FILES[:1]),
        (":UD-Q4_K_M", FILES[1:2]),
        (":F16", FILES[3:4]),
        (":Q8_0", FILES[6:8]),
        (":b-Q5_0.gguf", FILES[9:10]),
    ],
)
def test_a_tag_chooses_among_a_folders_files(ending, chosen, many):
    assert locate_files(f"{many}{ending}", None, None)[1] == chosen


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (":Q4_K", "has no GGUF file for Q4_K; it has Q8_0/tiny.q8_0-00001-of-00002.gguf, Tiny-BF16.gguf"),
        (":F32", "has no GGUF file for F32"),
        (":Q5_0", "has several GGUF files for Q5_0; it has a-Q5_0.gguf, b-Q5_0.gguf. "),
        (":Q6_K", "lacks Tiny-Q6_K-00002-of-00002.gguf, of a GGUF model in 2 parts"),
        ("/other.gguf", "No such file: "),
        ("://org/tiny", "No such folder: "),
    ],
)
def test_a_tag_that_does_not_name_one_whole_model_is_refused(ending, words, many):
    with pytest.raises(Problem, match=words):
        locate_files(f"{many}{ending}", None, None)


def test_safetensors_win_unless_a_tag_is_given_and_a_file_needs_no_ending(folder, describe):
    shutil.copy(LLAMA, folder / "tiny-Q8_0.gguf")
    shutil.copy(LLAMA, folder / "sha256-0123")
    names = (folder, f"{folder}:Q8_0", folder / "sha256-0123")
    assert [describe(name).model.quantization for name in names] == ["", "GGUF (Q8_0)", "GGUF (Q8_0)"]


def test_a_repository_is_inspected_from_its_headers_and_gives_only_the_chosen_files(
    hub,  # noqa: F811
    describe,
    tmp_path,
    monkeypatch,
):
    hub.folder, hub.branch = tmp_path / "repository", "main"
    hub.folder.mkdir()
    # Its header is longer than the first piece that is fetched.
    rewrite(LLAMA, hub.folder / "tiny-Q8_0.gguf", {"general.description": "x" * 2**20}, split_max_tensors=20)
    shutil.copy(LLAMA, hub.folder / "tiny-Q4_K_M.gguf")
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    monkeypatch.setattr(constants, "ENDPOINT", hub.env["HF_ENDPOINT"])
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.env["HF_ENDPOINT"] + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    found = describe("org/tiny:Q8_0", headers_only=True)
    assert (list(found.problems), found.model.sha, hub.downloads) == ([], SHA, [])
    assert InProcess("org/tiny:Q8_0").model.layout == found.model.layout
    assert hub.downloads == [f"tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in ("org/tiny:Q8_0", "org/tiny/tiny-Q8_0-00001-of-00002.gguf"):
        assert describe(name).model.layout == found.model.layout


def test_the_tokenizer_templates_and_sampling_values_come_from_the_file(describe, tmp_path):
    named = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "{{ tools }}"}
    stated = {"general.sampling.top_p": 0.9, "general.sampling.top_k": 7, "tokenizer.ggml.eot_token_id": 2}
    # For Qwen2, transformers would otherwise use that family's own rules.
    text = describe(rewrite(tiny_gguf.path("qwen2"), tmp_path / "model.gguf", named | stated)).text
    ours = Tokenizer.from_str(text.tokenizer)
    for sample in [*TEXTS, "<|turn|>a<|end|>"]:
        assert ours.encode(sample).ids == tiny.tokenizer().encode(sample)
        assert ours.decode(ours.encode(sample).ids, skip_special_tokens=False) == sample
    assert ours.token_to_id("[PAD311]") is None
    assert dict(text.chat_templates) == {"default": tiny.TEMPLATE, "tool_use": "{{ tools }}"}
    assert (text.chat_template_source, text.special_tokens["bos_token"]) == ("the GGUF metadata", "<s>")
    assert (text.eos_ids, text.sampling_defaults.top_k) == ([1, 2, 3, ours.token_to_id("<|endoftext|>")], 7)
    assert text.sampling_defaults.top_p == pytest.approx(0.9)


def test_word_pieces_give_the_originals_ids_and_token_types(describe):
    found, original = describe(tiny_gguf.path("bert")), tiny_gguf.word_pieces()
    pair = "The CATS, naïve 123 [MASK]", "中文 cta"
    ours, theirs = Tokenizer.from_str(found.text.tokenizer).encode(*pair), original(*pair)
    assert (ours.ids, ours.type_ids, found.model.pooling.token_types) == (theirs.input_ids, theirs.token_type_ids, True)


def test_a_rerankers_template_takes_the_query_and_the_document(describe):
    template = describe(tiny_gguf.path("qwen3-reranker")).text.chat_templates["default"]
    stored = gguf.GGUFReader(tiny_gguf.path("qwen3-reranker")).fields["tokenizer.chat_template.rerank"].contents()
    messages = [{"role": "query", "content": "{document}?"}, {"role": "document", "content": "a cat"}]
    rendered = tiny.tokenizer().apply_chat_template(messages, chat_template=template, tokenize=False)
    assert rendered == stored.format(query="{document}?", document="a cat")


@pytest.mark.parametrize(("kind", "prefix"), [("llama", True), ("llama", False), ("t5", True)])
def test_a_sentencepiece_vocabulary_gives_sentencepieces_ids(kind, prefix, describe, tmp_path):
    is_bpe = kind == "llama"
    as_llama = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.text(2000).split("\n")),
        model_prefix=tmp_path / "spm",
        **{"vocab_size": 312, "hard_vocab_limit": False, "add_dummy_prefix": prefix, "minloglevel": 2},
        **as_llama | {"remove_extra_whitespaces": False} if is_bpe else {},
    )
    real, kinds = sentencepiece.SentencePieceProcessor(str(tmp_path / "spm.model")), gguf.TokenType
    ids = [*range(len(real))]
    types = [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256 * is_bpe, *[kinds.NORMAL] * len(ids)]
    table = ModelProto.FromString(real.serialized_model_proto()).normalizer_spec.precompiled_charsmap
    vocabulary = {
        **{"model": kind, "merges": ..., "add_bos_token": ..., "add_space_prefix": prefix, "bos_token_id": 1},
        **{"tokens": real.id_to_piece(ids), "token_type": [int(types[id_]) for id_ in ids]},
        **{"scores": real.get_score(ids), "precompiled_charsmap": table or ...},
    }
    path = rewrite(LLAMA, tmp_path / "model.gguf", {f"tokenizer.ggml.{key}": v for key, v in vocabulary.items()})
    ours = Tokenizer.from_str(describe(path).text.tokenizer)
    for sample in [*TEXTS, "ｃａｔ", tiny.text(100, seed=1)]:
        assert ours.encode(sample).ids == real.encode(sample, add_bos=True)
        assert not is_bpe or ours.decode(ours.encode(sample).ids) == sample


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I|'|M| iPhone|'s| 12345|\n|\n|中文abc| नमस|्|त|े"),
        ("smollm", "I|'|M| iPhone|'s| |1|2|3|4|5|\n|\n|中文abc| नमस|्|त|े"),
        ("llama-bpe", "I|'M| iPhone|'s| |123|45|\n\n|中文abc| नमस|्त|े"),
        ("qwen2", "I|'M| iPhone|'s| |1|2|3|4|5|\n\n|中文abc| नमस|्त|े"),
        ("qwen35", "I|'M| iPhone|'s| |1|2|3|4|5|\n\n|中文abc| नमस्ते"),
        ("tekken", "I|'M| i|Phone|'s| |1|2|3|4|5|\n\n|中文abc| नमस्ते"),
        ("gpt-4o", "I'M| i|Phone's| |123|45|\n\n|中文abc| नमस्ते"),
        ("kimi-k2", "I'M| i|Phone's| |123|45|\n\n|中文|abc| नमस्ते"),
        ("deepseek-v3", "I|'M| iPhone|'s| |123|45|\n\n|中文|abc| नमस्ते"),
    ],
)
def test_a_named_pre_tokenizer_splits_words_by_its_own_rules(name, words):
    splits = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(rule), "isolated") for rule in PRE_TOKENIZERS[name].patterns]
    )
    assert "|".join(word for word, _ in splits.pre_tokenize_str(words.replace("|", ""))) == words


def test_an_unknown_pre_tokenizer_is_refused_unless_another_tokenizer_is_given(describe, llama_folder, tmp_path):
    path = rewrite(LLAMA, tmp_path / "model.gguf", {"tokenizer.ggml.pre": "new"})
    assert only_problem(describe(path)).startswith(f"{path} has the pre-tokenizer new, which is not supported")
    assert "Pass --tokenizer" in only_problem(describe(path))
    assert not describe(path, tokenizer=str(llama_folder)).problems


def test_overrides_apply_to_the_config_that_the_file_gives(describe):
    assert describe(LLAMA, overrides=json.dumps({"max_position_embeddings": 99})).model.context.length == 99
    assert f"{LLAMA} is a variant of llama that is not native" in only_problem(
        describe(LLAMA, overrides='{"hidden_act": "mish"}')
    )


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"general.architecture": "rwkv7"}, "has the architecture 'rwkv7'; GGUF is supported for "),
        ({"general.architecture": "clip"}, "is only a vision tower"),
        ({"general.type": "adapter"}, "is an adapter in llama.cpp's format"),
        ({"llama.block_count": 2**30}, "llama.block_count is [1073741824]"),
        ({"llama.block_count": 3}, "do not match the metadata of"),
        ({"llama.embedding_length": "wide"}, "llama.embedding_length is 'wide'"),
        ({"llama.context_length": ...}, "llama.context_length is missing"),
        ({"llama.expert_count": 8, "llama.expert_used_count": 2}, "no layer has ffn_down_exps"),
        ({"split.count": 2}, "says that it is part 0 of 2"),
    ],
)
def test_wrong_metadata_is_refused_with_the_files_name(metadata, words, describe, tmp_path):
    said = only_problem(describe(path := rewrite(LLAMA, tmp_path / "model.gguf", metadata)))
    assert (words in said, str(path) in said, "config.json" in said) == (True, True, False), said


def test_a_file_that_is_cut_anywhere_is_named(describe, tmp_path):
    whole, path = LLAMA.read_bytes(), tmp_path / "model.gguf"
    for size in (*range(40), *range(40, len(whole) - 32, 997)):
        path.write_bytes(whole[:size])
        assert only_problem(describe(path)).startswith(f"{path} is truncated"), size
    assert f"{path} is truncated or corrupt: it has {size} bytes and needs at least " in refusal(path)
    path.write_text("<!DOCTYPE html>")
    assert only_problem(describe(path)).startswith(f"{path} is not a GGUF file: it starts with b'<!DOCTYPE")


@pytest.mark.parametrize("name", ["llama", "qwen3.5-moe"])
def test_a_changed_byte_in_the_header_is_harmless_or_named(name, describe, tmp_path):
    whole, path, chance = tiny_gguf.path(name).read_bytes(), tmp_path / "model.gguf", random.Random(0)
    reader, refused = gguf.GGUFReader(tiny_gguf.path(name)), 0
    places = [field.offset for field in (*reader.fields.values(), *(tensor.field for tensor in reader.tensors))]
    for _ in range(60):
        at = chance.choice(places) + chance.randrange(60)
        path.write_bytes(whole[:at] + bytes([chance.randrange(256)]) + whole[at + 1 :])
        for found in describe(path).problems:
            refused += 1
            assert str(path) in found.cause, at
    assert refused > 30


def test_weights_that_are_not_finite_are_named_as_they_load(tmp_path):
    def spoil(tensors):
        tensors["blk.1.ffn_up.weight"][0][5, :2] = np.array([np.nan], np.float16).view(np.uint8)

    path = rewrite(LLAMA, tmp_path / "model.gguf", tensors=spoil)
    with pytest.raises(Problem, match=f"{path} is not .* .blk.1.ffn_up.weight has values that are not finite"):
        InProcess(path)
