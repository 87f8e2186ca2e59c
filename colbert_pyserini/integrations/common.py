"""Retrieval and encoder serialization for both frameworks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer

from colbert_pyserini.encoder import ColBERTEncoder
from colbert_pyserini.errors import InputError, SetupError
from colbert_pyserini.explain import Excerpt
from colbert_pyserini.search.filters import Where
from colbert_pyserini.search.presets import ColBERTAutoSearcher
from colbert_pyserini.search.searcher import FilterLike, Searcher
from colbert_pyserini.utils.files import PathLike

_ENCODER_KEYWORDS = ("checkpoint", "device", "precision", "query_length", "passage_length")


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Turn a failed import in the block into a `SetupError` that names the `extra` to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise SetupError(f"This needs {error.name}: run `pip install 'colbert-pyserini[{extra}]'`.") from error


def serialize_encoder(encoder: ColBERTEncoder | PathLike) -> str | dict[str, Any]:
    """Return a checkpoint's name, or the keywords that reopen an open encoder. `trust_remote_code` is never saved."""
    if not isinstance(encoder, ColBERTEncoder):
        return os.fspath(encoder)
    return {name: getattr(encoder, name) for name in _ENCODER_KEYWORDS}


def _load_serialized_encoder(encoder: Any) -> Any:
    if not isinstance(encoder, dict):
        return encoder
    if unknown := encoder.keys() - _ENCODER_KEYWORDS:
        raise InputError(f"A saved encoder has the keys {', '.join(_ENCODER_KEYWORDS)}; got {unknown.pop()!r}.")
    return ColBERTEncoder(**encoder)


type EncoderField = Annotated[Any, BeforeValidator(_load_serialized_encoder), PlainSerializer(serialize_encoder)]


def ensure_searcher(source: Searcher | PathLike) -> Searcher:
    """Return `source`, opened in the mode `auto` if it is a directory. Raise `InputError` if it stores no text."""
    searcher = source if isinstance(source, Searcher) else ColBERTAutoSearcher(source)
    if not searcher.index.has_text:
        raise InputError(
            f"{searcher.store.path} stores no text for a retriever to return. Build it without bm25=False."
        )
    return searcher


def retrieve_excerpts(
    searcher: Searcher, text: str, k: int, wheres: list[Where | None], docids: FilterLike = None
) -> list[Excerpt]:
    """Return the best window of each of the best `k` passages that match all of `wheres` and are among `docids`."""
    conditions = [where for where in wheres if where is not None]
    (query,) = searcher.encode_queries([text])  # Once, for the search and the excerpts.
    hits = searcher.search(query, k, filter=docids, where={"$and": conditions} if conditions else None)
    return searcher.excerpts(query, hits)
