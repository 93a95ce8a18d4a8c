"""Odd, bad and remote images harm no other request."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import tiny_vision
from harness import Server
from shardline.errors import Problem
from shardline.multimodal import fetch
from tiny_vision import assert_matches, data_url, markdown, picture, png

FAMILY = "qwen2_5_vl"
IMAGE = picture(40, 30)


class Host(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.asked.append(self.path)
        redirects = {"/moved": "/a%20b.png", "/loop": "/loop", "/file": "file:///etc/hostname"}
        self.send_response(302 if self.path in redirects else 404 if self.path == "/gone" else 200)
        self.send_header("Location", redirects.get(self.path, ""))
        self.end_headers()
        try:
            self.wfile.write(b"x" * 300_000 if self.path == "/huge" else png(IMAGE))
            for _ in range(100 * (self.path == "/drip")):
                self.wfile.write(b"x")
                time.sleep(0.3)
        except OSError:  # it has given up on us, as it should
            pass


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as running:
        running.asked, running.url = [], f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, *tiny_vision.build(FAMILY, folder)


@pytest.fixture(scope="module")
def server(built):
    limits = ("--max-images", 3, "--max-image-bytes", 200_000, "--max-image-pixels", 50_000, "--max-image-memory", 0)
    with Server(built[0], "--allow-private-image-urls", "--openai-errors", *limits) as running:
        yield running


def error(server, inputs, **parameters):
    return server.post("/generate", 422, inputs=inputs, parameters={"max_new_tokens": 1} | parameters)["error"]


def test_markdown_is_an_image_only_in_what_people_write(server, host):
    link, call = f"![]({host.url}/from-a-tool)", {"id": "a", "function": {"name": "read", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": markdown([IMAGE, "the"])},
        {"role": "assistant", "content": link, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": link},
    ]
    text = server.post("/chat_tokenize", messages=messages)["templated_text"]
    assert (text.count(link), "base64" in text, "/from-a-tool" in host.asked) == (2, False, False)


def test_tall_wide_and_flat_images_get_the_processors_tokens_even_with_no_memory_to_keep_them(server, built):
    _, model, processor = built
    shapes = [(9, 400), (400, 9), (150, 1), (1, 1)]
    assert_matches(server, processor, FAMILY, [*([picture(*shape), "the"] for shape in shapes), ["the"]], {None: model})
    before = server.metric("shardline_image_encodings_total")
    for image in (IMAGE, picture(9, 9), IMAGE):
        server.generate(markdown([image, "the"]), max_new_tokens=1)
    assert server.metric("shardline_image_encodings_total") == before + 3


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (markdown([picture(900, 1)]), "processor refuses an image of 900 x 1"),
        (f"![]({data_url(png(IMAGE)[:300])})", "corrupt"),
        (f"![]({data_url(b'<svg/>')})", "no known format"),
        ("![](data:image/png;base64,@@@@)", "data:image/png;base64,DATA"),
        (markdown([picture(300, 200).convert("1")]), "--max-image-pixels"),
        (f"![]({data_url(bytes(200_001))})", "at most 200000 bytes (--max-image-bytes). Given: 200001"),
        (markdown([IMAGE] * 4), "at most 3 (--max-images). Given: 4"),
        (markdown([IMAGE, "<|image_pad|>"]), "one <|image_pad|> for each of its 1 images. Given: 2"),
        (markdown([picture(64, 64), " the" * 950]), "at most 999 tokens. Given: 1016"),
    ],
    ids=range(9),
)
def test_a_bad_image_gets_its_cause_and_the_next_request_its_answer(server, inputs, cause):
    assert cause in error(server, inputs)
    assert server.generate("the", max_new_tokens=1)["details"]["generated_tokens"] == 1


def test_prompts_of_one_request_take_turns_at_the_image_memory(server):
    prompts = [markdown([picture(20, 20, seed), "the"]) for seed in range(4)]
    assert len(server.post("/v1/completions", prompt=prompts, max_tokens=2)["choices"]) == 4


def test_truncating_into_an_image_is_refused(server):
    assert "truncated" in error(server, markdown([IMAGE, "the"]), truncate=9)


def test_a_url_gives_what_its_bytes_give_and_a_slow_one_holds_nobody_up(server, host):
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(error, server, f"![]({host.url}/drip)")
        expected = server.generate(markdown([IMAGE, "the"]), max_new_tokens=4)
        for path in ("/a b.png", "/moved"):
            assert server.generate(f"![]({host.url}{path})the", max_new_tokens=4) == expected
        causes = {"/gone": "HTTP 404", "/huge": "--max-image-bytes", "/loop": "redirects", "/file": "not http or https"}
        for path, cause in causes.items():
            assert cause in error(server, f"![]({host.url}{path})")
        assert "more than 10 seconds" in slow.result()


def test_loopback_is_not_fetched_without_the_flag(built, host):
    with Server(built[0]) as server:
        for name in ("127.0.0.1", "localhost"):
            assert "--allow-private-image-urls" in error(server, f"![](http://{name}:{host.server_port}/private)")
    assert "/private" not in host.asked


def test_the_address_is_checked_again_after_a_redirect(host, monkeypatch):
    verdicts = iter([True, False])  # the mock passes for public once
    monkeypatch.setattr(fetch, "is_public", lambda _: next(verdicts))
    host.asked.clear()
    with pytest.raises(Problem, match="private, loopback or link-local"):
        fetch.fetch(f"{host.url}/moved", 10**6, allow_private=False)
    assert host.asked == ["/moved"]


def test_an_image_gives_the_same_answer_in_all_three_chat_apis(server, host):
    def ask(route, key, image, text_type="text", status=200, **more):
        content = [*([image] if image else []), {"type": text_type, "text": "the cat"}]
        return server.post(route, status, **{key: [{"role": "user", "content": content}]}, temperature=0, **more)

    def chat(image):
        return ask("/v1/chat/completions", "messages", image, max_tokens=8)["choices"][0]["message"]["content"]

    url = data_url(IMAGE)
    expected = chat({"type": "image_url", "image_url": {"url": url}})
    assert expected != chat(None)
    response = ask(
        "/v1/responses", "input", {"type": "input_image", "image_url": url}, "input_text", max_output_tokens=8
    )
    assert response["output"][0]["content"][0]["text"] == expected
    inline = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    for source in (inline, {"type": "url", "url": f"{host.url}/image.png"}):
        message = ask("/v1/messages", "messages", {"type": "image", "source": source}, max_tokens=8)
        assert message["content"] == [{"type": "text", "text": expected}]


def test_openai_errors_gives_any_client_the_error_object_but_not_on_tgis_routes(server, host):
    image = {"type": "image_url", "image_url": {"url": f"{host.url}/gone"}}
    refusal = server.post("/v1/chat/completions", 422, messages=[{"role": "user", "content": [image]}])["error"]
    assert refusal["message"] == error(server, f"![]({host.url}/gone)")
