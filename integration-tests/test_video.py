"""Videos, from a file's bytes to an answer."""

import base64
import io

import av
import numpy as np
import pytest
from transformers.video_utils import VideoMetadata

import tiny
import tiny_vision
import tiny_vision_types
from harness import Server, is_gone, wait_for
from shardline.api.prompts import prompt_fields
from shardline.errors import Problem
from shardline.multimodal.image_decoding import DecodingMemory
from shardline.multimodal.video_decoding import VideoLimits, decoded
from test_images import host  # noqa: F401
from tiny_vision import clip, data_url, picture, video_file

CLIP, IMAGE, LIMITS = clip(12, 64, 64), picture(64, 96), VideoLimits(100, 10**5, 10**7)
MARKUP = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
TEMPLATE = tiny_vision.template(MARKUP)


def frames_of(data, limits=LIMITS, sample=lambda _: None):
    with decoded(data, limits, sample, DecodingMemory()) as video:
        return video.frames.permute(0, 2, 3, 1).numpy(), video.metadata


def url_of(data):
    return "data:video/mp4;base64," + base64.b64encode(data).decode()


def video(url):
    return {"type": "video_url", "video_url": {"url": url}}


def chat(server, parts, status=200):
    settings = {"max_tokens": 3, "temperature": 0, "logprobs": True, "return_tokens_as_token_ids": True}
    return server.post("/v1/chat/completions", status, messages=[{"role": "user", "content": parts}], **settings)


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp4", "h264"), ("mov", "mpeg4"), ("webm", "libvpx-vp9"), ("avi", "mpeg4"), ("mpegts", "h264")],
)
def test_the_sampled_frames_come_out_of_each_container(container, codec):
    greys = np.broadcast_to(np.arange(10, 250, 20, np.uint8)[:, None, None, None], (12, 48, 64, 3)).copy()
    frames, metadata = frames_of(video_file(greys, container, codec, "yuv420p"), sample=lambda _: [0, 5, 5, 11])
    assert (metadata.total_num_frames, metadata.fps) == (12, 4)
    np.testing.assert_allclose(frames, greys[[0, 5, 5, 11]].astype(int), atol=5)


def test_a_phones_video_is_turned_upright():
    file = io.BytesIO()
    with av.open(file, "w", "mov") as output:
        stream = output.add_stream("png", 4, width=64, height=48, pix_fmt="rgb24")
        stream.set_display_rotation(90)
        for frame in (av.VideoFrame.from_ndarray(stored := clip(1)[0], "rgb24"), None):
            output.mux(stream.encode(frame))
    assert np.array_equal(frames_of(file.getvalue())[0][0], np.rot90(stored))


def test_the_python_apis_frames_arrive_with_their_metadata():
    def sent(given):
        return prompt_fields({"prompt": "a", "multi_modal_data": {"video": given}})["videos"][0]

    for given in (CLIP, list(CLIP), CLIP.transpose(0, 3, 1, 2)):
        assert np.array_equal(frames_of(sent(given), sample=lambda _: [1, 3])[0], CLIP[[1, 3]])
    frames, metadata = frames_of(sent((CLIP[:2], {"fps": 30, "frames_indices": [0, 45], "total_num_frames": 60})))
    assert (len(frames), metadata.timestamps, metadata.duration) == (2, [0, 1.5], 2)
    with pytest.raises(ValueError, match="uint8 frames"):
        sent(CLIP / 255)


@pytest.mark.parametrize(
    ("data", "limits", "cause"),
    [
        (b"no video", LIMITS, "in no known format"),
        (b"ffconcat version 1.0\nfile clip.mp4\n", LIMITS, "in no known format"),
        (video_file(CLIP, "mp4", "mpeg4", "yuv420p")[:2000], LIMITS, "corrupt"),
        (video_file(CLIP), VideoLimits(11, 10**5, 10**6), "12 frames, more than 11"),
        (video_file(CLIP), VideoLimits(100, 4000, 10**6), "64 x 64 pixels, more than 4000"),
        (video_file(CLIP), VideoLimits(100, 10**5, 40_000), "together more than 40000"),
    ],
    ids=["text", "playlist", "cut off", "frames", "frame's pixels", "all pixels"],
)
def test_a_bad_video_gets_its_cause(data, limits, cause):
    with pytest.raises(Problem, match=cause):
        frames_of(data, limits)


def test_tiny_frames_count_as_scaled_up_and_frames_that_are_passed_over_as_decoded():
    given = np.zeros((18_000, 2, 2, 3), np.uint8), {"frames_indices": list(range(18_000))}
    sent = prompt_fields({"prompt": "a", "multi_modal_data": {"video": given}})["videos"][0]
    with pytest.raises(Problem, match="18000 frames are taken from the video, more than 813"):
        frames_of(sent, VideoLimits(18_000, 10**8, 120 * 10**6))
    long = video_file(np.zeros((160, 384, 384, 3), np.uint8), "mp4", "mpeg4", "yuv420p")
    one_frame = VideoLimits(1000, 10**6, 384**2)
    assert len(frames_of(long, one_frame, lambda _: [149])[0]) == 1
    with pytest.raises(Problem, match="must be decoded"):
        frames_of(long, one_frame, lambda _: [150])


def test_a_video_shares_the_bound_on_decoding_memory(monkeypatch):
    monkeypatch.setattr("shardline.hardware.host.free_memory", lambda: 100_000)
    with pytest.raises(Problem, match="Decoding would take"):
        frames_of(video_file(CLIP))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model, processor = tiny_vision_types.build("qwen3_vl", folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder, model, processor


@pytest.fixture(scope="module")
def server(built):
    with Server(built[0], "--max-videos", 2, "--max-video-bytes", 400_000, *tiny.SMALL_CHUNKS) as running:
        yield running


def test_a_video_beside_an_image_matches_transformers_cold_warm_and_after_a_restart(server, built):
    _, model, processor = built
    parts = [video(url_of(video_file(CLIP))), {"type": "text", "text": "the"}]
    parts.append({"type": "image_url", "image_url": {"url": data_url(IMAGE)}})
    theirs = [{"role": "user", "content": [{"type": "video"}, parts[1], {"type": "image"}]}]
    text = processor.tokenizer.apply_chat_template(
        theirs, chat_template=TEMPLATE, add_generation_prompt=True, tokenize=False
    )
    given = {"images": [IMAGE], "videos": [CLIP], "video_metadata": [VideoMetadata(12, 4)]}
    inputs = processor(text=[text], **given, add_special_tokens=False, return_tensors="pt")

    cold = chat(server, parts)
    assert cold["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
    tokens = cold["choices"][0]["logprobs"]["content"]
    expected = tiny_vision.logprobs(model, inputs, [int(token["token"].partition(":")[2]) for token in tokens])
    assert [token["logprob"] for token in tokens] == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)
    warm = chat(server, parts)
    assert (warm["choices"], server.metric("shardline_image_encodings_total")) == (cold["choices"], 2)
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"]

    media = {"images": [data_url(IMAGE)], "videos": [parts[0]["video_url"]["url"]]}
    plain = server.post("/v1/completions", prompt=text, **media, max_tokens=3, temperature=0)
    assert plain["choices"][0]["text"] == cold["choices"][0]["message"]["content"]

    (shard := server.shard).kill()
    wait_for(lambda: is_gone(shard) and server.http.get("/health").is_success, "the restart")
    assert chat(server, parts)["choices"] == cold["choices"]


def test_limits_private_addresses_and_audio_are_refused_by_name(server, host):  # noqa: F811
    small = video(url_of(video_file(CLIP[:4])))
    causes = {
        "--max-videos": [small] * 3,
        "--max-video-bytes": [video(url_of(video_file(clip(40, 64, 64))))],
        "in no known format": [video(url_of(b"no video"))],
        "private, loopback or link-local": [video(f"{host.url}/clip.mp4")],
        "audio is not supported": [{"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}],
        "one <|video_pad|> for each": [small, {"type": "text", "text": MARKUP["video"]}],
    }
    for cause, parts in causes.items():
        assert cause in str(chat(server, parts, 422)["error"])
    assert "/clip.mp4" not in host.asked
    assert chat(server, [small])["usage"]["completion_tokens"]
