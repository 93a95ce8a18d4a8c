"""Tiny random vision models with their real processors, and transformers' answers for them."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image
from transformers.video_utils import VideoMetadata

import tiny
from shardline.proto import shard_pb2 as pb

SPECIAL = ["<|vision_start|>", "<|image_pad|>", "<|video_pad|>", "<|vision_end|>", "<start_of_image>", "<end_of_image>"]
SPECIAL += ["<image_soft_token>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
SPECIAL += [*(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)), "<|image|>"]
TOWER = {"hidden_size": 24, "intermediate_size": 30, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
GEMMA_TOWER = {"vision_config": TOWER | {"image_size": 48, "vision_use_head": False}, "mm_tokens_per_image": 36}
MARKUP = {
    "qwen2_vl": "<|vision_start|><|image_pad|><|vision_end|>",
    "qwen2_5_vl": "<|vision_start|><|image_pad|><|vision_end|>",
    "gemma3": "<start_of_image>",
    "idefics3": "<image>",
    "smolvlm": "<image>",
    "mllama": "<|image|>",
}


def template(markups):
    """A chat template that writes those for the parts of their types."""
    content = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{{{ {markups}.get(part.type, part.text) }}}}{{% endfor %}}{{% endif %}}"
    )
    return tiny.TEMPLATE.replace("{{ m.content }}", content)


def tokenizer(family):
    backend = tokenizers.Tokenizer.from_str(tiny.tokenizer().backend_tokenizer.to_str())
    backend.add_special_tokens(SPECIAL)
    content = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{{{ '{MARKUP[family]}' if part.type == 'image' else part.text }}}}{{% endfor %}}{{% endif %}}"
    )
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template="<s>" + tiny.TEMPLATE.replace("{{ m.content }}", content),
        extra_special_tokens=named if family == "gemma3" else {},
    )


def _qwen(family, text, tokens):
    vision = {"depth": 2, "num_heads": 2, "patch_size": 4}
    if family == "qwen2_vl":
        vision |= {"embed_dim": 24, "hidden_size": 60}
    else:
        vision |= {"hidden_size": 24, "intermediate_size": 30, "out_hidden_size": 60}
        vision |= {"window_size": 16, "fullatt_block_indexes": [1]}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 2, 2]}
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    settings = {f"{name}_token_id": tokens.convert_tokens_to_ids(f"<|{token}|>") for name, token in names.items()}
    images = transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
    kind = transformers.Qwen2VLProcessor if family == "qwen2_vl" else transformers.Qwen2_5_VLProcessor
    processor = kind(images, tokens, transformers.Qwen2VLVideoProcessor())
    return settings | {"text_config": text | {"rope_parameters": rope}, "vision_config": vision}, processor


def _gemma(_, text, tokens):
    text |= {"head_dim": 14, "sliding_window": 21, "sliding_window_pattern": 3}
    ids = {f"{name}_token_index": getattr(tokens, f"{name}_token_id") for name in ("boi", "eoi", "image")}
    images = transformers.Gemma3ImageProcessor(size={"height": 48, "width": 48})
    return GEMMA_TOWER | ids | {"text_config": text}, transformers.Gemma3Processor(images, tokens, image_seq_length=36)


def _idefics(family, text, tokens):
    settings = {"text_config": text | {"model_type": "llama"}, "vision_config": TOWER | {"image_size": 32}}
    settings |= {"image_token_id": tokens.convert_tokens_to_ids("<image>"), "scale_factor": 2, "pad_token_id": 1}
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    if family == "idefics3":
        return settings, transformers.Idefics3Processor(transformers.Idefics3ImageProcessor(**sizes), tokens, 16)
    images, videos = transformers.SmolVLMImageProcessor(**sizes), transformers.SmolVLMVideoProcessor()
    return settings, transformers.SmolVLMProcessor(images, tokens, videos, 16)


def _mllama(_, text, tokens):
    image_id = tokens.convert_tokens_to_ids("<|image|>")  # as in the real one, just past the output head
    text |= {"vocab_size": image_id, "num_hidden_layers": 4, "cross_attention_layers": [1, 3]}
    vision = {name: value for name, value in TOWER.items() if name != "num_attention_heads"}
    vision |= {"attention_heads": 2, "image_size": 16, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    settings = {"text_config": text, "vision_config": vision | {"vision_output_dim": 48}, "image_token_index": image_id}
    return settings, transformers.MllamaProcessor(
        transformers.MllamaImageProcessor(size={"height": 16, "width": 16}), tokens
    )


def build(family, folder, positions=1000, **saving):
    """Saves a model and its processor, and gives both."""
    maker = {"qwen": _qwen, "gemm": _gemma, "idef": _idefics, "smol": _idefics, "mlla": _mllama}[family[:4]]
    tokens = tokenizer(family)
    settings, processor = maker(family, tiny.SIZES | {"max_position_embeddings": positions}, tokens)
    processor.chat_template = tokens.chat_template
    config = transformers.AutoConfig.for_model(family, **settings)
    model = tiny.randomize(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    model.get_output_embeddings().weight.data[len(tiny.tokenizer()) :] *= 0.05  # so that it writes no image token
    model.save_pretrained(folder, **saving)
    processor.save_pretrained(folder)
    return model, processor


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def clip(count=8, width=64, height=48, seed=0):
    """Frames, [count, height, width, 3]."""
    return np.random.default_rng(seed).integers(0, 256, (count, height, width, 3), np.uint8)


def video_file(frames, container="matroska", codec="ffv1", pixels="bgr0", fps=4):
    """Lossless, unless told otherwise."""
    import av  # the GPU tests use this module on hosts without it

    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, fps, width=frames.shape[2], height=frames.shape[1], pix_fmt=pixels)
        for frame in [*(av.VideoFrame.from_ndarray(frame, "rgb24") for frame in frames), None]:
            output.mux(stream.encode(frame))
    return file.getvalue()


def for_shard(medium):
    """A picture or a clip, as the router hands it over."""
    if isinstance(medium, Image.Image):
        return pb.Image(data=png(medium), digest=png(medium), max_pixels=10**7)
    data, limits = video_file(medium), pb.VideoLimits(max_frames=1000, max_pixels=10**8)
    return pb.Image(data=data, digest=data, max_pixels=10**7, video=limits)


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else png(image)).decode()


def markdown(parts):
    return "".join(part if isinstance(part, str) else f"![]({data_url(part)})" for part in parts)


def inputs_for(processor, family, parts):
    text = "".join(part if isinstance(part, str) else MARKUP[family] for part in parts)
    images = [part for part in parts if not isinstance(part, str)]
    return processor(text=[text], images=[images] if images else None, return_tensors="pt")


@torch.no_grad()
def logprobs(model, inputs, ids):
    """transformers' distribution before each of `ids`."""
    inputs, more = dict(inputs), len(ids) - 1
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([ids[:-1]], dtype=torch.long)], 1)
    for name in inputs.keys() & {"attention_mask", "token_type_ids", "mm_token_type_ids", "cross_attention_mask"}:
        inputs[name] = torch.cat([inputs[name], *[inputs[name][:, -1:]] * more], 1)
    return model(**inputs, use_cache=False).logits[0, -len(ids) :].log_softmax(-1)


def batch_of(processor, images):
    """Of one prompt. GOT-OCR2 would take a nested list for the pages of one document."""
    return images if isinstance(processor, transformers.GotOcr2Processor) else [images]


def largest_error(shard, processor, model, parts, adapter=None, chunk=37, drafts=False):
    """Of an in-process shard's logprobs for texts, pictures and clips: cold, warm and in chunks."""
    vision, media = shard.model.vision, [part for part in parts if not isinstance(part, str)]
    markup = {Image.Image: vision.image.markup, np.ndarray: vision.video.markup}
    text = "".join(markup.get(type(part), part) for part in parts)
    prompt = shard.prompt_with(text, list(map(for_shard, media)), adapter=adapter)
    images, clips = ([medium for medium in media if isinstance(medium, kind)] for kind in markup)
    given = {"images": batch_of(processor, images)} if images else {}
    if clips:
        metadata = [VideoMetadata(len(c), 4, c.shape[2], c.shape[1], len(c) / 4, None, [*range(len(c))]) for c in clips]
        given |= {"videos": [clips], "video_metadata": metadata}
    inputs = (processor if media else processor.tokenizer)(
        text=[text], **given, add_special_tokens=False, return_tensors="pt"
    )
    inputs = {name: x.float() if getattr(x, "dtype", None) == torch.bfloat16 else x for name, x in inputs.items()}
    assert prompt.tokens == inputs["input_ids"][0].tolist(), "the processor gives other tokens"
    found = [shard.logprobs([prompt], **how)[0] for how in ({"chunk": 10**6}, {"warm": True}, {"chunk": chunk})]
    if drafts:  # the first is accepted, and the second is not
        found.append(shard.logprobs([prompt], warm=True, drafts=[[found[0][0].argmax(), found[0][1].argmin()]])[0])
    expected = logprobs(model, inputs, found[0].argmax(-1).tolist()).numpy()
    return np.abs(np.array(found) - expected[:, : found[0].shape[1]]).max()


def assert_matches(server, processor, family, prompts, models):
    """Sends each prompt, a list of texts and images, to each of `models`, by adapter id, all at once."""
    cases = [(parts, adapter) for parts in prompts for adapter in models]

    def ask(case):
        return server.generate(
            markdown(case[0]), adapter_id=case[1], max_new_tokens=6, top_n_tokens=5, repetition_penalty=1 + 1e-6
        )

    with ThreadPoolExecutor(len(cases)) as pool:
        answers = list(pool.map(ask, cases))
    for (parts, adapter), answer in zip(cases, answers, strict=True):
        inputs, ids = inputs_for(processor, family, parts), [token["id"] for token in answer["details"]["tokens"]]
        assert server.token_ids(markdown(parts)) == inputs["input_ids"][0].tolist()
        expected = logprobs(models[adapter], inputs, ids)
        assert ids == expected.argmax(-1).tolist(), (adapter, parts)
        for top, row in zip(answer["details"]["top_tokens"], expected, strict=True):
            wanted = row[[token["id"] for token in top]].tolist()
            assert [token["logprob"] for token in top] == pytest.approx(wanted, abs=1e-3), (adapter, parts)
    return answers
