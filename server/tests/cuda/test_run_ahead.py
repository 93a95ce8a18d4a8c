"""Steps that are launched before the last one is read: their order, and that they sample as the host does."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import torch
from cases import randn
from cuda_rig import GPU, MARKS, Unchecked
from rig import Rig

from shardline.backends.batch import Limits
from shardline.backends.reference import ReferenceBackend
from shardline.proto import shard_pb2 as pb
from shardline.worker import device_sampling
from shardline.worker.model_runner import ModelRunner
from shardline.worker.service import Shard

pytestmark = [*MARKS, pytest.mark.usefixtures("one_torch_thread")]

WIDTH, PATIENCE = 45, 60
LIMITS = Limits(tokens=64, rows=32, length=64)
NO_ASSETS = SimpleNamespace(adapter_of=lambda _: None, placement_of=lambda _: None, vocab_size_of=lambda _: WIDTH)
# Each token's logits are its embedding. Some tie, and those of the last token are not finite.
TABLE = (randn(WIDTH + 2, WIDTH) * 8).round() / 4
TABLE[-1, 3] = torch.nan
SETTINGS = [
    {"ranks": True},
    {"repetition_penalty": 1.7, "top_n": WIDTH + 1, "prompt_top_n": WIDTH},
    {
        "temperature": 0.9,
        "top_p": 0.8,
        "seed": 2**64 - 1,
        "ranks": True,
        "frequency_penalty": 0.6,
        "presence_penalty": -0.2,
    },
    {"temperature": 1.5, "min_p": 0.2, "seed": 3, "logit_bias": {4: 3.0, 5: -100.0, 99: 1.0}, "top_n": WIDTH},
    {"logit_bias": {7: 50.0, 8: 1.0}, "min_tokens": 2, "eos_ids": [7, 9]},
    {"temperature": 1, "top_k": 4, "presence_penalty": 2, "raw_logprobs": True, "top_n": WIDTH},
    {"watermark": pb.Watermark(gamma=0.3, delta=4), "repetition_penalty": 1.2},
]


def runner(backend):
    return ModelRunner(Rig(backend, table=[TABLE], limits=LIMITS).forward, backend, 1, NO_ASSETS, LIMITS)


def first_row(sequence, prompt, sampling=None, **row):
    start = pb.NewSequence(sampling=sampling, history=prompt, prompt_length=min(3, len(prompt)))
    pages = [pb.PageIds(ids=[sequence])]
    return pb.Row(sequence=sequence, new_sequence=start, tokens=prompt, pages=pages, sample=True, **row)


def flat(result):
    """Everything that is exact, and the logprobs."""
    exact, logprobs = [], []
    for out in result.outputs:
        exact.append((out.sequence, out.error, len(out.prompt_logprobs), len(out.tokens)))
        for token in (*out.prompt_logprobs, *out.tokens):
            exact += [token.id, token.rank, *(top.id for top in token.top)]
            logprobs += [token.logprob, *(top.logprob for top in token.top)]
    return exact, logprobs


def test_every_setting_gives_the_hosts_tokens_with_masks_drafts_and_reused_slots():
    ours, hosts = runner(Unchecked(torch.float32)), runner(ReferenceBackend(torch.float32, torch.device("cpu")))
    assert (ours.runs_ahead, hosts.runs_ahead) == (True, False)
    draw, launched, lengths = random.Random(0), [], {}

    def run(step, masks=None):
        step.awaits_masks = masks is not None
        expected = hosts.launch(step, lambda: masks)()
        launched.append((ours.launch(step, lambda: masks), expected))
        for out in expected.outputs:
            lengths[out.sequence] = lengths.get(out.sequence, 3) + len(out.tokens)
        return expected

    def decode(sequences, drafts=None):
        drafts = drafts or {}
        return pb.Step(
            rows=[pb.Row(sequence=n, position=lengths[n], sample=True, draft=drafts.get(n)) for n in sequences]
        )

    prompts = [[draw.randrange(WIDTH), WIDTH, 4, draw.randrange(WIDTH)] for _ in SETTINGS]
    rows = [
        first_row(n, prompts[n], own, prompt_logprob_ids=prompts[n][1:] * (n < 2)) for n, own in enumerate(SETTINGS)
    ]
    first = run(pb.Step(rows=[*rows, first_row(7, [WIDTH + 1])]))
    assert [bool(out.error) for out in first.outputs] == [False] * 7 + [True]
    run(decode(range(7)), pb.Masks(sequences={n: pb.Mask(allowed=[draw.randbytes(6)]) for n in (0, 3, 5)}))

    # Sequence 4 now gives token 7 only, so a draft of that is accepted and any other is not.
    masks = pb.Masks(sequences={1: pb.Mask(allowed=[bytes([4, 0, 0, 0, 0, 0]), bytes([12, 0, 0, 0, 0, 0])])})
    drafted = run(decode(range(7), {1: [2, 2], 2: [5], 4: [7, 1, 7]}), masks)
    assert [len(drafted.outputs[n].tokens) for n in (1, 4)] == [2, 2]
    run(decode(range(7)))
    run(pb.Step(rows=[first_row(8, prompts[1], SETTINGS[2]), first_row(9, [1])], finished=[6, 7, 4]))
    run(decode([0, 1, 2, 3, 5, 8, 9]))
    for collect, expected in launched:
        (exact, logprobs), wanted = flat(collect()), flat(expected)
        assert exact == wanted[0]
        assert logprobs == pytest.approx(wanted[1], abs=1e-4, nan_ok=True)


@pytest.mark.parametrize("settings", [SETTINGS, [{}]], ids=["every setting", "none"])
def test_a_result_from_arrays_is_the_one_from_messages(settings, monkeypatch):
    rows = [first_row(n, [n, 4], own) for n, own in enumerate(settings)]
    rows[-1].sequence = 2**64 - 1
    ours, results = runner(Unchecked(torch.float32)), []
    for many, unused in ((len(rows) + 1, "_report_one_each"), (1, "_report")):
        with monkeypatch.context() as patch:
            patch.setattr(device_sampling, "_MANY_ROWS", many)
            patch.delattr(device_sampling, unused)
            results.append(ours.launch(pb.Step(rows=rows))().outputs)
    assert results[0] == results[1]
    assert len(results[0]) == len(rows)


def test_top_tokens_that_tie_are_the_lowest_ids_whatever_others_ask_for():
    ranked = TABLE[0].argsort(descending=True, stable=True).tolist()
    counts = [count for count in range(1, WIDTH) if TABLE[0, ranked[count - 1]] == TABLE[0, ranked[count]]][:2]
    rows = [first_row(n, [0], {"top_n": count}) for n, count in enumerate(counts)]
    result = runner(Unchecked(torch.float32)).launch(pb.Step(rows=rows))()
    assert [[top.id for top in out.tokens[0].top] for out in result.outputs] == [ranked[:count] for count in counts]


@pytest.fixture
def stream():
    """A shard's stream of steps, on a device that ends a step only when it is told to."""
    backend, inputs, launched = Unchecked(torch.float32), SimpleQueue(), SimpleQueue()
    real_fence = backend._runtime.fence

    def fence():
        launched.put(done := threading.Event())
        wait = real_fence()
        return lambda: (done.wait(PATIENCE) or pytest.fail("a step was read too early"), wait())

    shard = Shard(None, None, None)
    shard._runner, backend._runtime.fence = runner(backend), fence
    with ThreadPoolExecutor(3) as executor:
        results = shard.run(iter(inputs.get, None), executor, lambda function: function)
        try:
            yield SimpleNamespace(
                send=lambda **kind: inputs.put(pb.StepInput(**kind).SerializeToString()),
                read=lambda: executor.submit(lambda: pb.StepResult.FromString(next(results)).outputs[0].tokens),
                launched=lambda: launched.get(timeout=PATIENCE),
            )
        finally:
            inputs.put(None)


def greedy(token):
    return int(TABLE[token].argmax())


def test_a_step_is_launched_before_the_one_before_is_read(stream):
    stream.send(step=pb.Step(rows=[first_row(0, [1])]))
    stream.send(step=pb.Step(rows=[pb.Row(position=1, sample=True)]))
    reading, steps = stream.read(), [stream.launched(), stream.launched()]
    assert not reading.done()
    for step in steps:
        step.set()
    assert [reading.result(PATIENCE)[0].id, stream.read().result(PATIENCE)[0].id] == [greedy(1), greedy(greedy(1))]


def test_masks_and_drafts_that_wait_for_a_result_get_it(stream):
    """The router's part: it sends neither until it has read the step before."""
    stream.send(step=pb.Step(rows=[first_row(0, [1])]))
    stream.send(step=pb.Step(rows=[pb.Row(position=1, sample=True)], awaits_masks=True))

    def result():
        reading = stream.read()
        stream.launched().set()
        return [token.id for token in reading.result(PATIENCE)]

    assert result() == [greedy(1)]
    stream.send(masks=pb.Masks(sequences={0: pb.Mask(allowed=[bytes([0, 2, 0, 0, 0, 0])])}))
    assert result() == [9]
    stream.send(step=pb.Step(rows=[pb.Row(position=2, tokens=[9], draft=[greedy(9)], sample=True)]))
    assert result() == [greedy(9), greedy(greedy(9))]


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_launch_never_waits_for_the_device():
    ours = runner(Unchecked(torch.float32))
    torch.cuda.set_sync_debug_mode("error")
    try:
        collect = ours.launch(pb.Step(rows=[first_row(n, [1, 2, 3, 4], own) for n, own in enumerate(SETTINGS[:-1])]))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(out.tokens for out in collect().outputs)
