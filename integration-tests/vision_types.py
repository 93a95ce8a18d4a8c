"""Serves a tiny random checkpoint of every image-text model type in transformers, and compares it with transformers.

    python integration-tests/vision_types.py           tries all, and rewrites the table in docs/models.md
    python integration-tests/vision_types.py TYPE...   tries those

It exits with 1 if a type gives a wrong answer or a traceback.
"""

import sys
import tempfile
import traceback
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import transformers
from PIL import Image
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import tiny_vision
import tiny_vision_types
from in_process import InProcess
from model_types import FAILED, REFUSED, TOLERANCE, UNBUILT, WRONG, in_fork, prepare, rewrite
from shardline.errors import Problem, describe
from tiny_vision import clip, picture

VIDEO, IMAGES, ONE_IMAGE, TEXT = "Images and video", "Images", "One image in a prompt", "Text only"
RIGHT = (VIDEO, IMAGES, ONE_IMAGE)
A, B, CLIP, WORDS = picture(120, 90), picture(64, 100, seed=1), clip(32, 112, 112), " the cat sat on the mat" * 6


@torch.no_grad()
def check_reference(model, processor, markup):
    """A checkpoint that transformers itself cannot run shows nothing, and neither does one that ignores its image."""
    prompts = (
        processor(text=[f"the {markup} of"], images=images, return_tensors="pt").to(torch.float32)
        for images in (tiny_vision.batch_of(processor, [image]) for image in (A, Image.new("RGB", A.size)))
    )
    first, second = (model(**inputs, use_cache=False).logits[0, -1].log_softmax(-1) for inputs in prompts)
    if not (first - second).nan_to_num().abs().max() > 5 * TOLERANCE:
        raise ValueError("its logits do not depend on the image")


def try_prompts(shard, processor, model):
    error = partial(tiny_vision.largest_error, shard, processor, model, chunk=101)
    image, video = shard.model.vision.image, shard.model.vision.video
    errors = {
        "image": error(["<s>the", A, WORDS] + [B, A, "of"] * (not image.only_alone)),
        "text": error(["<s>" + WORDS]),
    }
    outcome, remark = ONE_IMAGE if image.only_alone else IMAGES, image.only_alone
    if not video.error:
        try:
            errors["video"] = error(["<s>the", CLIP, WORDS] + [CLIP[::-1].copy(), "of"] * (not video.only_alone))
            outcome = VIDEO if outcome == IMAGES else outcome
        except Problem as problem:
            remark += f" video: {problem.cause}"
    elif "takes no video" not in video.error:
        remark += f" video: {video.error}"
    remark += "".join(f" {name} {value:.0e}" for name, value in errors.items())
    return outcome if all(value <= TOLERANCE for value in errors.values()) else WRONG, remark


def try_type(model_type):
    """What it takes, or what else became of it; a remark; and whether its decoder is native."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            model, processor = tiny_vision_types.build(model_type, Path(folder))
        except Exception as error:
            return UNBUILT, describe(error), False
        try:
            shard = InProcess(folder, length=tiny_vision_types.POSITIONS, prompts=1)
            is_native = shard.model.implementation == "native"
            if cause := shard.model.vision.image.error if shard.model.HasField("vision") else "it has no vision tower":
                # Any other cause is something that the checkpoint lacks.
                return TEXT if "because " in cause else UNBUILT, cause.rpartition("because ")[2], is_native
            try:
                check_reference(model, processor, shard.model.vision.image.markup)
            except Exception as error:
                return UNBUILT, describe(error), False
            return *try_prompts(shard, processor, model), is_native
        except Problem as problem:
            cause = problem.cause.replace(f"{folder} ({model_type})", "it").replace(folder, "it")
            return TEXT if "cannot take this image" in cause else REFUSED, cause.rpartition("image: ")[2], False
        except Exception:
            return FAILED, traceback.format_exc(-2), False


def table(results):
    rows = defaultdict(list)
    for model_type, (outcome, remark, is_native) in sorted(results.items()):
        cause = f": {remark.partition(' (')[0].partition(';')[0]}" * (outcome in (TEXT, REFUSED))
        rows[outcome, cause].append(f"**`{model_type}`**" if is_native and outcome != UNBUILT else f"`{model_type}`")
    outcomes = [outcome for outcome, *_ in results.values()]
    order = (*RIGHT, TEXT, REFUSED, WRONG, FAILED, UNBUILT)
    return [
        f"transformers {transformers.__version__} has {len(results)} image-text model types. Of the "
        f"{len(results) - outcomes.count(UNBUILT)} that the script can build, {sum(map(outcomes.count, RIGHT))} take "
        "images and are right.",
        "",
        "| Result | Types | `model_type` |",
        "|---|---|---|",
        *(
            f"| {''.join(key)} | {len(rows[key])} | {', '.join(rows[key])} |"
            for key in sorted(rows, key=lambda key: (order.index(key[0]), key[1]))
        ),
    ]


def main(model_types):
    prepare()
    try_type("lfm2_vl")  # so that no fork has to import what all need
    results = {}
    for model_type in model_types or MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        results[model_type] = (*in_fork(try_type, model_type), False)[:3]
        print(model_type, *results[model_type], sep=": ", flush=True)
    if not model_types:
        rewrite("image-text", table(results))
    sys.exit(any(outcome in (WRONG, FAILED) for outcome, *_ in results.values()))


if __name__ == "__main__":
    main(sys.argv[1:])
