"""aiohttp's low-level server, with a limit on open connections and JSON for invalid HTTP."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, override

from aiohttp import web

from colbert_pyserini.serve import limits
from colbert_pyserini.serve.errors import HTTPError, create_error_response


class HTTPServer(web.Server):
    """aiohttp closes a connection that stays idle. Past the limit, this also closes the one that is idle longest.

    Refusing new connections instead would let idle ones lock out every client, and `/health` with them.
    """

    def __init__(self, handle_request: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        factory = partial(web.BaseRequest, loop=asyncio.get_running_loop(), client_max_size=limits.MAX_BODY_BYTES)
        super().__init__(self._track_request, request_factory=factory, handler_cancellation=True)
        self._handle_request, self._max_connections = handle_request, _get_connection_limit()
        self._idle: dict[web.RequestHandler, asyncio.Transport] = {}  # In the order in which they became idle.
        self._busy_count = 0

    @override
    def __call__(self) -> web.RequestHandler:
        return _Connection(
            self,
            loop=self._loop,
            keepalive_timeout=limits.IDLE_CONNECTION_SECONDS,
            max_line_size=limits.MAX_URL_BYTES,
            max_field_size=limits.MAX_HEADER_BYTES,
            max_headers=limits.MAX_HEADER_COUNT,
            auto_decompress=False,
            access_log=None,  # type: ignore[arg-type]  # The access log would contain every query.
        )

    @override
    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._idle[handler] = transport
        if len(self._idle) + self._busy_count > self._max_connections:
            self._idle.pop(next(iter(self._idle))).abort()

    @override
    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._idle.pop(handler, None)

    @override
    def pre_shutdown(self) -> None:
        """Close idle connections now. aiohttp would leave them open, ignoring their requests, until `shutdown`."""
        super().pre_shutdown()
        for transport in self._idle.values():
            transport.close()

    async def _track_request(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = request.protocol
        self._idle.pop(connection, None)
        self._busy_count += 1
        try:
            return await self._handle_request(request)
        finally:
            self._busy_count -= 1
            if connection.transport is not None:
                self._idle[connection] = connection.transport


class _Connection(web.RequestHandler):
    @override
    def handle_error(
        self, request: web.BaseRequest, status: int = 500, *args: Any, **kwargs: Any
    ) -> web.StreamResponse:
        """Respond to invalid HTTP in JSON. aiohttp would log the invalid line, which may contain a query or a token."""
        if status != 400:
            return super().handle_error(request, status, *args, **kwargs)
        message = (
            f"This is not valid HTTP, or it exceeds a limit: {limits.MAX_URL_BYTES:,} bytes of URL, "
            f"or {limits.MAX_HEADER_COUNT} headers of {limits.MAX_HEADER_BYTES:,} bytes each."
        )
        response = create_error_response(HTTPError(400, message))
        response.force_close()
        return response


def _get_connection_limit() -> int:
    """Return the limit on open connections, which leaves half of the file descriptors for indexes and libraries."""
    if sys.platform == "win32":
        return limits.MAX_CONNECTIONS
    import resource

    file_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    is_unlimited = file_limit == resource.RLIM_INFINITY
    return limits.MAX_CONNECTIONS if is_unlimited else min(limits.MAX_CONNECTIONS, file_limit // 2)
