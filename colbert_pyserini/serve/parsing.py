"""Reading a request's parameters from its URL or JSON body. None is ever dropped, since it may be a filter."""

import asyncio
from typing import Any

import msgspec
from aiohttp import web
from pydantic import ValidationError

from colbert_pyserini.errors import InputError
from colbert_pyserini.metadata.strict_json import NotJSONError, parse_strict_json
from colbert_pyserini.serve import limits
from colbert_pyserini.serve.errors import HTTPError, describe_validation_error
from colbert_pyserini.serve.schemas import DocumentsRequest, Request, RerankRequest

_RERANK_ONLY_FIELDS = RerankRequest.model_fields.keys() - DocumentsRequest.model_fields.keys()


async def parse_request(request: web.BaseRequest, schema: type[Request]) -> Request:
    """Return the parameters of `request` as a `schema`, or raise `InputError` or `HTTPError`.

    In place of a `RerankRequest`, a body with `documents` is parsed as a `DocumentsRequest`.
    """
    if request.method == "POST":
        # A short body arrives with the headers, and then needs no timer.
        body = request.content.read_nowait() if request.content.is_eof() else await _read_body(request)
        parameters = _parse_body(request, body)
    else:
        parameters = _parse_query_string(request)
    if schema is RerankRequest and "documents" in parameters:
        if conflicts := parameters.keys() & _RERANK_ONLY_FIELDS:
            raise InputError(f"The parameter {min(conflicts)} cannot be combined with documents.")
        schema = DocumentsRequest
    if request.method == "POST" and schema is not DocumentsRequest and request.rel_url.raw_query_string:
        raise InputError("A POST takes all of its parameters in its body, and none in its URL.")
    try:
        return schema.model_validate(parameters)
    except ValidationError as error:
        raise InputError(describe_validation_error(error)) from None


def _parse_query_string(request: web.BaseRequest) -> dict[str, Any]:
    if request.body_exists:
        raise InputError("A GET takes all of its parameters in its URL. For a body, use POST.")
    query = request.query
    parameters: dict[str, Any] = dict(query.items())
    if len(parameters) < len(query):
        for name in parameters.keys() - {"filter"}:
            if (count := len(query.getall(name))) > 1:
                raise InputError(f"The parameter {name:.100} is given {count} times. Pass it once.")
    if "filter" in parameters:
        parameters["filter"] = query.getall("filter")
    return parameters


def _parse_body(request: web.BaseRequest, body: bytes) -> dict[str, Any]:
    # A page of another site can send other media types without a CORS preflight.
    if not request.headers.get("Content-Type", "").partition(";")[0].strip().lower().endswith(("/json", "+json")):
        raise InputError("Send the body as JSON, with the header Content-Type: application/json.")
    try:
        parameters = parse_strict_json(body)
        msgspec.json.encode(parameters)  # Python's parser accepts lone surrogates, which no response could repeat.
    except NotJSONError as error:
        raise InputError(f"The body is not valid JSON: {error.__context__}.") from None
    except RecursionError:
        raise InputError("The body's JSON is nested too deeply.") from None
    except UnicodeEncodeError as error:
        raise InputError(f"The string {error.object!a:.60} is not valid Unicode: it has a lone surrogate.") from None
    if not isinstance(parameters, dict):
        raise InputError("The body must be a JSON object.")
    return parameters


async def _read_body(request: web.BaseRequest) -> bytes:
    try:
        if (length := request.content_length or 0) > limits.MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(limits.MAX_BODY_BYTES, length)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        async with asyncio.timeout(limits.MAX_BODY_SECONDS):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise HTTPError(413, f"The body is over the limit of {limits.MAX_BODY_BYTES:,} bytes.") from None
    except web.RequestPayloadError:
        raise HTTPError(400, "The body's chunks are not valid HTTP.") from None
    except TimeoutError:
        raise HTTPError(408, f"The body did not arrive within {limits.MAX_BODY_SECONDS} s.") from None
