"""Serves a tiny random checkpoint of every causal model type in transformers, and compares it with transformers.

    python integration-tests/model_types.py           tries all, and rewrites the table in docs/models.md
    python integration-tests/model_types.py TYPE...   tries those

It exits with 1 if a type gives a wrong answer or a traceback. Each type runs in a fork, as some change global state.
"""

import copy
import multiprocessing
import re
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers
from loguru import logger
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tiny
import tiny_types
from in_process import InProcess, Prompt
from shardline.errors import Problem, describe
from shardline.models.transformers_backend.stateful import Stride

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
TOLERANCE, PATIENCE = 2e-3, 300
NATIVE, PAGED, STATES, REFUSED, UNBUILT = "Native", "Paged KV cache", "Own cache", "Refused", "Not built"
BY_TOKEN, RECOMPUTED, WRONG, FAILED = "Own cache, token by token", "No cache", "Wrong", "Failed"
RIGHT = (NATIVE, PAGED, STATES, BY_TOKEN, RECOMPUTED)
SEEDS = range(3)


def prompts_of(seed):
    """The long one outgrows the tiny configs' windows, and no token is special."""
    return [Prompt(np.random.default_rng(length + seed).integers(4, 300, length).tolist()) for length in (3, 90)]


@torch.no_grad()
def largest_error(shard, model, prompts):
    """Cold, warm and in chunks."""
    errors, expected = [], {}
    for how in ({"chunk": 200}, {"warm": True}, {}):
        for answer, prompt in zip(shard.logprobs(prompts, **how), prompts, strict=True):
            ids = (*prompt.tokens, *answer.argmax(-1).tolist()[:-1])
            if ids not in expected:
                expected[ids] = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -len(answer) :]
            errors.append(np.abs(answer - expected[ids].log_softmax(-1).numpy()).max())
    return np.max(errors)


@torch.no_grad()
def has_tie(model, prompts):
    """Whether transformers' own logprobs jump with its weights' last bits, as they do where two experts are tied."""
    ids, generator = torch.tensor([prompts[-1].tokens]), torch.Generator().manual_seed(0)
    before, model = model(input_ids=ids, use_cache=False).logits.log_softmax(-1), copy.deepcopy(model)
    for _ in range(3):
        for parameter in model.parameters():
            parameter.mul_(1 + 1e-5 * torch.randn(parameter.shape, generator=generator))
        if (model(input_ids=ids, use_cache=False).logits.log_softmax(-1) - before).abs().max() > TOLERANCE:
            return True
    return False


def error_without_ties(shard, model):
    """A tie may fall either way, so prompts that have one are replaced if they miss."""
    for prompts in map(prompts_of, SEEDS):
        if (error := largest_error(shard, model, prompts)) <= TOLERANCE or not has_tie(model, prompts):
            break
    return error


def path_of(shard):
    if shard.model.implementation == "native":
        return NATIVE
    if not shard.cache.state_bytes:
        return PAGED
    slow = {Stride.TOKEN.value: BY_TOKEN, Stride.RECOMPUTE.value: RECOMPUTED}
    return next((slow[what] for what in shard.warmed_up.limitations if what in slow), STATES)


def try_type(model_type, build=tiny_types.build):
    """How it runs, or what else became of it, and a remark."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = build(model_type, Path(folder))
        except Exception as error:
            return UNBUILT, describe(error)
        try:
            shard = InProcess(folder)
            error = error_without_ties(shard, model)
        except Problem as problem:
            return REFUSED, problem.cause.replace(f"{folder} ({model_type})", model_type)
        except Exception:
            return FAILED, traceback.format_exc(-2)
        return path_of(shard) if error <= TOLERANCE else WRONG, f"{error:.0e}"


def in_fork(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            return pool.apply_async(function, arguments).get(PATIENCE)
        except multiprocessing.TimeoutError:
            return FAILED, f"no result in {PATIENCE} s"


def table(results):
    by_outcome = defaultdict(list)
    for model_type, (outcome, remark) in sorted(results.items()):
        by_outcome[outcome].append(
            f"`{model_type}`" + f" ({remark.removeprefix(model_type).partition(':')[0].strip()})" * (outcome == REFUSED)
        )
    built, right = len(results) - len(by_outcome[UNBUILT]), sum(len(by_outcome[outcome]) for outcome in RIGHT)
    lines = [
        f"transformers {transformers.__version__} has {len(results)} causal model types. Of the {built} that the "
        f"script can build, {right} start and are right.",
        "",
        "| Result | Types | `model_type` |",
        "|---|---|---|",
    ]
    listed = (outcome for outcome in (*RIGHT, REFUSED, WRONG, FAILED, UNBUILT) if by_outcome[outcome])
    return lines + [f"| {key} | {len(by_outcome[key])} | {', '.join(by_outcome[key])} |" for key in listed]


def rewrite(kind, lines):
    """Replaces the page's table of that kind of model types."""
    old = rf"^transformers \S+ has \d+ {kind} model types.*\n\n(\|.*\n)+"
    PAGE.write_text(re.sub(old, lambda _: "\n".join(lines) + "\n", PAGE.read_text(), flags=re.M))


def prepare():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    logger.remove()
    torch.set_num_threads(1)
    tiny.tokenizer()
    try_type("olmoe")  # so that no fork has to import what all need


def main(model_types):
    prepare()
    results = {}
    for model_type in model_types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        results[model_type] = in_fork(try_type, model_type)
        print(model_type, *results[model_type], sep=": ", flush=True)
    if not model_types:
        rewrite("causal", table(results))
    sys.exit(any(outcome in (WRONG, FAILED) for outcome, _ in results.values()))


if __name__ == "__main__":
    main(sys.argv[1:])
