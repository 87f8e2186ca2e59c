"""PyLate's `encode` and `rank.rerank`."""

from pylate import models, rank

from scripts.benchmarks.timing import Timing, time_interleaved


def time_reranking(checkpoint: str, requests: list[tuple[str, list[str]]]) -> Timing:
    """Time the re-ranking of each query's texts. An output is the index of the best text."""
    model = models.ColBERT(checkpoint, device="cpu")

    def rerank(request: tuple[str, list[str]]) -> int:
        query, texts = request
        queries = model.encode([query], is_query=True, show_progress_bar=False)
        documents = model.encode([texts], is_query=False, show_progress_bar=False)
        return rank.rerank([list(range(len(texts)))], queries, documents)[0][0]["id"]

    return time_interleaved({"PyLate": rerank}, requests)["PyLate"]
