"""OpenVINO GenAI's continuous batching, behind as much of /v1/completions as the workloads need.

It runs in OpenVINO's environment. It streams a space for each step and does not detokenize, which can only
flatter that peer.
"""

import argparse
import itertools
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue
from typing import Any

import openvino_genai as genai

_CACHE_GIGABYTES = 2

Counts = SimpleQueue[int | None]  # of a request's new tokens in each step, and then `None`
Arrivals = SimpleQueue[tuple[str, int, Counts]]


def run_steps(pipeline: Any, arrivals: Arrivals) -> None:
    ids, tokenizer = itertools.count(), pipeline.get_tokenizer()
    running: list[tuple[Any, Counts]] = []
    while True:
        while not running or not arrivals.empty():
            prompt, new_tokens, counts = arrivals.get()
            config = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True, apply_chat_template=False)
            running.append((pipeline.add_request(next(ids), tokenizer.encode(prompt).input_ids, config), counts))
        pipeline.step()
        for handle, counts in list(running):
            while handle.can_read():
                counts.put(sum(len(output.generated_ids) for output in handle.read().values()))
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                counts.put(None)
                running.remove((handle, counts))


class Handler(BaseHTTPRequestHandler):
    def __init__(self, arrivals: Arrivals, *arguments: Any) -> None:
        self._arrivals = arrivals
        super().__init__(*arguments)

    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()

    def do_POST(self) -> None:
        body, counts, total = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), Counts(), 0
        self._arrivals.put((body["prompt"], body["max_tokens"], counts))
        self.do_GET()
        for count in filter(None, iter(counts.get, None)):
            total += count
            self._send({"choices": [{"text": " "}]})
        usage = {"prompt_tokens": 0, "completion_tokens": total}
        self._send({"choices": [{"finish_reason": "length"}], "usage": usage})

    def _send(self, event: object) -> None:
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--port", type=int, required=True)
    options, scheduler, arrivals = parser.parse_args(), genai.SchedulerConfig(), Arrivals()
    scheduler.cache_size, scheduler.enable_prefix_caching = _CACHE_GIGABYTES, True
    settings = {"INFERENCE_NUM_THREADS": options.threads}
    pipeline = genai.ContinuousBatchingPipeline(options.folder, scheduler, "CPU", settings)
    threading.Thread(target=run_steps, args=(pipeline, arrivals), daemon=True).start()
    Server(("127.0.0.1", options.port), partial(Handler, arrivals)).serve_forever()


if __name__ == "__main__":
    main()
