"""The table of routes, from which both the dispatcher and the OpenAPI description are built."""

import importlib.util
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args, get_type_hints

from aiohttp import web

from colbert_pyserini.serve.errors import HTTPError
from colbert_pyserini.serve.service import IndexService, TextService

_PAGE_DIRECTORY = Path(__file__).parent / "page"
_SHARED_STYLESHEET = Path(__file__).parents[1] / "compare/page/report.css"


@dataclass(frozen=True)
class Route:
    """A method and path, with their handler.

    Attributes:
        handler: Returns a response, or a value to send as JSON. If it has a parameter `request`, the parameters of
            the HTTP request are parsed as that parameter's type.
        name: The operation's name. A route without one is left out of the OpenAPI description.
        permission: A public route reveals nothing about the collection, and browsers and load balancers call it
            with no token.
    """

    method: Literal["GET", "POST"]
    path: str
    handler: Callable[..., Awaitable[Any]]
    name: str = ""
    permission: Literal["public", "read", "write"] = "read"

    @cached_property
    def request_schemas(self) -> tuple[Any, ...]:
        """The types that the handler accepts."""
        return self._get_annotated_types("request")

    @property
    def response_schemas(self) -> tuple[Any, ...]:
        """The types that the handler returns as JSON."""
        return tuple(schema for schema in self._get_annotated_types("return") if schema is not web.Response)

    def _get_annotated_types(self, name: str) -> tuple[Any, ...]:
        annotation = get_type_hints(self.handler).get(name)
        return get_args(annotation) or (annotation,) if annotation else ()


def create_routes(service: TextService, writable: bool) -> list[Route]:
    """Return every route of `service` except that of the OpenAPI description."""
    if isinstance(service, IndexService):
        routes = [
            Route("GET", "/search", service.search, "search"),
            Route("POST", "/search", service.search, "search_by_post"),
            Route("POST", "/rerank", service.rerank, "rerank"),
            Route("GET", "/explain", service.explain, "explain"),
            Route("POST", "/explain", service.explain, "explain_by_post"),
            Route("GET", "/settings", service.get_settings, "settings"),
            _create_file_route("/", _PAGE_DIRECTORY / "index.html"),
            _create_file_route("/static/shared.css", _SHARED_STYLESHEET),
            _create_file_route("/static/page/search.css", _PAGE_DIRECTORY / "search.css"),
            _create_file_route("/static/page/search.js", _PAGE_DIRECTORY / "search.js"),
        ]
        if writable:
            routes.append(Route("POST", "/add", service.add_passages, "add", "write"))
            routes.append(Route("POST", "/delete", service.delete_passages, "delete", "write"))
    else:
        routes = [Route("POST", "/rerank", service.rerank_documents, "rerank_documents"), _create_redirect("/", "docs")]
    return [
        *routes,
        Route("POST", "/v1/rerank", service.rerank_documents, "rerank_documents"),
        Route("POST", "/v2/rerank", service.rerank_documents, "rerank_documents"),
        Route("GET", "/health", service.get_health, "health", "public"),
        Route("GET", "/metrics", service.get_metrics, "metrics"),
        _create_file_route("/docs", _PAGE_DIRECTORY / "docs.html"),
        _create_redirect("/docs/", "../docs"),  # The page's links are relative, so that they work behind a proxy.
        _create_swagger_route("swagger-ui-bundle.js"),
        _create_swagger_route("swagger-ui.css"),
    ]


def _create_file_route(url_path: str, file_path: Path) -> Route:
    async def send_file() -> web.FileResponse:
        return web.FileResponse(file_path)

    return Route("GET", url_path, send_file, permission="public")


def _create_redirect(url_path: str, location: str) -> Route:
    async def send_redirect() -> web.Response:
        return web.Response(status=307, headers={"Location": location})

    return Route("GET", url_path, send_redirect, permission="public")


def _create_swagger_route(name: str) -> Route:
    """Return the route of a Swagger UI file, which fastapi-offline ships. Importing that would load FastAPI."""

    async def send_file() -> web.FileResponse:
        if not (spec := importlib.util.find_spec("fastapi_offline")) or not spec.origin:
            raise HTTPError(404, "The API page needs the package fastapi-offline.")
        return web.FileResponse(Path(spec.origin).parent / "static" / name)

    return Route("GET", f"/static/docs/{name}", send_file, permission="public")
