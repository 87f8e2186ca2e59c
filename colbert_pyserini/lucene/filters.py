"""Evaluating filters. Lucene finds the documents of each condition, and their bit sets are combined in NumPy."""

import functools
import operator
from collections.abc import Iterable

from colbert_pyserini.errors import InputError
from colbert_pyserini.lucene import handles
from colbert_pyserini.lucene.bitsets import BitSetLayout, DocumentBitSet, Words
from colbert_pyserini.lucene.index_reader import get_terms, iter_terms
from colbert_pyserini.lucene.jvm import JavaObject, attach_thread, cast, load_java_class, load_lucene_class, lock_jvm
from colbert_pyserini.metadata import encoding
from colbert_pyserini.metadata.encoding import KEY_TYPES, POINT_BYTES, POINT_TYPES, KeyType
from colbert_pyserini.metadata.value_types import MetadataType
from colbert_pyserini.metadata.where import AllOf, AnyOf, Between, Condition, Exists, Not, OneOf, format_value

MAX_LISTED_FIELDS = 1_000
_TYPE_LABELS = {
    "text": "text",
    "number": "numbers",
    "boolean": "booleans",
    "date": "dates",
    "container": "lists or mappings",
}


class FilterEvaluator:
    """Finds the live documents of one commit by docid or by metadata."""

    def __init__(self, reader: JavaObject, layout: BitSetLayout) -> None:
        self._reader, self._layout = reader, layout
        self._key_types: dict[str, list[KeyType]] = {}
        with lock_jvm():
            self._searcher = load_lucene_class("search.IndexSearcher")(reader)
            self._searcher.setQueryCache(None)

    def match_condition(self, condition: Condition) -> DocumentBitSet:
        """Return the documents that satisfy `condition`."""
        with attach_thread():
            return DocumentBitSet(self._layout, self._evaluate(condition)) & self._layout.live_docs

    def match_docids(self, docids: Iterable[str]) -> DocumentBitSet:
        """Return the documents that have one of `docids`."""
        with attach_thread():
            query = _build_terms_query("id", [docid.encode(errors="surrogatepass") for docid in docids])
            return DocumentBitSet(self._layout, self._run_query(query)) & self._layout.live_docs

    def find_doc_number(self, docid: str) -> int | None:
        """Return the number of the first document with `docid`, or None."""
        with lock_jvm():
            query = load_lucene_class("search.TermQuery")(load_lucene_class("index.Term")("id", docid))
            hits = self._searcher.search(query, 1).scoreDocs
            return hits[0].doc if hits else None

    def list_fields(self) -> list[str]:
        """Return the sorted names of up to `MAX_LISTED_FIELDS` metadata fields."""
        with lock_jvm():
            terms = get_terms(self._reader, encoding.NAMES_FIELD)
            keys = iter_terms(terms.iterator(), MAX_LISTED_FIELDS) if terms else ()
            names = {encoding.decode_name_key(key.bytes.tostring()[key.offset :][: key.length]) for key in keys}
        return sorted(filter(self._get_key_types, names))

    def get_value_types(self, field: str) -> list[MetadataType]:
        """Return the types of the scalar values in `field`."""
        return [key_type for key_type in self._get_key_types(field) if key_type != "container"]

    def _get_key_types(self, field: str) -> list[KeyType]:
        """Return the types in `field`. Deleted documents are ignored, so compaction does not change the result."""
        if field not in self._key_types:
            with attach_thread():
                live_words = self._layout.live_docs.words
                key_types = [
                    key_type
                    for key_type in KEY_TYPES
                    if (self._run_query(_build_exists_query(field, [key_type])) & live_words).any()
                ]
            if not key_types:
                return []  # Not cached, since users may send any number of unknown names.
            self._key_types[field] = key_types
        return self._key_types[field]

    def _evaluate(self, condition: Condition, is_negated: bool = False) -> Words:
        match condition:
            case AllOf(operands):
                return functools.reduce(operator.and_, (self._evaluate(operand, is_negated) for operand in operands))
            case AnyOf(operands):
                return functools.reduce(operator.or_, (self._evaluate(operand, is_negated) for operand in operands))
            case Not(operand):
                return ~self._evaluate(operand, not is_negated)
        self._validate(condition, is_negated)
        key_types = self._get_key_types(condition.field)
        match condition:
            case Exists(field):
                return self._run_query(_build_exists_query(field, key_types))
            case Between():
                return self._run_query(_build_range_query(condition))
        words = self._run_query(_build_set_query(condition))
        if condition.text_keys and "text" in key_types:
            words |= self._run_query(_build_terms_query(encoding.TERMS_FIELD, list(condition.text_keys)))
        return words

    def _validate(self, condition: Exists | OneOf | Between, is_negated: bool) -> None:
        """Raise InputError if the field is unknown, or if its type would make `condition` silently ineffective."""
        field, key_types = condition.field, self._get_key_types(condition.field)
        if not key_types:
            names = ", ".join(name[:60] for name in self.list_fields()[:30])
            hint = f"The fields are {names}." if names else "This index has no metadata: build it from records that do."
            raise InputError(f"No passage has the field {format_value(field)}. {hint}")
        value_types = self.get_value_types(field)
        match condition:
            case OneOf() | Between() if len(value_types) > 1 and (is_negated or isinstance(condition, Between)):
                problem = (
                    "$ne, $nin or a range would miss some of its values. "
                    f"Convert it to one type: run `sync` with --metadata-types {field:.60}=TYPE."
                )
            case OneOf(text_keys=text_keys) if text_keys and "text" in key_types:
                return
            case OneOf(_, key_type, keys) if is_negated and keys and value_types and key_type not in key_types:
                problem = f"excluding {_TYPE_LABELS[key_type]} would exclude nothing. Pass a value of the field's type."
            case Between(_, key_type) if key_type not in key_types:
                hint = " Text is a date only in year-month-day order, as in 2024-05-31." if key_type == "date" else ""
                problem = f"{_TYPE_LABELS[key_type]} cannot bound it.{hint}"
            case _:
                return
        labels = " and ".join(_TYPE_LABELS[key_type] for key_type in key_types)
        raise InputError(f"The field {format_value(field)} contains {labels}, so {problem}")

    def _run_query(self, query: JavaObject) -> Words:
        query = handles.run(handles.get_handle("Query IndexSearcher.rewrite(Query)"), self._searcher, query)
        with lock_jvm():
            weight = self._searcher.createWeight(query, load_lucene_class("search.ScoreMode").COMPLETE_NO_SCORES, 1.0)
        return self._layout.collect_matches(weight)


def _build_exists_query(field: str, key_types: list[KeyType]) -> JavaObject:
    keys = [encoding.encode_name_key(field, key_type) for key_type in key_types]
    return _build_terms_query(encoding.NAMES_FIELD, keys)


def _build_set_query(condition: OneOf) -> JavaObject:
    if condition.key_type not in POINT_TYPES:
        return _build_terms_query(encoding.TERMS_FIELD, list(condition.keys))
    with lock_jvm():
        point_class = load_lucene_class("document.BinaryPoint")
        return point_class.newSetQuery(encoding.POINTS_FIELD, *condition.keys, pass_by_reference=False)


def _build_terms_query(lucene_field: str, keys: list[bytes]) -> JavaObject:
    with lock_jvm():
        terms = cast(load_java_class("java.util.ArrayList")(), "java.util.Collection")
        handles.run(_build_terms_reader(), handles.to_buffer(handles.pack_list(keys)), terms)
        # Lucene's default rewrite merges the postings one document at a time. This one fills a bit set.
        rewrite_method = load_lucene_class("search.MultiTermQuery").CONSTANT_SCORE_REWRITE
        rewrite_method = cast(rewrite_method, "org.apache.lucene.search.MultiTermQuery$RewriteMethod")
        return load_lucene_class("search.TermInSetQuery")(rewrite_method, lucene_field, terms)


@functools.cache
def _build_terms_reader() -> handles.Handle:
    """Return the program (buffer, terms) that adds each item of a packed list to `terms`."""
    return handles.make_list_reader(2, lambda term, terms: handles.call("boolean List.add(Object)", terms, term))


def _build_range_query(condition: Between) -> JavaObject:
    with lock_jvm():
        if condition.key_type not in POINT_TYPES:
            start, stop = (load_lucene_class("util.BytesRef")(key) for key in (condition.start, condition.stop))
            return load_lucene_class("search.TermRangeQuery")(encoding.TERMS_FIELD, start, stop, True, False)
        lowest, highest = _round_up_to_point(condition.start), _round_up_to_point(condition.stop) - 1
        bounds = (bound.to_bytes(POINT_BYTES) for bound in (lowest, highest))
        point_class = load_lucene_class("document.BinaryPoint")
        return point_class.newRangeQuery(encoding.POINTS_FIELD, *bounds, pass_by_reference=False)


def _round_up_to_point(key: bytes) -> int:
    """Return the lowest point that does not sort before `key`, which may be shorter or longer than a point."""
    return int.from_bytes(key[:POINT_BYTES].ljust(POINT_BYTES, b"\0")) + (len(key) > POINT_BYTES)
