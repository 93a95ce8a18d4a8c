"""Runs a shard in the test's own process, and plays the router's part. A case takes a fraction of a second."""

import copyreg
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import tokenizers
import torch

from shardline.backends.batch import PAGE_TOKENS
from shardline.backends.selection import DeviceOptions
from shardline.checkpoint.options import CheckpointOptions
from shardline.errors import Problem
from shardline.proto import shard_pb2 as pb
from shardline.worker.service import Shard

# CHUNK is no multiple of a page.
CHUNK, NEW_TOKENS, MAX_PROMPTS, PAGES_A_TABLE = 37, 3, 24, 8
# Of a prompt's state slots, the first is its checkpoint. The others take its last token and each drafted one.
SLOTS_A_PROMPT = 4


@dataclass
class Prompt:
    tokens: list[int]
    adapter: Path | None = None
    images: list[tuple[pb.Image, list[range]]] = field(default_factory=list)
    pooled: dict = field(default_factory=dict)  # the fields of a `PooledInput`


def _parsed_image(data):
    return pb.Image.FromString(data)


# Prompts go to other ranks' processes, and pickle cannot find a generated class by its module's name.
copyreg.pickle(pb.Image, lambda image: (_parsed_image, (image.SerializeToString(),)))


def random_prompt(length, seed=0, vocabulary=331, **more):
    return Prompt(np.random.default_rng(seed).integers(0, vocabulary, length).tolist(), **more)


class InProcess:
    def __init__(
        self,
        folder,
        rank=None,
        quantize=None,
        quantize_vision=None,
        spare_tokens=0,
        length=PAGE_TOKENS * PAGES_A_TABLE,
        prompts=MAX_PROMPTS,
        draft_model=None,
        **device,
    ):
        device = DeviceOptions(**{"device": "cpu", "cpu_threads": 1} | device)
        self._scratch = tempfile.TemporaryDirectory()
        draft_model = draft_model and str(draft_model)
        options = CheckpointOptions(
            str(folder), quantize=quantize, quantize_vision=quantize_vision, draft_model=draft_model
        )
        self.shard = Shard(options, device, Path(self._scratch.name))
        self._last_id = 0
        with torch.no_grad():
            found = self.shard.describe(pb.DescribeRequest(max_rows=MAX_PROMPTS, rank=rank, spare_tokens=spare_tokens))
            for problem in found.problems:
                raise Problem(problem.cause, problem.remedy)
            self.model, self._tokenizer, self._pages = found.model, found.text.tokenizer, -(-length // PAGE_TOKENS)
            self.cache = self.shard.load(
                pb.StepLimits(max_tokens=min(4, prompts) * length, max_rows=MAX_PROMPTS, max_length=length)
            )
            pages, slots = self._pages * len(self.cache.groups), SLOTS_A_PROMPT * bool(self.cache.state_bytes)
            request = pb.WarmupRequest(pages=pages * prompts, state_slots=slots * prompts)
            self.warmed_up = self.shard.warmup(request)

    @torch.no_grad()
    def prompt_with(self, text, media, **more):
        """`text` has a placeholder for each of `media`, which are `pb.Image`s, in order."""
        vision, expanded, infos = self.model.vision, "", []
        for medium in media:
            modality = vision.video if medium.HasField("video") else vision.image
            if refusal := modality.error or (modality.only_alone if len(media) > 1 else ""):
                raise Problem(refusal, "Send less")
            infos.append(self.shard.assets.inspect_image(medium))
            before, _, text = text.partition(modality.markup if modality.replaces_markup else modality.placeholder)
            expanded += before + infos[-1].expansion
        tokens = tokenizers.Tokenizer.from_str(self._tokenizer).encode(expanded + text, add_special_tokens=False).ids
        filled, images = [at for at, token in enumerate(tokens) if token in vision.token_ids], []
        for medium, info in zip(media, infos, strict=True):
            images.append((medium, [range(filled[0] + span.start, filled[0] + span.end) for span in info.spans]))
            filled = filled[sum(map(len, images[-1][1])) :]
        return Prompt(tokens, images=images, **more)

    @torch.no_grad()
    def logprobs(self, prompts, chunk=CHUNK, warm=False, drafts=None):
        """[prompts, new tokens, vocabulary], decoded greedily. The prompts share their steps, long ones in chunks.

        If `warm`, each starts after its last whole page, as from the prefix cache that the last call left.
        `drafts` has up to two tokens for each prompt, which follow its last chunk.
        """
        starts = [self.start(prompt) for prompt in prompts]
        cached = [self._boundary(prompt, (len(prompt.tokens) - 1) // PAGE_TOKENS * PAGE_TOKENS) for prompt in prompts]
        positions = [position * warm for position in cached]
        slots = [{position: number * SLOTS_A_PROMPT} for number, position in enumerate(cached)]
        answers = [[] for _ in prompts]
        while waiting := [number for number, answer in enumerate(answers) if len(answer) < NEW_TOKENS]:
            step = pb.Step()
            for number in waiting:
                tokens, position = prompts[number].tokens, positions[number]
                end = self._boundary(prompts[number], position + chunk)
                row = step.rows.add(sequence=number, position=position, tokens=tokens[position:end])
                if starts[number] is not None:
                    row.new_sequence.CopyFrom(starts[number])
                    row.pages.extend(self.page_tables(number))
                    starts[number] = None
                positions[number] += len(row.tokens) or 1
                row.sample = positions[number] >= len(tokens)
                if drafts and positions[number] == len(tokens):
                    row.draft.extend(drafts[number])
                if self.cache.state_bytes:
                    _place_states(row, cached[number], slots[number])
            for output in self.shard.step(pb.StepInput(step=step), iter(())).outputs:
                positions[output.sequence] += len(output.tokens) - 1
                for token in output.tokens:
                    answers[output.sequence].append([c.logprob for c in sorted(token.top, key=lambda c: c.id)])
        answers = [np.array(answer) for answer in answers]
        return np.array(answers) if len({answer.shape for answer in answers}) == 1 else answers

    @torch.no_grad()
    def vectors(self, prompts, chunk=CHUNK):
        """[prompts, values] of a model that pools. The prompts share their steps, in chunks if the model allows."""
        step, size = pb.Step(), PAGE_TOKENS * PAGES_A_TABLE if self.model.pooling.whole_inputs else chunk
        results = {}
        for position in range(0, max(len(prompt.tokens) for prompt in prompts), size):
            for number, prompt in enumerate(prompts):
                if tokens := prompt.tokens[position : position + size]:
                    row = step.rows.add(sequence=number, position=position, tokens=tokens)
                    row.sample = position + size >= len(prompt.tokens)
                    if not position:
                        row.new_sequence.CopyFrom(self.start(prompt))
                        row.new_sequence.pooled.CopyFrom(pb.PooledInput(**prompt.pooled))
                        row.pages.extend(self.page_tables(number))
            for output in self.shard.step(pb.StepInput(step=step), iter(())).outputs:
                results[output.sequence] = np.frombuffer(output.pooled, "<f4")
            step.Clear()
        return np.stack([results[number] for number in range(len(prompts))])

    def _boundary(self, prompt, position):
        """No chunk ends among tokens that attend to each other."""
        spans = [span for _, own in prompt.images for span in own if self.model.vision.bidirectional_tokens]
        return next((span.stop for span in spans if position in span[1:]), position)

    def page_tables(self, number):
        tables = range(number * len(self.cache.groups), (number + 1) * len(self.cache.groups))
        return [pb.PageIds(ids=range(table * self._pages, (table + 1) * self._pages)) for table in tables]

    def start(self, prompt):
        start, assets = pb.NewSequence(sampling=pb.SamplingParams(top_n=self.model.vocab_size)), self.shard.assets
        if prompt.adapter:
            start.adapter, source = self._new_id(), pb.AdapterSource(path=str(prompt.adapter))
            checked = assets.check_adapter(source)
            start.sampling.top_n = checked.vocab_size or self.model.vocab_size
            assets.load_adapter(pb.LoadAdapterRequest(id=start.adapter, source=source, checked=checked))
        for image, spans in prompt.images:
            placed = start.images.add(id=self._new_id(), spans=[pb.Span(start=s.start, end=s.stop) for s in spans])
            adapter = prompt.adapter and start.adapter
            assets.encode_image(pb.EncodeImageRequest(id=placed.id, image=image, adapter=adapter))
        return start

    def _new_id(self):
        self._last_id += 1
        return self._last_id


def _place_states(row, cached, slots):
    """`slots` has the slot of the state at each position. That at `cached` is the checkpoint."""
    if row.position:
        row.state_source = slots[row.position]
    end = row.position + (len(row.tokens) or 1)
    saves = {end + ahead: slots[cached] + 1 + ahead for ahead in range(len(row.draft) + 1)}
    if row.position < cached <= end:
        saves[cached] = slots[cached]
    row.state_saves.extend(pb.StateSave(tokens=at - row.position, slot=slot) for at, slot in sorted(saves.items()))
    slots |= saves


@torch.no_grad()
def assert_logprobs(found, prompts, model, tolerance=1e-3):
    """Against transformers, which is given the tokens that we chose."""
    for answer, prompt in zip(found, prompts, strict=True):
        ids = torch.tensor([prompt.tokens + answer.argmax(-1).tolist()[:-1]])
        expected = model(ids, use_cache=False).logits[0, -len(answer) :].log_softmax(-1)
        np.testing.assert_allclose(answer, expected, atol=tolerance, rtol=0, err_msg=f"{len(prompt.tokens)} tokens")


def assert_matches(folder, model, tolerance=1e-3, **options):
    """Whole prompts on a cold cache, the same on a warm one, and then in odd chunks. Gives the shard."""
    shard, prompts = InProcess(folder, **options), [random_prompt(length, length) for length in (1, 30, 97, 200)]
    for how in ({"chunk": 200}, {"warm": True}, {}):
        assert_logprobs(found := shard.logprobs(prompts, **how), prompts, model, tolerance)
    if shard.cache.state_bytes:
        # The first drafted token is accepted and the second is not, so the state between them has to be taken up.
        drafts = [[answer[0].argmax(), answer[1].argmin()] for answer in found]
        assert_logprobs(shard.logprobs(prompts, warm=True, drafts=drafts), prompts, model, tolerance)
    return shard
