"""Scoring the texts of concurrent requests in shared batches."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from colbert_pyserini.encoder import ColBERTEncoder
from colbert_pyserini.encoder.pairs import TokenCounts
from colbert_pyserini.encoder.windows import group_texts
from colbert_pyserini.serve.queues import AsyncThreadPool, Batcher, map_batch

CPU_BATCH_CHARACTERS = 20_000
GPU_BATCH_CHARACTERS = 500_000
_MIN_TEXT_COST = 20  # An empty text is still encoded.


class _TextJob(NamedTuple):
    encoder: ColBERTEncoder
    query: str
    texts: list[str]


class TextScores(NamedTuple):
    """The MaxSim of each text, and the token counts that normalize it and report usage."""

    scores: list[float]
    query_vector_count: int
    text_token_count: int


class TextBatcher(Batcher[_TextJob]):
    """A batcher whose costs are characters. A request that exceeds a batch submits one chunk at a time."""

    def __init__(self, pool: AsyncThreadPool, device: str) -> None:
        super().__init__(_score_batch, CPU_BATCH_CHARACTERS if device == "cpu" else GPU_BATCH_CHARACTERS, pool)

    async def score_texts(self, encoder: ColBERTEncoder, query: str, texts: list[str]) -> TextScores:
        """Return the scores of `texts` for `query`."""
        if (cost := _estimate_cost(query, texts)) <= self.max_cost:
            return await self.submit(_TextJob(encoder, query, texts), cost)
        scores, vector_count, token_count = list[float](), 0, 0
        for chunk in group_texts(texts, len(texts), self.max_cost):
            job = _TextJob(encoder, query, chunk)
            chunk_scores, vector_count, chunk_token_count = await self.submit(job, _estimate_cost(query, chunk))
            scores += chunk_scores
            token_count += chunk_token_count
        return TextScores(scores, vector_count, token_count)


def _estimate_cost(query: str, texts: list[str]) -> int:
    """Return the number of characters that take as long to encode as the query and the texts."""
    return len(query) + sum(map(len, texts)) + _MIN_TEXT_COST * len(texts)


def _score_batch(jobs: list[_TextJob]) -> list[Any]:
    groups = itertools.groupby(jobs, lambda job: job.encoder)  # A new commit may have another checkpoint.
    return [outcome for _, group in groups for outcome in map_batch(_score_jobs, list(group))]


def _score_jobs(jobs: list[_TextJob]) -> Sequence[TextScores]:
    queries, counts = [job.query for job in jobs], TokenCounts()
    score_lists = jobs[0].encoder.score_texts(queries, [job.texts for job in jobs], token_counts=counts)
    return [
        TextScores(scores, counts.queries[job.query], sum(map(counts.passages.__getitem__, job.texts)))
        for job, scores in zip(jobs, score_lists, strict=True)
    ]


def truncate_texts(
    encoder: ColBERTEncoder, texts: list[str], max_tokens: int | None, max_windows: int | None
) -> Iterator[str]:
    """Yield each text cut to `max_tokens` and `max_windows`. Only tokens that have vectors count."""
    for text in texts:
        windows = encoder.passage_tokens(text)
        ends = sorted({end for window in windows[:max_windows] for _, _, end in window if end})
        retained_ends = ends[:max_tokens]
        is_complete = len(retained_ends) == len(ends) and len(windows) <= (max_windows or len(windows))
        yield text if is_complete or not retained_ends else text[: retained_ends[-1]]
