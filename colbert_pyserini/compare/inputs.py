"""Loading of runs and judgments from files or from in-memory search results."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from colbert_pyserini.errors import InputError
from colbert_pyserini.records import Hit, ensure_list
from colbert_pyserini.trec import provenance
from colbert_pyserini.trec.qrels import Qrels, read_qrels
from colbert_pyserini.trec.runs import Run, read_run
from colbert_pyserini.utils.files import PathLike

type RunSource = PathLike | Mapping[str, Sequence[Hit]]
type RunSources = PathLike | Sequence[PathLike] | Mapping[str, RunSource]


def resolve_run_names(runs: RunSources) -> dict[str, RunSource]:
    """Return the runs by name. A file's name is the shortest suffix of its path that is unique."""
    if isinstance(runs, Mapping):
        named = dict(runs)
    else:
        items = [runs] if isinstance(runs, str | os.PathLike) else ensure_list(runs, "runs")
        if not all(isinstance(run, str | os.PathLike) for run in items):
            raise InputError("runs must be a list of files, or a mapping of names to files or search results.")
        paths = list(map(Path, items))
        paths = [
            path for path in paths if not path.name.endswith(provenance.PROVENANCE_SUFFIX)
        ]  # `runs/*` matches these too.
        named, name_counts = {}, Counter[str]()
        for path in paths:
            name = _find_unique_suffix(path.absolute(), {other.absolute() for other in paths})
            name_counts[name] += 1
            named[name if name_counts[name] == 1 else f"{name} ({name_counts[name]})"] = path
    if not named:
        raise InputError("runs is empty; expected at least one run.")
    return named


def load_run(source: RunSource) -> Run:
    """Return the run in a file or in search results."""
    return Run.from_hits(source) if isinstance(source, Mapping) else read_run(source)


def load_record(source: RunSource) -> provenance.Provenance | None:
    """Return the provenance record of a run file, or None if there is none."""
    return None if isinstance(source, Mapping) else provenance.read_provenance(source)


def load_qrels(source: PathLike | Mapping[str, Mapping[str, int]]) -> Qrels:
    """Return the judgments in a file or a mapping, with string ids and integer grades."""
    if not isinstance(source, Mapping):
        return read_qrels(source)
    try:
        qrels = {
            str(qid): {str(docid): int(grade) for docid, grade in judged.items()}
            for qid, judged in source.items()
            if judged
        }
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"qrels must map query ids to mappings of docids to integer grades ({error}).") from None
    if not qrels:
        raise InputError("The judgments are empty.")
    return qrels


def _find_unique_suffix(path: Path, all_paths: set[Path]) -> str:
    for length in range(1, len(path.parts)):
        if sum(other.parts[-length:] == path.parts[-length:] for other in all_paths) == 1:
            return "/".join(path.parts[-length:])
    return str(path)
