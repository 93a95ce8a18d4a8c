"""`LLM`, called as vLLM's is, gives transformers' answers and leaves nothing behind."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from loguru import logger

import tiny
import tiny_vision
from harness import PATIENCE, is_gone, wait_for
from shardline import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
from shardline.api import client
from tiny_vision import picture

CONTEXT = 300
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=3)
HELLO = [{"role": "user", "content": "the cat"}]


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture(scope="module")
def llm(llama_folder):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"API_KEY": "a", "QUANTIZE": "int4", "MAX_INPUT_TOKENS": "2", "LOG_LEVEL": "error"}.items():
            patch.setenv(name, value)  # meant for some other program
        patch.setenv("HOME", str(llama_folder.parent))
        # LLaMA-Factory's arguments. The thread that starts it ends before it is used.
        arguments = {"trust_remote_code": True, "dtype": torch.float32, "max_model_len": CONTEXT, "enable_lora": True}
        arguments |= {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "disable_log_stats": True}
        arguments |= {"gpu_memory_utilization": 0.9, "max_lora_rank": 8, "enforce_eager": True, "max_num_seqs": 32}
        arguments |= {
            "enable_prefix_caching": True,
            "hf_overrides": {"use_cache": False},
            "enable_chunked_prefill": False,
        }
        with ThreadPoolExecutor(1) as pool:
            started = pool.submit(LLM, model=f"~/{llama_folder.name}", **arguments).result()
    with started:
        yield started


def family_of(llm):
    launcher = psutil.Process(llm._launcher._process.pid)
    return [launcher, *launcher.children(recursive=True)]


def assert_greedy(result, model, inputs=None):
    (output,) = result.outputs
    expected = tiny_vision.logprobs(
        model, inputs or {"input_ids": torch.tensor([result.prompt_token_ids])}, output.token_ids
    )
    assert output.token_ids == expected.argmax(-1).tolist()
    assert output.cumulative_logprob == pytest.approx(expected.amax(-1).sum().item(), abs=1e-2)
    for place, row in zip(output.logprobs, expected, strict=True):
        assert {token: entry.rank for token, entry in place.items()} == dict(
            zip(row.topk(3).indices.tolist(), (1, 2, 3), strict=True)
        )
        assert [entry.logprob for entry in place.values()] == pytest.approx(row[list(place)].tolist(), abs=1e-3)


def test_every_form_of_prompt_gives_transformers_answer(llm, model):
    text, tokenizer = tiny.text(20), llm.get_tokenizer()
    ids = tokenizer.encode(text)
    with_ids = [{"prompt_token_ids": ids, "multi_modal_data": None}, {"prompt_token_ids": np.array(ids)}, ids]
    results = llm.generate([text, {"prompt": text}, *with_ids], GREEDY) + llm.generate(text, GREEDY)
    assert [result.prompt for result in results] == [text, text, None, None, None, text]
    for result in results + llm.generate(ids, GREEDY):
        assert result.prompt_token_ids == ids
        assert_greedy(result, model)
        assert result.outputs[0].text == tokenizer.decode(result.outputs[0].token_ids, skip_special_tokens=True)
        assert result.outputs[0].finish_reason == "length"
    assert llm.generate([]) == []


def test_ten_thousand_prompts_come_back_in_order_with_a_progress_bar(llm, model, capsys):
    ids = torch.cartesian_prod(torch.arange(4, 104), torch.arange(104, 204))
    results = llm.generate(ids.tolist(), SamplingParams(temperature=0, max_tokens=1))
    assert [result.prompt_token_ids for result in results] == ids.tolist()
    with torch.no_grad():
        logits = model(ids).logits[:, -1]
    chosen = logits.gather(1, torch.tensor([result.outputs[0].token_ids for result in results]))
    assert (logits.amax(1, keepdim=True) - chosen).max() < 1e-3
    assert "10000/10000" in capsys.readouterr().err


def test_choices_differ_and_a_seed_repeats_them_even_beyond_one_batch(llm):
    params = SamplingParams(n=100, temperature=2, top_k=-1, top_p=1.0, seed=3, max_tokens=8, min_tokens=8)
    first, again = llm.generate(["the", "the"], params)
    assert first == again
    assert [output.index for output in first.outputs] == list(range(100))
    assert len({tuple(output.token_ids) for output in first.outputs}) > 90
    params.seed = None
    assert llm.generate("the", params) != llm.generate("the", params)


def test_each_prompt_can_have_its_own_ending(llm):
    (plain,) = llm.generate("a cat", GREEDY)[0].outputs
    word, special = tiny.tokenizer().convert_tokens_to_ids(["a", "<|turn|>"])
    settings = [
        {"stop_token_ids": [plain.token_ids[0]]},
        {"logit_bias": {word: 100}, "stop": "aaa"},
        {"logit_bias": {word: 100}, "stop": ["aaa"], "include_stop_str_in_output": True},
        {"logit_bias": {special: 100}, "max_tokens": 2},
        {"logit_bias": {special: 100}, "max_tokens": 2, "skip_special_tokens": False},
        {"ignore_eos": True, "max_tokens": CONTEXT},
        {"ignore_eos": True, "max_tokens": None},
    ]
    results = llm.generate(["a cat"] * len(settings), [SamplingParams(temperature=0, **one) for one in settings])
    stopped, *texts, clamped, unbounded = (result.outputs[0] for result in results)
    assert (stopped.token_ids, stopped.finish_reason, stopped.logprobs) == (plain.token_ids[:1], "stop", None)
    assert [output.text for output in texts] == ["", "aaa", "", "<|turn|><|turn|>"]
    assert len(clamped.token_ids) == len(unbounded.token_ids) == CONTEXT - len(results[0].prompt_token_ids)


def test_prompt_logprobs_are_transformers(llm, model):
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=3, prompt_logprobs=0)
    (result,) = llm.generate(tiny.text(40), params)
    assert_greedy(result, model)
    first, *rest = result.prompt_token_ids
    expected = tiny_vision.logprobs(model, {"input_ids": torch.tensor([[first]])}, rest)
    assert result.prompt_logprobs[0] is None
    found = [place[token].logprob for token, place in zip(rest, result.prompt_logprobs[1:], strict=True)]
    assert found == pytest.approx(expected[range(len(rest)), rest].tolist(), abs=1e-3)


def test_every_logprob_has_its_rank_in_a_chat_too(llm, model):
    params = SamplingParams(temperature=3, max_tokens=9, ignore_eos=True, logprobs=0, prompt_logprobs=0, seed=1)
    (result,) = llm.chat(HELLO, params)
    first, *rest = result.prompt_token_ids + result.outputs[0].token_ids
    rows = tiny_vision.logprobs(model, {"input_ids": torch.tensor([[first]])}, rest)
    for token, place, row in zip(rest, result.prompt_logprobs[1:] + result.outputs[0].logprobs, rows, strict=True):
        assert (row > row[token] + 1e-4).sum() < place[token].rank <= (row > row[token] - 1e-4).sum()


def test_structured_outputs_hold(llm):
    schema, choices = {"enum": [{"a": 1}, [True]]}, ["a (b)", "c|d.\n", "中 #-"]
    forms = [{"json": schema}, {"json": json.dumps(schema)}, {"regex": "[0-9]{4}"}, {"choice": choices}]
    params = [SamplingParams(n=8, max_tokens=200, structured_outputs=StructuredOutputsParams(**one)) for one in forms]
    *values, digits, chosen = ([out.text for out in result.outputs] for result in llm.generate(["a"] * 4, params))
    assert all(json.loads(text) in schema["enum"] for texts in values for text in texts)
    assert all(re.fullmatch("[0-9]{4}", text) for text in digits)
    assert set(chosen) <= set(choices)


@pytest.mark.parametrize(
    "options", [{}, {"add_generation_prompt": False}, {"add_generation_prompt": False, "continue_final_message": True}]
)
def test_chat_goes_through_the_template(llm, model, options):
    talks = [HELLO, [*HELLO, {"role": "assistant", "content": "a mat"}]]
    results = llm.chat(talks, GREEDY, **options)
    for talk, result in zip(talks, results, strict=True):
        wanted = {"add_generation_prompt": True, "tokenize": False} | options
        assert result.prompt == tiny.tokenizer().apply_chat_template(talk, **wanted)
        assert_greedy(result, model)
    assert llm.chat(HELLO, GREEDY, **options) == results[:1]


def test_chat_leaves_thoughts_and_tool_calls_in_the_text(llm):
    text = '<think>a</think><tool_call>{"name": "f", "arguments": {}}</tool_call>'
    params = SamplingParams(max_tokens=200, structured_outputs=StructuredOutputsParams(choice=[text]))
    assert llm.chat(HELLO, params)[0].outputs[0].text == text


def test_adapters_share_a_call_and_a_new_id_reads_the_files_again(llm, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tuned = [tiny.adapter(model, tmp_path / f"{seed}", seed=seed, target_modules="all-linear") for seed in (0, 1)]
    requests = [LoRARequest("a", 1, "0"), None, LoRARequest("a", 2, tmp_path / "1")]
    results = llm.generate([tiny.text(30)] * 3, GREEDY, lora_request=requests)
    assert [result.lora_request for result in results] == requests
    for result, expected in zip(results, [tuned[0], model, tuned[1]], strict=True):
        assert_greedy(result, expected)
    retrained = tiny.adapter(model, tmp_path / "0", seed=2, target_modules="all-linear")
    assert_greedy(llm.chat(HELLO, GREEDY, lora_request=LoRARequest("a", 3, "0"))[0], retrained)
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match=r"Adapter 'b': .*lacks adapter_model"):
        llm.generate("the", lora_request=LoRARequest("b", 4, "empty"))


@pytest.mark.parametrize(
    ("prompt", "settings", "cause"),
    [
        ("the " * CONTEXT, {}, "at most 299 tokens"),
        ("", {}, "empty"),
        ([5, 9999], {}, "9999"),
        ([5, 0.5], {}, "token ids"),
        ({"prompt_embeds": [1]}, {}, "'prompt_embeds' is not supported"),
        ({"prompt": "a", "multi_modal_data": {"audio": []}}, {}, "'audio'"),
        ({"prompt": "a", "multi_modal_data": {"image": picture(9, 9)}}, {}, "text alone"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"top_p": float("nan")}, "Out of range"),
    ],
    ids=range(9),
)
def test_a_bad_prompt_is_named_with_its_cause(llm, prompt, settings, cause):
    with pytest.raises(ValueError, match=f"^Prompt 1: .*{cause}"):
        llm.generate(["the", prompt], [GREEDY, SamplingParams(**settings)])


def test_a_prompt_that_cannot_fit_fails_before_the_others_have_run(llm, monkeypatch):
    asked, ask = [], client._Connection.send_call
    monkeypatch.setattr(client._Connection, "send_call", lambda self, call: (asked.append(call), ask(self, call)))
    with pytest.raises(ValueError, match="Prompt 5000"):
        llm.generate([*["the"] * 5000, "the " * CONTEXT], GREEDY)
    assert asked[0].subject == "Prompt 5000"


def test_ctrl_c_ends_the_call_and_its_requests_but_not_the_model(llm, model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(client._Connection, "read_answer", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        before = psutil.Process().num_fds()
        with pytest.raises(KeyboardInterrupt) as _kept_as_a_notebook_keeps_it:
            llm.generate(["the"] * 500, GREEDY)
    assert psutil.Process().num_fds() <= before
    assert os.getpgid(family_of(llm)[0].pid) != os.getpgid(0)
    assert_greedy(llm.generate("the", GREEDY)[0], model)


def test_it_works_inside_an_event_loop_and_from_several_threads(llm):
    async def cell():
        return llm.generate("the", GREEDY)

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: asyncio.run(cell()), range(4)))
    assert results == [llm.generate("the", GREEDY)] * 4


def test_it_opens_no_tcp_port(llm):
    assert [process.net_connections("inet") for process in family_of(llm)] == [[], []]


def test_images_give_transformers_answer_and_a_lost_launcher_is_named(tmp_path):
    family, lines = "qwen2_5_vl", []
    model, processor = tiny_vision.build(family, tmp_path)
    mark, images = tiny_vision.MARKUP[family], [picture(40, 30), picture(20, 50, 1)]
    text = f"{mark}the{mark} cat"
    limits = {"image": 2, "video": 2, "audio": 2}
    with LLM(tmp_path, dtype="float", limit_mm_per_prompt=limits, disable_log_stats=False) as llm:
        sink = logger.add(lines.append)
        prompts = [
            {"prompt": text, "multi_modal_data": {"image": images}},
            {"prompt_token_ids": processor.tokenizer.encode(text), "multi_modal_data": {"image": images}},
            {"prompt": text, "multi_modal_data": {"image": [tiny_vision.png(images[0]), images[1].convert("CMYK")]}},
        ]
        inputs = processor(text=[text], images=[images], return_tensors="pt")
        for result in llm.generate(prompts, GREEDY):
            assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
            assert_greedy(result, model, inputs)

        url = {"type": "image_url", "image_url": {"url": tiny_vision.data_url(images[1])}}
        talk = [{"role": "user", "content": [{"type": "image_pil", "image_pil": images[0]}, "the", url]}]
        templated = f"<s><|turn|>user\n{mark}the{mark}<|end|>\n<|turn|>assistant\n"
        inputs = processor(text=[templated], images=[images], return_tensors="pt")
        assert_greedy(llm.chat(talk, GREEDY)[0], model, inputs)

        with pytest.raises(ValueError, match="at most 2"):
            llm.generate({"prompt": mark * 3, "multi_modal_data": {"image": images[:1] * 3}})
        with pytest.raises(ValueError, match="enable_lora=True"):
            llm.generate("the", lora_request=LoRARequest("a", 1, tmp_path))
        wait_for(lambda: any("generated_tokens=6" in line for line in lines), "a request's log line")
        logger.remove(sink)

        launcher, shard = family_of(llm)
        launcher.kill()
        wait_for(lambda: is_gone(shard), "the shard to end")
        with pytest.raises(RuntimeError, match="killed by signal 9"):
            llm.generate("the")
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("the")


def test_a_failed_start_raises_its_cause(folder):
    before = psutil.Process().children()
    with pytest.raises(RuntimeError, match=r"(?s)^invalid value 'int3'.*bfloat16"):
        LLM(folder, dtype="int3")
    with pytest.raises(TypeError, match="max_modle_len"):
        LLM(folder, swap_space=4, max_modle_len=9)
    with pytest.raises(RuntimeError, match="--cpu-offload-gb is refused"):
        LLM(folder, cpu_offload_gb=4)
    with pytest.raises(RuntimeError, match="--gpu-memory-utilization"):
        LLM(folder, gpu_memory_utilization=90, max_num_seqs=None)
    with pytest.raises(ValueError, match="tensor_parallel_size"):
        LLM(folder, pipeline_parallel_size=2)
    (folder / "config.json").unlink()
    with pytest.raises(RuntimeError, match=r"^[^\n]*config\.json[^\n]*$"):
        LLM(folder)
    assert psutil.Process().children() == before


SCRIPT = """
import os, sys
import shardline
assert "numpy" not in sys.modules
from shardline import LLM, SamplingParams

llm = LLM(sys.argv[1])
if os.fork() == 0:
    sys.exit()  # runs the exit handlers of its copy
os.wait()
if os.fork() == 0:  # outlives the script, with copies of its descriptors
    os.close(1)
    os.read(int(sys.argv[2]), 1)
    os._exit(0)
print(llm.generate("the", SamplingParams(temperature=2))[0].outputs[0].token_ids, "torch" in sys.modules, flush=True)
input()
"""


def test_a_script_needs_no_guard_repeats_itself_and_leaves_nothing_however_it_ends(llama_folder, tmp_path_factory):
    scratch, printed = tmp_path_factory.mktemp("t"), []
    (scratch / "script.py").write_text(SCRIPT)
    for killed in (False, True):
        held, release = os.pipe()
        command = [sys.executable, scratch / "script.py", llama_folder, str(held)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [held]}
        with subprocess.Popen(command, env=os.environ | {"PATH": "/usr/bin:/bin"}, text=True, **pipes) as script:
            try:
                printed.append(script.stdout.readline())
                (launcher,) = [child for child in psutil.Process(script.pid).children() if child.name() == "shardline"]
                (shard,) = launcher.children()
                sockets = {os.path.dirname(end.laddr) for end in launcher.net_connections("unix") if end.laddr}  # noqa: PTH120
                assert not [area for area in shard.memory_maps() if area.path.startswith("/dev/shm")]
                if killed:
                    script.kill()
                else:
                    script.communicate("\n", PATIENCE)
                    assert (script.returncode, is_gone(launcher), is_gone(shard)) == (0, True, True)
            finally:
                os.close(release)
                os.close(held)
        wait_for(lambda: is_gone(launcher) and is_gone(shard), "the processes to end")  # noqa: B023
        assert sockets
        assert not any(map(os.path.exists, sockets))
    assert printed[0] == printed[1]
    assert printed[0].endswith("] False\n")
