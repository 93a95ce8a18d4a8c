"""Plays the router's part for a shard with a draft model, which fills in the drafts that it is given room for."""

from dataclasses import dataclass, field
from itertools import count

import torch

from in_process import CHUNK, MAX_PROMPTS, SLOTS_A_PROMPT, InProcess
from ranks import on_ranks
from shardline.proto import shard_pb2 as pb

NEW_TOKENS = 45


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    drafts: list[tuple[int, list[int]]] = field(default_factory=list)  # each after so many of the answer's tokens

    @property
    def acceptance(self):
        """Of the drafts' first tokens."""
        return sum(draft[0] == self.tokens[at] for at, draft in self.drafts) / len(self.drafts)


@torch.no_grad()
def generate(shard, prompts, room=3, cost=0.0, new_tokens=NEW_TOKENS, **sampling):
    answers, positions = [Answer() for _ in prompts], [0] * len(prompts)
    slots, states = count(), [{} for _ in prompts]
    while waiting := [number for number, answer in enumerate(answers) if len(answer.tokens) < new_tokens]:
        work = pb.StepInput(step=pb.Step(draft_cost=cost))
        for number in waiting:
            known, position = prompts[number].tokens + answers[number].tokens, positions[number]
            row = work.step.rows.add(sequence=number, position=position, tokens=known[position : position + CHUNK])
            if position == 0:
                row.new_sequence.CopyFrom(shard.start(prompts[number]))
                row.new_sequence.sampling.CopyFrom(pb.SamplingParams(seed=number, **sampling))
                row.pages.extend(shard.page_tables(number))
            positions[number] += len(row.tokens)
            row.sample, row.leaves_draft = positions[number] == len(known), bool(answers[number].tokens)
            row.draft.extend([0] * room * row.leaves_draft)
            if shard.cache.state_bytes:
                if position:
                    row.state_source = states[number][position]
                for size in range(len(row.tokens), len(row.tokens) + len(row.draft) + 1):
                    states[number][position + size] = next(slots) % (SLOTS_A_PROMPT * MAX_PROMPTS)
                    row.state_saves.add(tokens=size, slot=states[number][position + size])
        outputs = shard.shard.step(work, iter(())).outputs
        for row in filter(lambda row: row.draft, work.step.rows):
            answers[row.sequence].drafts.append((len(answers[row.sequence].tokens), row.draft[:]))
        for output in outputs:
            positions[output.sequence] += len(output.tokens) - 1
            answers[output.sequence].tokens += [token.id for token in output.tokens]
            answers[output.sequence].logprobs += [token.logprob for token in output.tokens]
    return answers


def generate_on_two_ranks(folder, prompts, **options):
    """Both ranks' answers."""
    return on_ranks(2, _play, folder, prompts, options)


def _play(folder, rank, prompts, options):
    return generate(InProcess(folder, rank, **options), prompts)
