"""Helpers for asserting on run files."""

from colbert_pyserini.trec.runs import read_run


def read_candidates(path):
    """Return the docids of each query of a run file, best first."""
    return {qid: [hit.docid for hit in hits] for qid, hits in read_run(path).items()}
