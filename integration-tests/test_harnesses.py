"""Programs that put a server through its paces: lm-eval, schemathesis and `shardline bench`."""

import json
import subprocess
import sys

import pytest

import released
import tiny
from harness import PATIENCE, Server, run


@pytest.fixture(scope="module")
def server(llama_folder):
    """Of text alone and without the adapter API, so that no made-up URL or hub id is ever fetched."""
    with Server(llama_folder, "--enable-prefill-logprobs", "--max-total-tokens", 200) as running:
        yield running


def test_lm_eval_scores_a_task_as_its_own_back_end_does(server, llama_folder):
    import datasets  # here, so that only the worker that runs this test pays for the imports
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager

    def task(name, **settings):
        rows = [
            {"question": f"the {tiny.text(3 + 4 * row, row)} a", "answer": row % 3}
            | {"choices": [f"{tiny.text(choice, 9 * row + choice)} cat".strip() for choice in range(3)]}
            for row in range(12)
        ]
        data = datasets.DatasetDict(test=datasets.Dataset.from_list(rows))
        return {"task": name, "custom_dataset": lambda **_: data, "test_split": "test"} | settings

    def evaluate(model):
        choice = task("choice", output_type="multiple_choice", doc_to_text="question", doc_to_target="answer")
        choice |= {"doc_to_choice": "choices", "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]}
        tasks = TaskManager(include_defaults=False).load([choice])
        found = lm_eval.evaluate(model, tasks, bootstrap_iters=0)
        return found["results"], [
            answer for sample in found["samples"]["choice"] for answer in sample["filtered_resps"]
        ]

    url, name = f"{server.url}/v1/completions", str(llama_folder)
    scores, answers = evaluate(LocalCompletionsAPI(base_url=url, model=name, batch_size=4, max_retries=1))
    expected_scores, expected = evaluate(HFLM(name, device="cpu", dtype="float32", batch_size=4))
    assert len(answers) == 36
    assert [logprob for logprob, _ in answers] == pytest.approx([logprob for logprob, _ in expected], abs=1e-2)
    assert [greedy for _, greedy in answers] == [greedy for _, greedy in expected]
    assert scores == expected_scores


def test_schemathesis_finds_no_server_error_and_no_answer_off_its_schema(server, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/api-doc/openapi.json"]
    command += ["--url", server.url, "--checks", checks, "--seed", "0", "--max-examples", "12", "--no-shrink"]
    command += ["--phases", "examples,fuzzing", "--suppress-health-check", "all", "--request-timeout", str(PATIENCE)]
    before = server.metric("tgi_request_success")
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert server.metric("tgi_request_success") > before, "nothing got past validation"


@pytest.mark.parametrize("route", [(), ("--chat",)], ids=["completions", "chat"])
def test_bench_counts_what_the_server_counts(server, route, tmp_path):
    before = server.metric("tgi_request_generated_tokens_sum")
    workload = ("--concurrency", "1,4", "--rounds", 2, "--prompt-words", 9, "--new-tokens", 20, "--seed", 0)
    result = run("bench", server.url, *workload, *route, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    levels = json.loads((tmp_path / "bench.json").read_text())["levels"]
    assert [(level["concurrency"], level["new_tokens"]) for level in levels] == [(1, 40), (4, 160)]
    assert server.metric("tgi_request_generated_tokens_sum") == before + 20 + 40 + 160  # with the warm-up
    assert all(f" {level['tokens_per_second']:.1f} " in result.stdout for level in levels)
    assert (tmp_path / "bench.svg").exists()
    released.assert_kept("bench.json", released.bench_json(tmp_path / "bench.json"))


def test_the_released_routes_fields_and_headers_remain(server):
    released.assert_kept("http", released.http_api(server))


def test_the_released_fields_of_inspect_remain(llama_folder):
    released.assert_kept("inspect --json", released.inspect_json(llama_folder))
