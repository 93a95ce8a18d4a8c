"""The playground, in a real browser."""

import json
import math
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

import tiny_vision
import traffic
from harness import PATIENCE, environment, wait_for
from schemas import record

KEY = "a key"
CHAT = "**/v1/chat/completions"
MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>bold</b>&amp;"
DROP = """([bytes, type]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped", {type}));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with traffic.serving(tmp_path_factory.mktemp("playground"), api_key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    assert program, "run scripts/install-tools"
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, timeout=PATIENCE * 1000)


@pytest.fixture
def page(browser, server):
    """Set for short, greedy answers. It may raise no error, and ask nothing of another host."""
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE * 1000)
        page, errors, asked = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: asked.append(request.url))
        page.goto(f"{server.url}/playground")
        expect(page.get_by_role("button", name="Send", exact=True)).to_be_enabled()
        for label, value in {"API key": KEY, "Temperature": "0", "Max tokens": "12"}.items():
            page.get_by_label(label).fill(value)
        yield page
        assert not errors
        assert all(url.startswith((f"{server.url}/", "data:")) for url in asked), asked


def say(page, text):
    """Gives the turn, once its answers have ended."""
    earlier = page.locator(".turn").count()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    turn = page.locator(".turn").nth(earlier)
    expect(turn).to_be_visible()
    expect(page.get_by_role("button", name="Send", exact=True)).to_be_visible()
    return turn


def texts(turn, part=".content"):
    return turn.locator(part).all_text_contents()


def chat(server, *contents, **settings):
    """The server's own answer. `contents` are the user's and the assistant's in turn."""
    messages = [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]
    body = {"messages": messages, "temperature": 0, "max_tokens": 12} | settings
    return server.post("/v1/chat/completions", **body)["choices"][0]


def reply(server, *contents, **settings):
    return chat(server, *contents, **settings)["message"]["content"]


def pretend(page, *events):
    """For what no tiny model says."""
    body = "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)
    page.route(CHAT, lambda route: route.fulfill(body=body, content_type="text/event-stream"), times=1)


def test_base_and_adapter_answer_side_by_side_and_each_continues_its_own_conversation(page, server):
    page.get_by_label("Side by side with").select_option("late")
    firsts = [reply(server, "the cat", model=model) for model in (None, "late")]
    assert firsts[0] != firsts[1]
    turn = say(page, "the cat")
    assert texts(turn) == firsts
    assert texts(turn, "h2") == [server.info["model_id"], "late"]
    assert re.match(r"12 tokens · [\d.]+ tokens/s · first in \d+ ms", texts(turn, ".figures")[0])
    assert texts(say(page, "a river")) == [
        reply(server, "the cat", first, "a river", model=model)
        for first, model in zip(firsts, (None, "late"), strict=True)
    ]
    page.get_by_role("button", name="New chat").click()
    assert texts(say(page, "the cat")) == firsts


def test_the_settings_reach_the_server_and_the_seed_shown_repeats_the_answer(page, server):
    values = {"Temperature": "1.5", "Top-p": "0.9", "Top-k": "40", "Repetition penalty": "1.3", "System prompt": "def"}
    for label, value in values.items():
        page.get_by_label(label).fill(value)
    with page.expect_request(CHAT) as sent:
        turn = say(page, "stone")
    seed = int(re.search(r"seed (\d+)", texts(turn, ".figures")[0])[1])
    messages = [{"role": "system", "content": "def"}, {"role": "user", "content": "stone"}]
    expected = {"temperature": 1.5, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.3, "messages": messages}
    assert expected.items() <= sent.value.post_data_json.items()
    assert texts(turn) == [reply(server, seed=seed, **expected)]


def test_a_dropped_image_is_part_of_the_question_and_another_file_is_refused(page, server):
    page.evaluate(DROP, [list(b"text"), "text/plain"])
    expect(page.locator("#notice")).to_have_text("dropped is not an image.")
    unwanted, image = (tiny_vision.png(tiny_vision.picture(40, 30, seed)) for seed in (1, 2))
    for count, file in enumerate((unwanted, image), 1):
        page.evaluate(DROP, [list(file), "image/png"])
        expect(page.locator("#attachments img")).to_have_count(count)
    page.get_by_alt_text("Remove image 1").click()
    parts = [{"type": "image_url", "image_url": {"url": tiny_vision.data_url(image)}}, {"type": "text", "text": "the"}]
    assert texts(say(page, "the")) == [reply(server, parts)] != [reply(server, "the")]


def test_a_tokens_probabilities_show_by_keyboard_and_by_pointer(page, server):
    page.get_by_label("Max tokens").fill("1")
    rivals = chat(server, "the cat", top_logprobs=5, max_tokens=1)["logprobs"]["content"][0]["top_logprobs"]
    turn, odds = say(page, "the cat"), page.locator("#odds")
    turn.locator(".content").press("ArrowRight")
    shown = [row.locator("span").all_text_contents() for row in odds.locator("div").all()]
    assert [json.loads(token) for token, _ in shown] == [rival["token"] for rival in rivals]
    percents = [100 * math.exp(rival["logprob"]) for rival in rivals]
    assert [float(percent.strip("<%")) for _, percent in shown] == pytest.approx(percents, abs=0.1)
    page.keyboard.press("Escape")
    expect(odds).to_be_hidden()
    turn.locator(".token").hover()
    expect(odds).to_be_visible()


def test_a_browser_is_sent_from_the_root_to_the_playground_and_a_probe_is_not(page, server):
    page.goto(server.url)
    assert page.url == f"{server.url}/playground"
    for headers in ({}, {"accept": "text/html, image/gif, image/jpeg, */*; q=.2", "user-agent": "Java/21"}):
        response = server.http.get("/", headers=headers)
        assert (response.status_code, response.content) == (200, b"")


def fill_json(page, section, value):
    page.get_by_text(section, exact=True).click()
    page.get_by_label(section, exact=True).fill(json.dumps(value))


def test_a_call_is_shown_and_its_typed_result_continues_the_conversation(page):
    function = {"name": "legs", "parameters": record(animal={"enum": ["cat"]})}
    fill_json(page, "Tools", [function])
    page.get_by_label("Calling").select_option("required")
    page.get_by_label("Max tokens").fill("200")
    turn = say(page, "the cat")
    name, arguments = texts(turn, ".call")[0].split(" ", 1)
    assert (name, json.loads(arguments)) == ("legs", {"animal": "cat"})

    pretend(page, {"choices": [{"delta": {"content": "Four."}}]}, "[DONE]")
    page.get_by_label("Result of legs").first.fill("4")
    with page.expect_request(CHAT) as sent:
        page.get_by_role("button", name="Send results").click()
    body = sent.value.post_data_json
    _, assistant, result, *_ = body["messages"]
    assert assistant["tool_calls"][0]["function"] == {"name": "legs", "arguments": arguments}
    assert result == {"role": "tool", "tool_call_id": assistant["tool_calls"][0]["id"], "content": "4"}
    assert (body["tools"], body.get("tool_choice")) == ([{"type": "function", "function": function}], None)
    expect(turn.locator(".content").last).to_have_text("Four.")
    expect(page.get_by_role("button", name="Send results")).to_be_hidden()

    page.get_by_label("Max tokens").fill("1")
    with page.expect_request(CHAT) as sent:
        say(page, "a river")
    ending = [{"role": "assistant", "content": "Four."}, {"role": "user", "content": "a river"}]
    assert sent.value.post_data_json["messages"] == body["messages"] + ending


def test_an_answer_fits_the_schema_and_one_that_is_not_json_is_not_sent(page):
    fill_json(page, "Schema", record(legs={"const": 4}))
    page.get_by_label("Max tokens").fill("100")
    assert json.loads(texts(say(page, "the cat"))[0]) == {"legs": 4}
    page.get_by_label("Schema").fill("{")
    page.get_by_label("Message").fill("the cat")
    page.keyboard.press("Enter")
    expect(page.locator("#notice")).to_contain_text("Schema must be a JSON object: ")
    assert page.locator(".turn").count() == 1


def test_a_plain_completion_has_no_template_and_stays_out_of_the_chat(page, server):
    page.get_by_label("Prompt format").select_option("completion")
    turn = say(page, "the cat")
    expected = server.post("/v1/completions", prompt="the cat", temperature=0, max_tokens=12)["choices"][0]["text"]
    assert texts(turn) == [expected] != [reply(server, "the cat")]
    turn.locator(".content").press("Home")
    expect(page.locator("#odds .chosen").first).to_be_visible()
    page.get_by_label("Prompt format").select_option("chat")
    assert texts(say(page, "the cat")) == [reply(server, "the cat")]


def test_the_copied_curl_command_repeats_the_answer_and_holds_no_key(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_label("Temperature").fill("1.5")
    turn = say(page, "it's $HOME `id` \\n\nEOF\n字")
    page.get_by_role("button", name="Copy as curl").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in command
    env = environment({"API_KEY": KEY, "no_proxy": "*"})
    printed = subprocess.run(["bash", "-c", command], env=env, capture_output=True, check=True, timeout=PATIENCE).stdout
    assert [json.loads(printed)["choices"][0]["message"]["content"]] == texts(turn)


def test_markup_from_the_user_the_model_and_the_server_stays_text(page):
    logprobs = {"content": [{"token": MARKUP, "logprob": -1, "top_logprobs": []}]}
    deltas = [{"choices": [{"delta": {key: MARKUP}, "logprobs": logprobs}]} for key in ("reasoning_content", "content")]
    call = {"index": 0, "id": MARKUP, "function": {"name": MARKUP, "arguments": MARKUP}}
    pretend(page, *deltas, {"choices": [{"delta": {"tool_calls": [call]}}]}, {"error": {"message": MARKUP}})
    turn = say(page, MARKUP)
    assert texts(turn, ".question, .reasoning, .content, .error") == [MARKUP] * 4
    assert texts(turn, ".call") == [f"{MARKUP} {MARKUP}"]
    turn.locator(".content").press("Home")
    assert json.loads(page.locator("#odds span").first.text_content()) == MARKUP
    assert page.locator("img, b").count() == 0
    assert page.title() == "Shardline playground"


def test_a_failure_names_its_cause_and_leaves_the_conversation_usable(page, server):
    page.get_by_label("API key").fill("another key")
    assert "needs its API key" in texts(say(page, "the"), ".error")[0]
    page.get_by_label("API key").fill(KEY)
    assert "422: Input validation error" in texts(say(page, "z" * 2000), ".error")[0]
    pretend(page, {"choices": [{"delta": {"content": "half"}}]})
    assert texts(say(page, "the"), ".content, .error") == ["half", "The connection closed before the answer ended."]
    assert texts(say(page, "the cat")) == [reply(server, "the cat")]


def test_escape_cancels_the_request_on_the_server(page, server):
    dropped = 'tgi_request_failure{err="dropped"}'
    before, received = server.metric(dropped), server.metric("tgi_request_count")
    server.shard.suspend()  # so that the answer cannot end first
    try:
        page.get_by_label("Message").fill("the")
        page.keyboard.press("Shift+Enter")
        expect(page.get_by_label("Message")).to_have_value("the\n")
        page.keyboard.press("Enter")
        wait_for(lambda: page.title() and server.metric("tgi_request_count") > received, "the request")
        page.keyboard.press("Escape")
        expect(page.locator(".figures")).to_contain_text("stopped")
        wait_for(lambda: server.metric(dropped) > before, "the cancellation")
    finally:
        server.shard.resume()
