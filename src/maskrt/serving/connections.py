"""Header timeouts, half-close and lingering close, none of which uvicorn implements.

`Connection` sits between the socket and uvicorn's HTTP protocol, and uses only the asyncio protocol
and transport interfaces. It learns the state of each request from ASGI messages, so the app must be
wrapped in `track_requests`.
"""

import asyncio
import socket
from dataclasses import dataclass
from typing import Any, cast

import uvicorn
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

_LINGER_SECONDS = 2.0  # a lingering connection closes after this long without incoming data
_RESET_POLL_SECONDS = 0.1
_STATE_KEY = "maskrt.connection"


def track_requests(app: ASGIApp) -> ASGIApp:
    """Wrap `app` so that each request runs through its `Connection`."""

    async def run_tracked(scope: Scope, receive: Receive, send: Send) -> None:
        await scope["state"].pop(_STATE_KEY).run_request(app, scope, receive, send)

    return run_tracked


@dataclass
class _RequestState:
    is_active: bool = False
    is_body_complete: bool = True
    is_waiting_for_body: bool = False
    is_response_started: bool = False
    is_response_complete: bool = False


class Connection(asyncio.Protocol):
    """Aborts unless the client reads its response and sends new headers in `timeout_keep_alive`."""

    def __init__(self, config: uvicorn.Config, app_state: dict[str, Any], **options: Any) -> None:
        # h11, unlike httptools, limits the header size and keeps the body of an Upgrade request.
        self._http: asyncio.Protocol | None = H11Protocol(
            config=config, app_state=app_state | {_STATE_KEY: self}, **options
        )
        self._loop = asyncio.get_running_loop()
        self._timeout = config.timeout_keep_alive
        self._timeout_timer: asyncio.Handle | None = None
        self._linger_timer: asyncio.Handle | None = None
        self._half_close_timer: asyncio.Handle | None = None
        self._request = _RequestState()  # the most recent one
        self._is_parsing = False
        self._is_half_closed = False
        self._is_write_paused = False
        self._sent_prefix = b""  # the start of the next write, which has been sent in advance

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert self._http is not None
        self._transport = cast(asyncio.Transport, transport)
        self._http.connection_made(cast(asyncio.Transport, _TransportProxy(transport, self)))
        self._restart_timeout()

    def data_received(self, data: bytes) -> None:
        if self._linger_timer:
            self._restart_linger_timer()
        elif self._http:
            self._is_parsing = True
            self._http.data_received(data)
            self._is_parsing = False

    def eof_received(self) -> bool:
        if self.is_closing():
            return False
        self._is_half_closed = True
        self._schedule_half_close_check()
        return True

    def pause_writing(self) -> None:
        self._is_write_paused = True
        if self._http:
            self._http.pause_writing()

    def resume_writing(self) -> None:
        self._is_write_paused = False
        if self._http:
            self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._timeout_timer, self._linger_timer, self._half_close_timer):
            if timer:
                timer.cancel()
        self._disconnect_http(exc)

    async def run_request(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Run `app` on one request, and record the progress of its body and its response."""
        headers = Headers(scope=scope)
        has_body = "transfer-encoding" in headers or int(headers.get("content-length", 0)) > 0
        request = self._request = _RequestState(is_active=True, is_body_complete=not has_body)
        if self.is_closing():  # uvicorn has already rejected the body as malformed
            self._disconnect_http()

        async def receive_tracked() -> Message:
            request.is_waiting_for_body = not request.is_body_complete
            try:
                message = await receive()
            finally:
                request.is_waiting_for_body = False
            if message["type"] == "http.request" and not message.get("more_body"):
                request.is_body_complete = True
                self._schedule_half_close_check()
            return message

        async def send_tracked(message: Message) -> None:
            request.is_response_started = True
            if message["type"] == "http.response.body" and not message.get("more_body"):
                request.is_response_complete = True
            await send(message)

        try:
            await app(scope, receive_tracked, send_tracked)
        finally:
            # Deferred, so that a pipelined request starts before the connection counts as idle.
            self._loop.call_soon(self._finish_request, request)

    def write(self, data: bytes) -> None:
        if not self.is_closing():
            self._transport.write(data[len(self._sent_prefix) :])
            self._sent_prefix = b""

    def close(self) -> None:
        """If the client may still be sending, shut down only the write side and discard its data.

        Closing a socket with unread data resets the connection, and the client loses its response.
        """
        if self.is_closing():
            return
        request = self._request
        is_idle = request.is_body_complete and not request.is_active and not self._is_parsing
        if is_idle or self._is_half_closed:
            return self._transport.close()
        self._restart_linger_timer()
        self._restart_timeout()
        if request.is_active and not request.is_response_complete:
            self._disconnect_http()  # uvicorn has responded with an error, so the app must not
        self._transport.resume_reading()
        try:
            self._transport.write_eof()
        except OSError:  # the client has disconnected
            self._transport.abort()

    def is_closing(self) -> bool:
        return self._linger_timer is not None or self._transport.is_closing()

    def _disconnect_http(self, error: Exception | None = None) -> None:
        """Report a disconnect to uvicorn, once, and break the reference cycles through it."""
        if http := self._http:
            self._http = None
            http.connection_lost(error)

    def _finish_request(self, request: _RequestState) -> None:
        request.is_active = False
        if self._http:
            self._restart_timeout()
            self._schedule_half_close_check()

    def _schedule_half_close_check(self) -> None:
        """Deferred, so that the app first consumes the data that preceded the EOF."""
        if self._is_half_closed:
            if self._half_close_timer:
                self._half_close_timer.cancel()
            self._half_close_timer = self._loop.call_soon(self._check_half_closed)

    def _check_half_closed(self) -> None:
        """Keep a half-closed connection open only while its client can still get a response."""
        if self.is_closing():
            return
        request = self._request
        # The event loop stops watching a socket at EOF, so a reset has to be polled for.
        if self._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            return self._transport.abort()
        if not request.is_active or request.is_waiting_for_body:
            return self._transport.close()
        # A fully closed client also sends only a FIN, but replies to data with a reset. Every
        # response starts with the same byte, so sending it now distinguishes the two cases.
        if request.is_body_complete and not request.is_response_started and not self._sent_prefix:
            self._sent_prefix = b"H"  # of "HTTP/1.1"
            self._transport.write(self._sent_prefix)
        self._half_close_timer = self._loop.call_later(_RESET_POLL_SECONDS, self._check_half_closed)

    def _restart_linger_timer(self) -> None:
        if self._linger_timer:
            self._linger_timer.cancel()
        self._linger_timer = self._loop.call_later(_LINGER_SECONDS, self._transport.close)

    def _restart_timeout(self) -> None:
        if self._timeout_timer:
            self._timeout_timer.cancel()
        self._timeout_timer = self._loop.call_later(self._timeout, self._handle_timeout)

    def _handle_timeout(self) -> None:
        if not self._request.is_active or self._linger_timer or self._is_write_paused:
            self._transport.abort()


class _TransportProxy:
    """The transport that uvicorn sees. Writing and closing go through the `Connection`."""

    def __init__(self, transport: asyncio.BaseTransport, connection: Connection) -> None:
        self._transport = transport
        self.write = connection.write
        self.close = connection.close
        self.is_closing = connection.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
