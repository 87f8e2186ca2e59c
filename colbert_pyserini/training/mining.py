"""Triples from judgments, with negatives that BM25 ranks highly."""

import random
import sys
from collections.abc import Iterator, Mapping

from colbert_pyserini.errors import InputError
from colbert_pyserini.training.bm25 import TemporaryBM25Index
from colbert_pyserini.training.settings import TrainingSettings
from colbert_pyserini.training.triples import Triple
from colbert_pyserini.utils.progress import show_progress


def mine_triples(
    texts: Mapping[str, str],
    queries: Mapping[str, str],
    qrels: Mapping[str, Mapping[str, int]],
    bm25: TemporaryBM25Index,
    settings: TrainingSettings,
) -> Iterator[Triple]:
    """Yield triples for `queries` only, so `qrels` may also contain the judgments of held-out queries."""
    positives = _find_positives(texts, queries, qrels, settings.min_grade)
    rng = random.Random(settings.seed)
    skipped_count = 0
    with show_progress("Mining negatives", len(positives), "queries") as advance:
        for qid, relevant in positives.items():
            # No passage with a grade above 0 is a negative, even below min_grade. Texts are compared, for duplicates.
            excluded = {texts.get(docid) for docid, grade in qrels[qid].items() if grade > 0}
            docids = bm25.search(queries[qid], settings.mining_depth)
            candidates = [texts[docid] for docid in docids if texts[docid] not in excluded]
            skipped_count += not candidates
            for docid in relevant:
                for negative in rng.sample(candidates, min(settings.negatives, len(candidates))):
                    yield queries[qid], texts[docid], negative
            advance(1)
    if skipped_count:
        print(f"Skipped {skipped_count:,} of {len(positives):,} queries: BM25 found no negative.", file=sys.stderr)


def _find_positives(
    texts: Mapping[str, str], queries: Mapping[str, str], qrels: Mapping[str, Mapping[str, int]], min_grade: int
) -> dict[str, list[str]]:
    judged = {qid: [docid for docid, grade in qrels.get(qid, {}).items() if grade >= min_grade] for qid in queries}
    available = {qid: sorted(docid for docid in docids if docid in texts) for qid, docids in judged.items()}
    judged_count, available_count = (sum(map(len, lists.values())) for lists in (judged, available))
    if not available_count:
        raise InputError(
            f"No query has a passage of grade {min_grade} or more in the collection. "
            "Check that the topics, the judgments and the collection use the same ids."
        )
    if available_count < judged_count:
        missing_count = judged_count - available_count
        print(f"Skipped {missing_count:,} of {judged_count:,} positives: not in the collection.", file=sys.stderr)
    return {qid: docids for qid, docids in available.items() if docids}
