"""A batch of queries, which is encoded at most once, and scoring rows against it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from colbert_pyserini.encoder import ColBERTEncoder
from colbert_pyserini.errors import InputError
from colbert_pyserini.kernels.scorer import StoreScorer
from colbert_pyserini.search.queries import Query, check_same_length, validate_vectors
from colbert_pyserini.search.stages import QueryEncoder, Scorer
from colbert_pyserini.search.timings import Timings

if TYPE_CHECKING:
    from colbert_pyserini.gpu.queries import DeviceQueries

MAX_ROWS_PER_CALL = 1 << 22
"""About the most rows that a scorer receives at once, which bounds its memory."""


class QueryBatch:
    """Queries whose vectors are not computed yet, are being computed on a GPU, or are on the host."""

    def __init__(
        self, queries: Sequence[Query], get_encoder: Callable[[], QueryEncoder], dim: int, timings: Timings
    ) -> None:
        self.queries, self._get_encoder, self._dim, self._timings = queries, get_encoder, dim, timings
        self._device_queries: DeviceQueries | None = None

    def launch_encoding(self) -> "DeviceQueries | None":
        """Start encoding without waiting, if the queries are all texts and the built-in encoder runs on a GPU."""
        if self._device_queries is None and all(query.vectors is None for query in self.queries):
            encoder = self._get_encoder()
            if isinstance(encoder, ColBERTEncoder) and encoder.keeps_vectors_on_gpu:
                with self._timings.measure_stage("encode"):
                    self._device_queries = encoder.launch_queries([query.require_text() for query in self.queries])
        return self._device_queries

    def encode(self) -> Sequence[Query]:
        """Return the queries with their vectors on the host, from one call of the encoder or one copy from the GPU."""
        if not (texts := [query.require_text() for query in self.queries if query.vectors is None]):
            return self.queries
        encoder = self._get_encoder()  # Loading it is not part of a query's time.
        with self._timings.measure_stage("encode"):
            if self._device_queries is None:
                texts = list(dict.fromkeys(texts))
                arrays = encoder.encode_queries(texts)
                check_same_length(texts, "texts", arrays, "arrays from the encoder")
                vectors = {text: validate_vectors(array, self._dim) for text, array in zip(texts, arrays, strict=True)}
            else:
                vectors = dict(zip(texts, self._device_queries.copy_to_host(), strict=True))
            self._device_queries = None
            self.queries = [
                replace(query, vectors=vectors[query.require_text()]) if query.vectors is None else query
                for query in self.queries
            ]
        return self.queries

    def score_rows(self, scorer: Scorer, rows: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """Start scoring each query's `rows`. Vectors that are on a GPU stay there if `scorer` is a built-in one."""
        device_queries = self.launch_encoding() if isinstance(scorer, StoreScorer) else None
        vectors = [query.require_vectors() for query in self.encode()] if device_queries is None else device_queries
        return score_rows(scorer, vectors, rows, self._timings)


def score_rows(
    scorer: Scorer, vectors: "list[np.ndarray] | DeviceQueries", rows: Sequence[np.ndarray], timings: Timings
) -> Iterator[np.ndarray]:
    """Start scoring each query's `rows` against its `vectors`. Reading the result waits for a GPU or for Ray."""

    def submit_chunk(start: int) -> Iterator[np.ndarray]:
        chunk = slice(start, start + chunk_size)
        with timings.measure_stage("maxsim"):
            if isinstance(vectors, list):
                scores = scorer.score(vectors[chunk], rows[chunk])
            else:
                scores = cast(StoreScorer, scorer).score_on_device(vectors, list(range(len(rows))[chunk]), rows[chunk])
        return wait_for_scores(iter(scores), rows[chunk])

    def wait_for_scores(scores: Iterator[np.ndarray], chunk_rows: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        try:
            with timings.measure_stage("maxsim"):
                results = [validate_scores("scorer", next(scores, ()), query_rows) for query_rows in chunk_rows]
        except InputError:
            if not isinstance(vectors, list):
                vectors.copy_to_host()  # If the vectors are the cause, this raises the encoder's error.
            raise
        yield from results

    chunk_size = max(1, MAX_ROWS_PER_CALL // max(1, *map(len, rows)))
    later_chunks = map(submit_chunk, range(chunk_size, len(rows), chunk_size))
    return itertools.chain(submit_chunk(0), itertools.chain.from_iterable(later_chunks))


def validate_scores(stage_name: str, scores: Any, rows: np.ndarray) -> np.ndarray:
    """Convert what a stage returned to one finite floating-point score for each row, or raise `InputError`."""
    values = np.asarray(scores)
    if values.dtype != np.float32:
        values = values.astype(np.result_type(values.dtype, np.float32))
    if values.shape != rows.shape or np.count_nonzero(np.isfinite(values)) < values.size:
        raise InputError(
            f"The {stage_name} did not return one finite score for each candidate. "
            "If it is not a custom stage, the index may be corrupt: run `verify`."
        )
    return values
