"""The standalone server, on uvicorn."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from maskrt.core.errors import MaskrtError
from maskrt.serving.access import Access
from maskrt.serving.app import create_app
from maskrt.serving.connections import Connection, track_requests
from maskrt.serving.service import Service


def resolve_host(host: str, access: Access) -> str:
    """Return the IP address of `host`. Raise if `access` does not allow listening on it."""
    try:
        address_infos = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise MaskrtError(
            f"cannot listen on {host!r}: {error}; expected an address such as 127.0.0.1"
        ) from error
    address = str(min(address_infos, key=lambda entry: entry[0])[4][0])  # IPv4 first
    access.check_listen_address(address)
    return address


def open_listener(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, port), family=family)
    except OSError as error:
        raise MaskrtError(
            f"cannot listen on {format_url(address, port)}: {error.strerror}; "
            "choose another port or host"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def format_url(address: str, port: int) -> str:
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


@contextmanager
def serving(
    service: Service, access: Access | None = None, host: str = "127.0.0.1", port: int = 0
) -> Iterator[str]:
    """Serve from a background thread and yield the URL. On exit, finish the active requests."""
    access = access or Access()
    config = uvicorn.Config(
        track_requests(create_app(service, access)),
        http=Connection,
        ws="none",
        lifespan="off",
        proxy_headers=False,
        timeout_keep_alive=service.limits.timeout,  # type: ignore[arg-type]
        log_level="error",
        access_log=False,
        server_header=False,
    )
    config.load()  # before the thread starts, so that an error reaches the caller
    server = uvicorn.Server(config)
    with open_listener(resolve_host(host, access), port) as listener:
        server_url = format_url(*listener.getsockname()[:2])
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield server_url
        finally:
            server.should_exit = True
            thread.join()
