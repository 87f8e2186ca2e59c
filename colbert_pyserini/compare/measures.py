"""Parsing of measure names, and the default measures for a set of judgments."""

import ast
import re
from collections.abc import Sequence
from statistics import fmean

import ir_measures
from ir_measures import Measure

from colbert_pyserini.errors import InputError
from colbert_pyserini.records import ensure_list
from colbert_pyserini.trec.qrels import MAX_GRADE, Qrels

JUDGED = "Judged@10"
MAX_CUTOFF = 10_000_000
_EXAMPLES = "Use ir_measures names, such as nDCG@10, AP, RR(rel=2)@10, P@5, R@1000, Rprec or Bpref."
# The other providers need judgments by subtopic, or leave some queries without a score.
_PROVIDERS = ("pytrec_eval", "judged", "msmarco", "compat", "gdeval", "cwl_eval")
_MEASURES = {name.lower(): measure for name, measure in ir_measures.measures.registry.items()}


def get_default_measures(qrels: Qrels) -> list[str]:
    """Return the measures that suit the grades in `qrels`. The first is the customary one for such a collection."""
    grades = [[grade for grade in judged.values() if grade > 0] for judged in qrels.values()]
    if len({grade for positive in grades for grade in positive}) > 1:
        return ["nDCG@10", "AP", "RR@10", "R@1000"]
    if fmean(map(len, grades)) < 2:
        return ["RR@10", "nDCG@10", "R@100", "R@1000"]
    return ["AP", "nDCG@10", "P@10", "R@1000"]


def parse_measures(names: str | Sequence[str], relevance_level: int = 1) -> dict[str, Measure]:
    """Return the measures by label: the name as typed, or with `rel=` where `relevance_level` changes its meaning."""
    if relevance_level < 1:
        raise InputError(f"relevance_level must be 1 or more, got {relevance_level}.")
    measures = {}
    for text in [names] if isinstance(names, str) else map(str, ensure_list(names, "measures")):
        for name in re.findall(r"(?:\([^()]*\)|[^,\s])+", text):
            measure = _parse_supported_measure(name)
            if relevance_level != 1 and "rel" in measure.SUPPORTED_PARAMS and "rel" not in measure.params:
                measure = measure(rel=relevance_level)
                name = str(measure)
            measures[name] = measure
    if not measures:
        raise InputError(f"measures is empty. {_EXAMPLES}")
    return measures


def _parse_supported_measure(name: str) -> Measure:
    try:
        measure = _parse_measure(name)
        providers = (ir_measures.providers.registry[provider] for provider in _PROVIDERS)
        supported = any(provider.supports(measure) and provider.is_available() for provider in providers)
    except AssertionError, KeyError, SyntaxError, TypeError, ValueError:
        raise InputError(f"Cannot parse the measure {name!r}. {_EXAMPLES}") from None
    if not supported or isinstance(measure.aggregator(), ir_measures.SumAgg):
        raise InputError(f"The installed ir_measures cannot compute {name} as a per-query score. {_EXAMPLES}")
    if not all(1 <= measure.params.get(key, 1) <= MAX_CUTOFF for key in ("cutoff", "rel")):
        raise InputError(f"The cutoff and the level in {name} must be from 1 to {MAX_CUTOFF:,}.")
    if not all(isinstance(gain, int) and 0 <= gain <= MAX_GRADE for gain in measure.params.get("gains", {}).values()):
        raise InputError(f"The gains in {name} must be integers from 0 to {MAX_GRADE:,}.")
    return measure


def _parse_measure(name: str) -> Measure:
    """Replace `ir_measures.parse_measure`, which is case-sensitive and uses `ast` classes that Python 3.14 removed."""
    parts = re.fullmatch(r"(\w+)(\(.*\))?(?:@(.+))?", name)
    if not parts or parts[1].lower() not in _MEASURES:
        [measure] = ir_measures.parse_trec_measure(name)  # Such as ndcg_cut.10 or recip_rank.
        return measure
    call = ast.parse("measure" + (parts[2] or "()"), mode="eval").body
    if not isinstance(call, ast.Call) or call.args:
        raise ValueError(name)
    measure = _MEASURES[parts[1].lower()](**{str(word.arg): ast.literal_eval(word.value) for word in call.keywords})
    return measure @ ast.literal_eval(parts[3]) if parts[3] else measure
