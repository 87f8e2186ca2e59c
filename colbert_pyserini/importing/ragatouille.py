"""Reading the ids and texts that RAGatouille stores with its PLAID index."""

import logging
from collections import Counter
from pathlib import Path

from colbert_pyserini.errors import InputError
from colbert_pyserini.importing.plaid import make_import_error, read_json
from colbert_pyserini.records import Passage

log = logging.getLogger(__name__)


def read_passages(directory: Path) -> list[Passage]:
    """Return the passages in pid order. Those of a document that was split get the ids `docid#0`, `docid#1`, etc."""
    texts_path, ids_path = directory / "collection.json", directory / "pid_docid_map.json"
    if not texts_path.is_file() or not ids_path.is_file():
        raise InputError(f"{directory} contains no ids and text. Pass the collection that it was built from (--input).")
    texts, docids_by_pid = read_json(texts_path, list[str]), read_json(ids_path, dict[int, str | int])
    if len(texts) != len(docids_by_pid):
        reason = f"it has {len(texts):,} texts, and {ids_path.name} has {len(docids_by_pid):,} ids"
        raise make_import_error(texts_path, reason)
    passage_counts, next_suffixes = Counter(map(str, docids_by_pid.values())), Counter[str]()
    passages = []
    for pid, text in zip(sorted(docids_by_pid), texts, strict=True):  # A deletion leaves gaps only in the pids.
        docid = str(docids_by_pid[pid])
        passage_id = f"{docid}#{next_suffixes[docid]}" if passage_counts[docid] > 1 else docid
        passages.append(Passage(passage_id, text, origin=f"{ids_path}, passage {pid}"))
        next_suffixes[docid] += 1
    if len(passage_counts) < len(passages):
        log.info("Passages that share an id become id#0, id#1 and so on. `search --max-passage` ranks their documents.")
    return passages
