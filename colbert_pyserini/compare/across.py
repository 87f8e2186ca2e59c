"""Comparison of the same systems on several collections."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from colbert_pyserini.compare.comparison import Comparison, compare_runs
from colbert_pyserini.compare.inputs import resolve_run_names
from colbert_pyserini.compare.measures import parse_measures
from colbert_pyserini.compare.significance import Statistics
from colbert_pyserini.compare.tables import collect_notes
from colbert_pyserini.errors import InputError
from colbert_pyserini.records import ensure_list
from colbert_pyserini.utils.files import PathLike, to_absolute_path

type Comparisons = Mapping[str, Comparison]
"""Comparisons by collection name."""

PLACEHOLDER = "{}"
_COLLECTION = re.compile(r"(?:(?P<heading>[^=:]+)=)?(?P<name>[^=:]+)(?::(?P<level>\d+))?(?::(?P<measures>[A-Za-z].*))?")


def compare_across(
    qrels: PathLike,
    runs: Sequence[PathLike] | Mapping[str, PathLike],
    collections: str | Sequence[str],
    *,
    measures: str | Sequence[str] | None = None,
    relevance_level: int = 1,
    baseline: PathLike | None = None,
    topics: PathLike | None = None,
    statistics: Statistics | None = None,
    allow_missing: bool = False,
) -> dict[str, Comparison]:
    """Call `compare_runs` on each collection, substituting its name for `{}` in the paths.

    Args:
        qrels: The path pattern of the judgments.
        runs: The path pattern of each system's runs, as a list or by system name.
        collections: Specifications of the form `[heading=]name[:relevance level][:measure]...`, such as `scifact`,
            `DL19=dl19:2` or `dev:RR@10`, as a list or separated by commas.
        measures: The measures of collections that specify none. Defaults to nDCG@10.
        relevance_level: The relevance level of collections that specify none.
        baseline: The baseline's name or path pattern. Defaults to the first system.
        topics: The path pattern of the topics.
        statistics: The settings of the significance tests.
        allow_missing: Whether a system other than the baseline may have no run on some collections.

    Returns:
        The comparison on each collection, by heading.

    Raises:
        InputError: A specification is invalid, a pattern has no `{}`, or `compare_runs` rejects a file.
    """
    systems = dict(runs) if isinstance(runs, Mapping) else derive_system_names(ensure_list(runs, "runs"))
    if not systems or not all(isinstance(path, str | os.PathLike) for path in (qrels, *systems.values())):
        raise InputError("qrels and each of runs must be a path with {} in place of the collection name.")
    baseline_names = (name for name, path in systems.items() if baseline and Path(path) == Path(baseline))
    baseline = next(baseline_names, baseline) or next(iter(systems))
    specs = _parse_collections(collections)

    def fill_pattern(pattern: PathLike, name: str) -> Path:
        if PLACEHOLDER not in os.fspath(pattern) and len(specs) > 1:
            raise InputError(
                f"{pattern} must have {PLACEHOLDER} in place of the collection name, as in 'runs/{{}}/bm25.trec'."
            )
        return Path(os.fspath(pattern).replace(PLACEHOLDER, name))

    paths = {name: {system: fill_pattern(run, name) for system, run in systems.items()} for name, *_ in specs.values()}
    if allow_missing:
        paths = {
            name: {
                system: path
                for system, path in run_paths.items()
                if system == baseline or to_absolute_path(path).exists()
            }
            for name, run_paths in paths.items()
        }
        for system, pattern in systems.items():
            if not any(system in run_paths for run_paths in paths.values()):
                raise InputError(f"{pattern} matches no file on any collection. Check its spelling.")
    return {
        heading: compare_runs(
            fill_pattern(qrels, name),
            paths[name],
            measures=spec_measures or measures or "nDCG@10",
            relevance_level=int(level or relevance_level),
            baseline=baseline,
            topics=topics and fill_pattern(topics, name),
            statistics=statistics,
        )
        for heading, (name, level, spec_measures) in specs.items()
    }


def _parse_collections(collections: str | Sequence[str]) -> dict[str, tuple[str, str | None, str]]:
    """Return the name, relevance level and measures of each collection specification, by heading."""
    text = collections if isinstance(collections, str) else ",".join(map(str, ensure_list(collections, "collections")))
    specs = {}
    for spec in re.split(r",(?![^()]*\))", text):
        parts = _COLLECTION.fullmatch(spec.strip())
        if not parts or (heading := (parts["heading"] or parts["name"]).strip()) in specs:
            raise InputError(
                f"collections has the invalid or duplicate entry {spec!r}. List each name once, with an optional "
                "heading, relevance level and measures, as in DL19=dl19:2:nDCG@10:AP."
            )
        specs[heading] = parts["name"].strip(), parts["level"], re.sub(r":(?![^()]*\))", " ", parts["measures"] or "")
    return specs


def derive_system_names(patterns: Sequence[PathLike]) -> dict[str, PathLike]:
    """Name each path pattern by what remains without `{}` and the extension, or in full if those names collide."""
    stems = [
        re.sub(r"\{\}([._-](?!(trec|txt|tsv|run|gz)\b))?|(\.(trec|txt|tsv|run|gz))+$", "", str(pattern))
        for pattern in patterns
    ]
    names = [name.strip("._-") for name in resolve_run_names([path.rstrip("/._-") or "run" for path in stems])]
    return dict(zip(names if len(set(names)) == len(patterns) else map(str, patterns), patterns, strict=True))


def check_compatible(comparisons: Comparisons) -> None:
    """Raise `InputError` unless all comparisons have judgments, and the same baseline and statistics."""
    if not comparisons or not all(
        isinstance(comparison, Comparison) and comparison.qrels for comparison in comparisons.values()
    ):
        raise InputError("comparison must map each collection name to a result of compare_runs that has judgments.")
    (first_name, first), *others = comparisons.items()
    for name, other in others:
        for aspect in ("baseline", "statistics"):
            if getattr(other, aspect) != getattr(first, aspect):
                raise InputError(f"{name} and {first_name} differ in their {aspect}. It must be the same in one table.")


def list_systems(comparisons: Comparisons) -> list[str]:
    """Return the names of all systems, in the order of the comparison with the most runs."""
    by_run_count = sorted(comparisons.values(), key=lambda comparison: -len(comparison.runs))
    return list(dict.fromkeys(system for comparison in by_run_count for system in comparison.runs))


def get_measure_labels(comparisons: Comparisons) -> dict[str, dict[str, str]]:
    """Return each collection's measure labels, keyed by a name that omits the collection's relevance level."""
    labels_by_key = {
        name: {_remove_level(label, comparison.relevance_level): label for label in comparison.requested_measures}
        for name, comparison in comparisons.items()
    }
    aliases = {key: label for labels in labels_by_key.values() for key, label in labels.items() if "rel=" not in label}
    return {name: {aliases.get(key, key): labels[key] for key in labels} for name, labels in labels_by_key.items()}


def _remove_level(label: str, level: int) -> str:
    [measure] = parse_measures(label).values()
    return str(type(measure)(**{key: value for key, value in measure.params.items() if (key, value) != ("rel", level)}))


def compute_means(comparisons: Comparisons) -> dict[str, dict[str, float]]:
    """Return the unweighted mean over collections, by measure and system, for those that every collection has."""
    labels = get_measure_labels(comparisons)
    common_systems = set.intersection(*(set(comparison.runs) for comparison in comparisons.values()))
    systems = [system for system in list_systems(comparisons) if system in common_systems]
    return {
        measure: {
            system: fmean(comparison.means[system][labels[name][measure]] for name, comparison in comparisons.items())
            for system in systems
        }
        for measure in next(iter(labels.values()))
        if all(measure in collection_labels for collection_labels in labels.values())
    }


def collect_notes_across(comparisons: Comparisons) -> list[str]:
    """Return the notes of every comparison, prefixed with the collection name."""
    messages, systems = [], list_systems(comparisons)
    for name, comparison in comparisons.items():
        missing_runs = [f"{system} has no run, and so no mean." for system in systems if system not in comparison.runs]
        messages += [f"{name}: {note}" for note in missing_runs + collect_notes(comparison)]
    return messages
