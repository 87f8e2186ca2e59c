"""Pyserini's impact and FAISS searchers, opened as its commands open them. Importing either starts the JVM."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any
from urllib.error import URLError

from colbert_pyserini.config import BM25Settings, SearcherSettings
from colbert_pyserini.errors import ColBERTError, InputError, InvalidIndexError, SetupError
from colbert_pyserini.lucene.commits import open_index_directory
from colbert_pyserini.lucene.jvm import attach_thread
from colbert_pyserini.lucene.prebuilt import make_catalog_error
from colbert_pyserini.utils.files import to_absolute_path

log = logging.getLogger(__name__)


def open_impact_searcher(name: str, settings: SearcherSettings, expansion: BM25Settings) -> Any:
    """Return a `LuceneImpactSearcher` for the path or prebuilt `name`, with the RM3 or Rocchio of `expansion`."""
    encoder = settings.onnx_encoder or settings.query_encoder
    if not encoder:
        log.info("Without --query-encoder, a query's words are used as the impact index's terms, as in Pyserini.")
    with _wrap_pyserini_call(name):
        from pyserini.search.lucene import LuceneImpactSearcher

        arguments = encoder, settings.min_idf, "onnx" if settings.onnx_encoder else "pytorch"
        if to_absolute_path(name).is_dir():
            open_index_directory(to_absolute_path(name))  # For a clear error if it is not a Lucene index.
        searcher = _open_searcher(LuceneImpactSearcher, name, *arguments)
        if searcher.query_encoder is None:
            raise InputError(
                f"Pyserini infers an impact encoder's type from its name, and {encoder} contains none of splade, "
                "unicoil and slim. Rename its directory, or pass a file of encoded queries."
            )
        for method in ("rm3", "rocchio"):
            if getattr(expansion, method):
                parameters = {
                    key.removeprefix(f"{method}_"): value
                    for key, value in expansion.to_keywords().items()
                    if key.startswith(f"{method}_") and value is not None
                }
                getattr(searcher, f"set_{method}")(**parameters)
    if not settings.onnx_encoder:
        searcher.query_encoder = _ValidatingEncoder(searcher.query_encoder)
    return searcher


def open_faiss_searcher(settings: SearcherSettings, device: str) -> Any:
    """Return a `FaissSearcher` for `settings.faiss_index`, with its query encoder on `device`."""
    name = str(settings.faiss_index)
    with _wrap_pyserini_call(name):
        from pyserini.encode import query_encoder_class_map
        from pyserini.encode.optional import PcaEncoder
        from pyserini.search.faiss import FaissSearcher
        from pyserini.search.faiss.__main__ import init_query_encoder

        if settings.encoder_class not in (None, *query_encoder_class_map):
            supported = ", ".join(query_encoder_class_map)
            raise InputError(f"Pyserini has no encoder class {settings.encoder_class!r}. It supports {supported}.")
        path = to_absolute_path(name)
        if path.is_dir() and not all((path / file).is_file() for file in ("index", "docid")):
            raise InvalidIndexError(f"{name} is not a Pyserini FAISS index, which has the files index and docid.")
        encoder = init_query_encoder(
            *(settings.query_encoder, settings.encoder_class, settings.tokenizer, None, settings.encoded_queries),
            *(device, settings.max_length, settings.pooling, settings.l2_norm, settings.query_prefix),
        )
        if encoder is None:
            raise InputError(f"{settings.encoded_queries} is neither a directory nor a name of encoded queries.")
        encoder = PcaEncoder(encoder, settings.pca_model) if settings.pca_model else encoder
        searcher = _open_searcher(FaissSearcher, name, encoder)
        if settings.ef_search:
            if not hasattr(searcher.index, "hnsw"):
                raise InputError(f"--ef-search requires an HNSW index, and {name} is not one. Omit it.")
            searcher.set_hnsw_ef_search(settings.ef_search)
    searcher.query_encoder = _ValidatingEncoder(encoder, searcher.dimension)
    return searcher


def _open_searcher(searcher_class: Any, name: str, *arguments: Any) -> Any:
    if to_absolute_path(name).is_dir():
        return searcher_class(str(to_absolute_path(name)), *arguments)
    try:
        searcher = None if "/" in name else searcher_class.from_prebuilt_index(name, *arguments)
    except (URLError, TimeoutError) as error:
        raise make_catalog_error(name, "directory", error) from error
    if searcher is None:
        raise InvalidIndexError(f"{name} is neither a directory nor the name of a prebuilt Pyserini index.")
    return searcher


@contextmanager
def _wrap_pyserini_call(name: str) -> Iterator[None]:
    """Start the JVM, send Pyserini's output to stderr, and convert its exceptions to SetupError."""
    with attach_thread(name):
        pass  # Unlike `start_jvm`, this also rejects a forked process.
    try:
        with redirect_stdout(sys.stderr):
            yield
    except ColBERTError:
        raise
    except Exception as error:  # Pyserini propagates the errors of transformers, FAISS, Java and its downloads.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SetupError(f"Pyserini could not open {name} with its query encoder: {reason}") from error


class _ValidatingEncoder:
    """A query encoder that raises InputError where Pyserini would raise KeyError or fail an assertion."""

    def __init__(self, encoder: Any, dim: int | None = None) -> None:
        self._encoder, self._dim = encoder, dim

    def encode(self, text: str) -> Any:
        try:
            encoded = self._encoder.encode(text)
        except KeyError:
            raise InputError(f"The encoded queries are missing {text!r:.100}. Pass those of these topics.") from None
        if self._dim not in (None, len(encoded)):
            raise InputError(
                f"The query encoder returns {len(encoded)} dimensions, and the FAISS index has {self._dim}. "
                "Pass the encoder that the index was built with."
            )
        return encoded
