"""The entry point of every request."""

import functools
import time
from collections.abc import Iterable

from aiohttp import web

from colbert_pyserini.serve import limits
from colbert_pyserini.serve.access import Access
from colbert_pyserini.serve.errors import (
    SECURITY_HEADERS,
    HTTPError,
    OverloadError,
    create_error_response,
    create_json_response,
)
from colbert_pyserini.serve.metrics import CLIENT_CLOSED_STATUS, Metrics
from colbert_pyserini.serve.parsing import parse_request
from colbert_pyserini.serve.routes import Route


class Dispatcher:
    """Routes, authorizes, parses and counts requests, and serializes their responses."""

    def __init__(self, routes: Iterable[Route], access: Access, on_loopback: bool, metrics: Metrics) -> None:
        self._routes: dict[str, dict[str, Route]] = {}
        for route in routes:
            methods = ("GET", "HEAD") if route.method == "GET" else (route.method,)
            self._routes.setdefault(route.path, {}).update(dict.fromkeys(methods, route))
        self._access, self._on_loopback, self._metrics = access, on_loopback, metrics
        self._is_allowed_host = functools.lru_cache(64)(access.is_allowed_host)
        self._pending_count = 0

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        """Return the response to `request`. aiohttp cancels this call if the client disconnects."""
        start, status, label = time.perf_counter(), CLIENT_CLOSED_STATUS, "other"
        try:
            try:
                routes = self._routes.get(request.path) or self._routes.get(request.path.rstrip("/"), {})
                if (route := routes.get(request.method)) and route.name:
                    label = route.path
                self._check_access(request, route.permission if route else "read")
                if route is None:
                    allow = {"Allow": ", ".join(routes)}
                    raise HTTPError(405, "Method Not Allowed", allow) if routes else HTTPError(404, "Not Found")
                response = await self._call_route(route, request)
            except Exception as error:
                response = create_error_response(error)
                if not request.content.is_eof():
                    response.force_close()
            status = response.status
            return response
        finally:
            self._metrics.count_request(label, status, time.perf_counter() - start)

    def _check_access(self, request: web.BaseRequest, permission: str) -> None:
        headers = request.headers
        if self._on_loopback and not self._is_allowed_host(headers.get("Host", "localhost")):
            raise HTTPError(403, "The Host header must be localhost. Behind a proxy, set --proxy-name.")
        if permission == "public":
            return
        authorization = headers.get("Authorization", "")
        if not self._access.can_read(authorization):
            raise HTTPError(401, "Send the token as Authorization: Bearer TOKEN.", {"WWW-Authenticate": "Bearer"})
        if permission == "write" and not self._access.can_write(authorization):
            raise HTTPError(403, "Changing the index needs the write token. Send it as Authorization: Bearer TOKEN.")
        # Another site's page cannot read a response, but it could time one.
        if headers.get("Sec-Fetch-Site", "").endswith("-site") and headers.get("Sec-Fetch-Dest") != "document":
            raise HTTPError(403, "The pages of other sites may not call this service.")

    async def _call_route(self, route: Route, request: web.BaseRequest) -> web.StreamResponse:
        if not route.request_schemas:  # These return at once, and /health and /metrics must work under overload.
            result = await route.handler()
        elif self._pending_count >= limits.MAX_PENDING_REQUESTS:
            raise OverloadError
        else:
            self._pending_count += 1
            try:
                result = await route.handler(await parse_request(request, route.request_schemas[0]))
            finally:
                self._pending_count -= 1
        if isinstance(result, web.StreamResponse):
            result.headers.update(SECURITY_HEADERS)
            return result
        return create_json_response(result)
