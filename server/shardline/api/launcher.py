"""A launcher that belongs to this process: starting it, relaying its log, and ending it."""

import json
import os
import shutil
import socket
import subprocess
import sysconfig
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from loguru import logger

_READY = "Ready on unix:"
_EXIT_TIMEOUT = 10  # seconds for a launcher to exit before it is killed
_UNSTRUCTURED_LINES_KEPT = 8


class Launcher:
    """Serves on `socket_path` once it is built. It exits when its standard input ends, so also if we are killed."""

    def __init__(self, flags: Sequence[str], log_requests: bool) -> None:
        self._owner = os.getpid()
        self._log_requests = log_requests
        self._stopping = False
        self._cause: str | None = None
        self._unstructured_lines: deque[str] = deque(maxlen=_UNSTRUCTURED_LINES_KEPT)
        self._ready: SimpleQueue[str | None] = SimpleQueue()
        command = [_executable(), "--embedded", "--json-output", *flags]
        # Unlike a pipe, a socket can be ended while forked children, such as a data loader's, hold copies of it.
        self._stdin, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env=os.environ | {"LOG_LEVEL": "info"},
                encoding="utf-8",
                errors="replace",
                start_new_session=True,  # Ctrl-C ends a call, not the model
            )
        self._relay = threading.Thread(target=self._relay_log, name="shardline log", daemon=True)
        try:
            self._relay.start()
            if (path := self._ready.get()) is None:
                raise RuntimeError(self.exit_reason())
        except BaseException:
            self.stop()
            raise
        self.socket_path = path

    def stop(self) -> None:
        if os.getpid() != self._owner:
            return
        self._stopping = True
        with self._stdin, suppress(OSError):
            self._stdin.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(_EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def exit_reason(self) -> str | None:
        """Why it ended, for one that no longer answers. `None` if it turns out to be running."""
        try:
            status = self._process.wait(_EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            return None
        self._relay.join(_EXIT_TIMEOUT)
        if self._cause is not None:
            return self._cause
        if status > 0 and self._unstructured_lines:  # a refused flag, which comes before there is a log
            return "\n".join(self._unstructured_lines).removeprefix("Error: ")
        return f"The launcher was killed by signal {-status}" if status < 0 else f"The launcher exited with {status}"

    def _relay_log(self) -> None:
        assert self._process.stderr is not None
        try:
            with self._process.stderr as lines:
                for line in filter(None, map(str.strip, lines)):
                    self._relay_line(line)
        finally:
            self._ready.put(None)

    def _relay_line(self, line: str) -> None:
        match _parsed(line):
            case {"cause": str(), "message": str(message)}:
                self._cause = message
                logger.error(message)
            case {"message": str(message)} if message.startswith(_READY):
                self._ready.put(message.removeprefix(_READY))
            case {"level": "INFO"} if self._stopping:  # advice for whoever sent a signal
                pass
            case {"route": _, "message": str(message), "level": _, "timestamp": _, **fields}:
                if self._log_requests:
                    logger.info(" ".join([message, *(f"{name}={value}" for name, value in fields.items())]))
            case {"level": str(level), "message": str(message)}:
                logger.log({"WARN": "WARNING", "ERROR": "ERROR"}.get(level, "INFO"), message)
            case _:  # from the flag parser, or from a library in the shard
                self._unstructured_lines.append(line)
                logger.info(line)


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None


def _executable() -> str:
    """This interpreter's own comes first: a notebook's kernel seldom has its environment on the path."""
    schemes = [sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user")]
    folders = [sysconfig.get_path("scripts", scheme) for scheme in schemes]
    found = shutil.which("shardline", path=os.pathsep.join(folders)) or shutil.which("shardline")
    if found is None:
        raise RuntimeError(f"The shardline command is neither in {folders[0]} nor on PATH. Install Shardline with pip.")
    return found
