"""JSON responses, and the status and message of each error. What only the operator should know goes to the log."""

import errno
import logging
from collections.abc import Mapping
from typing import Any

import msgspec
from aiohttp import web
from pydantic import ValidationError

from colbert_pyserini import errors
from colbert_pyserini.serve.schemas import ErrorResponse

SECURITY_HEADERS = {"X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"}
_JSON_HEADERS = {"Content-Type": "application/json", **SECURITY_HEADERS}

log = logging.getLogger(__name__)


class HTTPError(Exception):
    """An error whose `status`, `message` and `headers` are sent to the client as they are."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(status, message)
        self.status, self.message, self.headers = status, message, headers or {}


class OverloadError(HTTPError):
    """A queue is full, or its requests wait too long."""

    def __init__(self) -> None:
        super().__init__(503, "The service is overloaded. Try again.", {"Retry-After": "1"})


def create_json_response(content: Any, status: int = 200) -> web.Response:
    """Return a response whose body is `content` as JSON."""
    return web.Response(body=msgspec.json.encode(content), status=status, headers=_JSON_HEADERS)


def create_error_response(error: Exception) -> web.Response:
    """Return the JSON response for `error`, and log the error if it is a server error."""
    http_error = _convert_error(error)
    message = http_error.message.encode(errors="replace").decode()
    response = create_json_response(ErrorResponse(message, message), http_error.status)
    response.headers.update(http_error.headers)
    return response


def _convert_error(error: Exception) -> HTTPError:
    if isinstance(error, HTTPError):
        return error
    if isinstance(error, errors.InputError):
        return HTTPError(404 if isinstance(error, errors.MissingPassageError) else 422, str(error))
    if isinstance(error, errors.IndexBusyError):
        message = "Another process is writing to the index. Try again when it has finished."
        return HTTPError(409, message, {"Retry-After": "5"})
    if isinstance(error, errors.SearchTimeoutError):
        return HTTPError(504, "The search exceeded the service's --search-timeout. Shorten the query, or lower k.")
    is_disk_full = isinstance(error, errors.DiskFullError) or (
        isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    )
    is_expected = is_disk_full or isinstance(error, errors.ColBERTError)
    log.error("A request failed: %s", error, exc_info=None if is_expected else error)
    if is_disk_full:
        return HTTPError(507, "The service's disk is full. Try again when space has been freed.")
    if isinstance(error, errors.ClusterError):
        return HTTPError(503, "Part of the collection is temporarily unavailable. Try again.", {"Retry-After": "5"})
    return HTTPError(500, "The service failed. Its log has the cause.")


def describe_validation_error(error: ValidationError) -> str:
    """Return one sentence that names the first invalid parameter."""
    detail = error.errors()[0]
    name = ".".join(map(str, detail["loc"])) or "The request"
    if detail["type"] in ("string_too_long", "too_long"):
        verb, unit = ("has", "characters") if detail["type"] == "string_too_long" else ("list has", "items")
        size, limit = len(detail["input"]), detail["ctx"]["max_length"]
        return f"The {name:.100} {verb} {size:,} {unit}, and the limit is {limit:,}."
    if detail["type"] == "less_than_equal":
        return f"The limit of {name} is {detail['ctx']['le']:,}."
    if isinstance(cause := detail.get("ctx", {}).get("error"), errors.InputError):
        return str(cause)
    return f"{name:.100}: {detail['msg'].removeprefix('Value error, ')}."
