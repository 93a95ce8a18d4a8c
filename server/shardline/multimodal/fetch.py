"""Fetches the URL of an image or a video, within limits of time and size, and from public addresses only."""

import http.client
import ipaddress
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from urllib.parse import quote, urljoin, urlsplit

from shardline.errors import Problem, describe

_SECONDS = {"image": 10, "video": 30}
_REDIRECTS = 5
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_IPV4_COMPATIBLE = ipaddress.ip_network("::/96")


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(ip, ipaddress.IPv6Address):
        # IPv6 has several ways to spell an IPv4 address.
        inner = ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF) if ip in _NAT64 or ip in _IPV4_COMPATIBLE else None
        if inner := inner or ip.ipv4_mapped or ip.sixtofour:
            return is_public(str(inner))
        if ip.is_site_local:
            return False
    return ip.is_global and not ip.is_multicast


def fetch(url: str, max_bytes: int, allow_private: bool, kind: str = "image") -> bytes:
    deadline = time.monotonic() + _SECONDS[kind]
    try:
        for _ in range(_REDIRECTS + 1):
            data, location = _get(url, max_bytes, allow_private, deadline, kind)
            if location is None:
                return data
            url = urljoin(url, location)
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = (
            f"took more than {_SECONDS[kind]} seconds"
            if time.monotonic() >= deadline
            else f"failed ({describe(error, 100)})"
        )
        raise Problem(f"Fetching the {kind} {cause}", f"Check the URL, or send the {kind} as a data URL") from error
    raise Problem(f"The {kind}'s URL redirects more than {_REDIRECTS} times", "Give the final one")


def _get(url: str, max_bytes: int, allow_private: bool, deadline: float, kind: str) -> tuple[bytes, str | None]:
    """The body, or where a redirect leads."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise Problem(
            f"The {kind}'s URL, or a redirect from it, is not http or https", "Use one of those, or a data URL"
        )
    port = parts.port or (443 if parts.scheme == "https" else 80)
    with closing(_connect(parts.hostname, port, allow_private, deadline, kind)) as raw, closing(raw.dup()) as handle:
        # A socket's timeout is for each read, which a server that drips bytes never meets.
        timer = threading.Timer(deadline - time.monotonic(), _cut, [handle])
        timer.start()
        connection = http.client.HTTPConnection(parts.hostname, port)
        try:
            secure = parts.scheme == "https"
            connection.sock = (
                ssl.create_default_context().wrap_socket(raw, server_hostname=parts.hostname) if secure else raw
            )
            target = quote((parts.path or "/") + "?" * bool(parts.query) + parts.query, safe="%/?=&:@!$'()*+,;~")
            headers = {"Host": parts.netloc.rpartition("@")[2], "User-Agent": "shardline", "Accept": f"{kind}/*"}
            connection.request("GET", target, headers=headers)
            response = connection.getresponse()
            if response.status in (301, 302, 303, 307, 308) and (location := response.getheader("Location")):
                return b"", location
            if response.status != 200:
                raise Problem(f"The {kind}'s server answered HTTP {response.status}", "Check the URL")
            data = response.read(max_bytes + 1)
        finally:
            timer.cancel()
            connection.close()
    if time.monotonic() >= deadline:
        raise TimeoutError
    if len(data) > max_bytes:
        raise Problem(f"The {kind} has more than {max_bytes} bytes", f"Send a smaller one, or raise --max-{kind}-bytes")
    return data, None


def _connect(host: str, port: int, allow_private: bool, deadline: float, kind: str) -> socket.socket:
    """To an address that was checked: a second look-up could give another."""
    resolver = ThreadPoolExecutor(1)  # a look-up has no timeout of its own
    look_up = resolver.submit(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
    resolver.shutdown(wait=False)
    addresses = [str(found[4][0]) for found in look_up.result(deadline - time.monotonic())]
    if not allow_private and not all(map(is_public, addresses)):
        raise Problem(
            f"The {kind}'s URL leads to a private, loopback or link-local address",
            f"Send the {kind} as a data URL, or start the server with --allow-private-image-urls",
        )
    for address in addresses[:-1]:
        with suppress(OSError):
            return socket.create_connection((address, port), max(deadline - time.monotonic(), 0.001) / 2)
    return socket.create_connection((addresses[-1], port), max(deadline - time.monotonic(), 0.001))


def _cut(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
