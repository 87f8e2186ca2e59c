"""The details that a request may ask for about a hit: its text, marks, best excerpt, metadata and explanation."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from colbert_pyserini.errors import InputError, MissingPassageError
from colbert_pyserini.explain import Explanation, Mark, find_window_span
from colbert_pyserini.lucene.analysis import find_best_span, find_matching_terms
from colbert_pyserini.records import Hit
from colbert_pyserini.search.filters import DocFilter
from colbert_pyserini.serve import limits
from colbert_pyserini.serve.batch_search import SearchJob
from colbert_pyserini.serve.generation import Generation
from colbert_pyserini.serve.schemas import DetailedHit, ExplainRequest, HitExcerpt

FALLBACK_EXCERPT_CHARACTERS = 1_000
"""The length of the prefix that is the excerpt of a passage which is too long to examine."""


def add_details(job: SearchJob, hits: list[Hit]) -> Iterator[DetailedHit]:
    """Yield each hit with its details. The work grows with a passage's length, so a request has character limits."""
    request, reranker, is_bm25 = job.request, job.generation.reranker, job.mode == "bm25"
    find_matches = _match_by_terms if is_bm25 else _match_by_maxsim
    read_count = examined_count = 0
    for hit in hits:
        result = DetailedHit(hit.docid, hit.score)
        if request.metadata or request.excerpts:
            result.metadata = reranker.metadata(hit.docid)
        text = reranker.text(hit.docid) if request.text or request.excerpts or request.marks else ""
        read_count += len(text) + (len(msgspec.json.encode(result.metadata)) if result.metadata else 0)
        if read_count > (limit := limits.MAX_READ_CHARACTERS):
            raise InputError(f"These hits have over {limit:,} characters of text and metadata. Ask for fewer.")
        if request.text or (request.marks and not request.excerpts):
            result.text = text
        if request.marks or request.excerpts:
            cost = len(text) if request.excerpts or not is_bm25 else 0
            result.too_long = examined_count + cost > limits.MAX_EXAMINED_CHARACTERS
            if result.too_long:
                start, end, marks = 0, min(len(text), FALLBACK_EXCERPT_CHARACTERS), list[Mark]()
            else:
                examined_count += cost
                start, end, marks = find_matches(job, hit, text)
            result.marks = marks if request.marks else None
            result.excerpt = HitExcerpt(text[start:end], start, end) if request.excerpts else None
        yield result


def _match_by_maxsim(job: SearchJob, hit: Hit, text: str) -> tuple[int, int, list[Mark]]:
    """Return the start and end of the best window, and the marks of MaxSim's best matches."""
    reranker, marks = job.generation.reranker, list[Mark]()
    if job.request.marks:
        with suppress(MissingPassageError):  # `keep_rest` also returns passages that have no vectors.
            explanation = reranker.explain(job.query, hit.docid)
            marks = explanation.marks()
        if marks and explanation.windows > 1:  # The passage has been tokenized, which `excerpts` would do again.
            tokens = [(token.text, token.start, token.end) for token in explanation.passage_tokens]
            return *find_window_span(text, tokens), marks
    if not job.request.excerpts:
        return 0, len(text), marks
    (excerpt,) = reranker.excerpts(job.query, [hit])
    return excerpt.start, excerpt.end, marks


def _match_by_terms(job: SearchJob, hit: Hit, text: str) -> tuple[int, int, list[Mark]]:
    """Return the start and end of BM25's excerpt, and the marks of the query's terms in it."""
    request, language = job.request, job.generation.index.language
    start, end = find_best_span(request.query, text, language) if request.excerpts else (0, len(text))
    terms = find_matching_terms(request.query, text[start:end], language) if request.marks else []
    return start, end, [Mark(start + first, start + last, [term]) for first, last, term in terms]


def explain_hit(generation: Generation, request: ExplainRequest, doc_filter: DocFilter | None) -> Explanation:
    """Explain the score in the request's mode. With no mode, explain MaxSim, and the default mode's feedback if any."""
    searcher = generation.get_searcher(request.mode) if request.mode != "bm25" else generation.reranker
    if request.mode is None and not searcher.uses_feedback:
        searcher = generation.reranker
    is_visible = doc_filter is None or doc_filter.is_allowed(request.docid)
    if is_visible and (length := len(searcher.text(request.docid))) > limits.MAX_EXAMINED_CHARACTERS:
        raise InputError(
            f"The passage has {length:,} characters, and the service explains up to "
            f"{limits.MAX_EXAMINED_CHARACTERS:,}. Use the `explain` command."
        )
    return searcher.explain(request.query, request.docid, request.k, filter=doc_filter)
