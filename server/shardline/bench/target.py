"""The server under test, and the timing of one streamed request to it."""

import json
import time
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from typing import Any

import httpx

from shardline.bench.stats import Timing
from shardline.errors import Problem, describe

_REMEDIES = {
    401: "Give its key with --api-key",
    404: "Check the URL and --model, or try --chat",
    429: "Lower --concurrency, or raise the server's limit",
}
_OTHER_REMEDY = "Check the workload against the server's limits, and the server's log"


class Target:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        try:
            given = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL as error:
            raise Problem(f"{url!r} is no URL ({error})", "Give one like http://localhost:3000") from error
        if given.scheme not in ("http", "https") or not given.host or (given.port or 0) >= 2**16:
            raise Problem(f"{url!r} is no HTTP address", "Give one like http://localhost:3000")
        if api_key is not None and not (api_key.isascii() and api_key.isprintable()):
            raise Problem("--api-key cannot be sent in a header", "Use printable ASCII")
        self._base = given.copy_with(path=given.path.rstrip("/").removesuffix("/v1") + "/v1/")
        self._headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self._timeout = timeout
        self._tls = httpx.create_ssl_context()
        self.name = str(self._base.copy_with(userinfo=b"")).rstrip("/")

    def client(self) -> httpx.AsyncClient:
        """One for each connection: httpx's pool slows with its size. It uses no proxy, which would be measured too."""
        return httpx.AsyncClient(
            base_url=self._base, headers=self._headers, timeout=self._timeout, verify=self._tls, trust_env=False
        )

    async def first_model(self) -> str:
        with self._explained():
            async with self.client() as client:
                response = await client.get("models")
                await _check(response)
            return str(response.json()["data"][0]["id"])

    async def time(self, client: httpx.AsyncClient, route: str, body: dict[str, Any]) -> Timing:
        arrivals: list[float] = []
        usage, finished = None, False
        with self._explained():
            request = client.build_request("POST", route, json=body)
            try:
                start, response = time.perf_counter(), await client.send(request, stream=True)
            except (httpx.RemoteProtocolError, httpx.ReadError):
                # llama.cpp closes a connection after each stream without saying so, perhaps just as it is used again.
                start, response = time.perf_counter(), await client.send(request, stream=True)
            async with aclosing(response):
                await _check(response)
                async for line in response.aiter_lines():
                    if not line.startswith("data:") or (data := line[5:].strip()) == "[DONE]":
                        continue
                    now, event = time.perf_counter() - start, json.loads(data)
                    if event.get("error"):
                        raise Problem(f"The stream ended with {json.dumps(event['error']):.300}", _OTHER_REMEDY)
                    usage = event.get("usage") or usage
                    for choice in event.get("choices") or []:
                        finished |= bool(choice.get("finish_reason"))
                        if _has_output(choice):
                            arrivals.append(now)
            if not finished:
                raise Problem(f"{self.name}/{route} gave no whole stream of events", "Check the server's log")
            total = time.perf_counter() - start
            if usage is None:
                return Timing(arrivals or [total], total, None, len(arrivals))
            return Timing(arrivals or [total], total, int(usage["prompt_tokens"]), int(usage["completion_tokens"]))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except httpx.TimeoutException as error:
            raise Problem(f"{self.name} was silent for {self._timeout:g} seconds", "Raise --timeout") from error
        except httpx.HTTPError as error:
            cause = f"The connection to {self.name} failed ({describe(error)})"
            raise Problem(cause, "Check the URL, and that the server is running") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"{self.name} does not answer in OpenAI's format ({describe(error)})"
            raise Problem(cause, "Check the URL, and give --model if the server lists none") from error


async def _check(response: httpx.Response) -> None:
    if response.status_code != httpx.codes.OK:
        await response.aread()
        cause = f"{response.url.path} answered {response.status_code} {response.text[:300]!r}"
        raise Problem(cause, _REMEDIES.get(response.status_code, _OTHER_REMEDY))


def _has_output(choice: dict[str, Any]) -> bool:
    """Some servers send the role at once, before they have read the prompt, and the finish reason by itself."""
    delta = choice.get("delta") or {}
    return bool(choice.get("text")) or any(value for name, value in delta.items() if name != "role")
