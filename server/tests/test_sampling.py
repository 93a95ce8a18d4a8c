"""Both back ends' samplers against transformers' logits processors."""

from collections import Counter

import pytest
import torch
import transformers
from torch.nn import functional

from shardline.backends.cpu.abi import available_levels, padded
from shardline.backends.cpu.backend import CpuBackend
from shardline.backends.interface import Draw
from shardline.backends.reference import ReferenceBackend
from shardline.proto import shard_pb2 as pb
from shardline.worker.sampling import Sampler, uniform

LOGITS = 3 * torch.randn(4, 1003, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=["reference", *available_levels()])
def sample(request):
    backend = (
        ReferenceBackend(torch.float32, torch.device("cpu"))
        if request.param == "reference"
        else CpuBackend(torch.float32, request.param, 2)
    )

    def run(logits, draws):
        width = logits.shape[1]
        scores = functional.pad(logits, (0, padded(width) - width), value=99.0)[:, :width]
        return *backend.sample(scores, draws), scores

    return run


def processed(logits, draw):
    processors = [transformers.TemperatureLogitsWarper(float(draw.temperature))]
    processors += [transformers.TopKLogitsWarper(draw.top_k)] if draw.top_k else []
    processors += [transformers.TopPLogitsWarper(draw.top_p)] if draw.top_p else []
    processors += [transformers.TypicalLogitsWarper(draw.typical_p)] if draw.typical_p else []
    return transformers.LogitsProcessorList(processors)(None, logits.clone()).log_softmax(-1)


@pytest.mark.parametrize(
    "settings",
    [(1, 0, 0, 0), (0.7, 20, 0, 0), (1.3, 0, 0.8, 0), (1, 0, 0, 0.6), (2, 200, 0.9, 0.7), (1, 5000, 1e-9, 0)],
)
def test_the_distribution_is_transformers(sample, settings):
    draws = [Draw(*settings, point) for point in (0, 0.3, 0.77, 1 - 2**-53)]
    tokens, logprobs, scores = sample(LOGITS, draws)
    expected = processed(LOGITS, draws[0])
    torch.testing.assert_close(scores.log_softmax(-1), expected, atol=1e-4, rtol=0)
    assert logprobs == pytest.approx(expected[range(4), tokens].tolist(), abs=1e-4)
    assert all(logprob > -torch.inf for logprob in logprobs)


def test_draws_over_positions_follow_the_distribution(sample):
    count, draw = 4000, Draw(1.5, 8, 0, 0, 0)
    draws = [draw._replace(uniform=uniform(7, position)) for position in range(count)]
    seen = Counter(sample(LOGITS[:1].repeat(count, 1), draws)[0])
    expected = processed(LOGITS[:1], draw)[0].exp() * count
    assert set(seen) == set(expected.nonzero().flatten().tolist())
    chi_square = sum((seen[token] - expected[token]) ** 2 / expected[token] for token in seen)
    assert chi_square < 24.3  # seven degrees of freedom, p = 0.001


def test_greedy_takes_the_first_of_equal_peaks(sample):
    logits = LOGITS.clone()
    logits[0, [500, 1002]] = 20
    tokens, logprobs, _ = sample(logits, [Draw(0, 0, 0, 0, 0)] * 4)
    assert tokens == logits.argmax(-1).tolist()
    assert logprobs == pytest.approx(logits.log_softmax(-1).max(-1).values.tolist(), abs=1e-5)


def test_extreme_temperatures_still_give_tokens(sample):
    tokens, logprobs, _ = sample(LOGITS[:2], [Draw(1.2e-38, 0, 0.5, 0.5, 0.5), Draw(3e38, 0, 0, 0, 0.5)])
    assert tokens == [LOGITS[0].argmax(), 501]
    assert logprobs == pytest.approx([0, -6.9108], abs=1e-3)


@pytest.mark.parametrize("draw", [Draw(0, 0, 0, 0, 0), Draw(1, 5, 0.5, 0.5, 0.5)])
def test_a_row_that_is_not_finite_fails_alone(sample, draw):
    logits = LOGITS.clone()
    logits[0], logits[1, 7], logits[2, 7] = torch.nan, torch.nan, torch.inf
    tokens, logprobs, _ = sample(logits, [draw] * 4)
    assert torch.tensor(logprobs).isfinite().tolist() == [False, False, False, True]
    assert all(0 <= token < 1003 for token in tokens)


def test_repetition_counts_the_prompt_and_the_other_penalties_do_not():
    settings = pb.SamplingParams(repetition_penalty=1.5, frequency_penalty=0.25, presence_penalty=1)
    sampler = Sampler(
        pb.NewSequence(sampling=settings, history=[1, 2, 3], prompt_length=2), upload=lambda values: values
    )
    sampler.accept(3)
    logits = LOGITS[0].clone()
    sampler.process(logits, position=5, before=2, drafted=[2])

    expected = transformers.RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([[1, 2, 3]]), LOGITS[:1].clone())[0]
    expected[2:4] -= torch.tensor([0.25 + 1, 2 * 0.25 + 1])
    torch.testing.assert_close(logits, expected)
