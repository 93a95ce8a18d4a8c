"""The manual's examples run as written, and its links and paths lead somewhere.

Every `sh` and `python` block runs, in the page's order. Two comments, which a reader does not see, change that:

    <!-- not run: REASON -->    before a block that cannot run here
    <!-- output -->             before a block whose text the previous example must print

The pages share the server that training.md starts. Any other command that would start one only has its flags parsed.
test_embeddings.py follows embeddings.md, with its own servers.
"""

import io
import os
import re
import shlex
import subprocess
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import tiny_vision
from harness import PATIENCE, SHARDLINE, Server, environment

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SOURCE_FOLDERS = "benchmarks deploy docs integration-tests launcher proto router scripts server".split()
NOT_OURS = {"zero_to_fp32.py", "server/kernels/src/ops/NAME.rs"}
DATA_LANGUAGES = {"text", "json", "yaml"}
# The parser reads the flags in order, so it has refused a bad one before it comes to --help.
PRELUDE = """
set -euo pipefail
curl() { command curl --fail-with-body --no-progress-meter --noproxy '*' "$@"; }
shardline() { case $1 in -* | serve) command shardline "$@" --help >/dev/null ;; *) command shardline "$@" ;; esac; }
text-generation-launcher() { command text-generation-launcher "$@" --help >/dev/null; }
"""


@dataclass
class Example:
    place: str
    language: str
    code: str
    output: str = ""


def examples(page):
    found, comment = [], ""
    for token in MarkdownIt().parse(page.read_text()):
        if token.type == "fence" and not comment.startswith("<!-- not run: "):
            place = f"{page.name}:{token.map[0] + 1}"
            if comment == "<!-- output -->":
                found[-1].output = token.content.strip()
            elif token.info not in DATA_LANGUAGES:
                assert token.info in ("sh", "python"), f"{place} needs a language"
                found.append(Example(place, token.info, token.content))
        comment = token.content.strip() if token.type == "html_block" else ""
    return found


class Reader:
    """Follows one page: its Python blocks share their variables."""

    def __init__(self, folder):
        self.folder, self.variables = folder, {}

    def run(self, example, server=None):
        code = example.code.replace("localhost:3000", f"127.0.0.1:{server.port}") if server else example.code
        assert "localhost:3000" not in code, f"{example.place} has no server to talk to"
        printed = self.shell(code) if example.language == "sh" else self.python(code, example.place)
        assert '"error"' not in printed, f"{example.place}: {printed}"  # TGI's streams report errors under a 200
        assert example.output in printed, example.place

    def shell(self, code):
        env = environment({"PATH": f"{SHARDLINE.parent}:{os.environ['PATH']}"})
        command = ["bash", "-c", PRELUDE + code]
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 0, code + done.stdout + done.stderr
        return done.stdout

    def python(self, code, place):
        with chdir(self.folder), redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, place, "exec"), self.variables)
        return printed.getvalue()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reader")


@pytest.fixture(scope="module")
def server(folder):
    """Follows all of training.md, and keeps its server and its files for the other pages."""
    reader, steps = Reader(folder), examples(PAGES["training.md"])
    start = next(index for index, step in enumerate(steps) if step.code.startswith("shardline --"))
    for step in steps[:start]:
        reader.run(step)
    with Server(None, *shlex.split(steps[start].code)[1:], cwd=folder) as running:
        for step in steps[start + 1 :]:
            reader.run(step, running)
        del reader  # and its model
        yield running


def follow(name, folder, server):
    reader = Reader(folder)
    for example in examples(PAGES[name]):
        reader.run(example, server)


def test_the_walk_from_training_ends_with_an_adapter_served_and_a_model_merged(server, folder):
    assert server.metric('shardline_adapter_requests_total{adapter="pirate"}') > 0
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= {f.name for f in (folder / "out/merged").iterdir()}


@pytest.mark.parametrize("name", sorted(PAGES.keys() - {"embeddings.md", "training.md", "vision.md"}))
def test_a_pages_examples_run(name, folder, server):
    follow(name, folder, server)


def test_the_vision_examples_run_on_a_tiny_smolvlm(tmp_path):
    tiny_vision.build("smolvlm", tmp_path / "model")
    tiny_vision.picture(40, 30).save(tmp_path / "cat.png")
    with Server(tmp_path / "model") as server:
        follow("vision.md", tmp_path, server)
        assert server.metric("shardline_image_encodings_total") == 1


@pytest.mark.parametrize(
    "block",
    [
        "```sh\nshardline --model-id M --no-such-flag\n```",
        "```sh\nshardline --model-id M --max-total-tokens many\n```",
        "```sh\ncurl localhost:3000/no-such-route\n```",
        "```python\nprint(1)\n```\n<!-- output -->\n```text\n2\n```",
        "```\nno language\n```",
    ],
)
def test_a_wrong_example_fails_unless_it_is_marked(block, server, tmp_path):
    def run(text):
        (tmp_path / "page.md").write_text(text)
        for example in examples(tmp_path / "page.md"):
            Reader(tmp_path).run(example, server)

    with pytest.raises(AssertionError):
        run(block)
    run("<!-- not run: it is wrong -->\n" + block.split("\n<!--")[0])


def inline_tokens(page):
    return [child for token in MarkdownIt().enable("table").parse(page.read_text()) for child in token.children or ()]


def anchors(page):
    """As GitHub makes them of headings."""
    tokens = MarkdownIt().parse(page.read_text())
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for token in inline_tokens(page):
        if (link := token.attrs.get("href") or token.attrs.get("src")) and "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield link


def missing_paths(page):
    """A source file or folder may be named by the end of its path."""
    known = [f"/{path.relative_to(ROOT)}" for top in SOURCE_FOLDERS for path in (ROOT / top, *(ROOT / top).rglob("*"))]
    words = [word for token in inline_tokens(page) if token.type == "code_inline" for word in token.content.split()]
    for word in words:
        is_source = re.fullmatch(rf"\w[\w/.-]*(\.py|\.rs|/)|({'|'.join(SOURCE_FOLDERS)})/.*", word)
        if is_source and word not in NOT_OURS and not any(path.endswith(f"/{word.rstrip('/')}") for path in known):
            yield word


def test_every_link_and_path_exists():
    faults = [
        f"{name}: {fault}" for name, page in PAGES.items() for fault in (*broken_links(page), *missing_paths(page))
    ]
    assert faults == []


def test_a_broken_link_or_a_missing_path_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b`\n[x](#a-b) [x](#c) ![x](no.png) `scripts/lint` `scripts/no --flag` `engine/mod.rs` `no.py`"
    )
    assert [*broken_links(page), *missing_paths(page)] == ["#c", "no.png", "scripts/no", "no.py"]
