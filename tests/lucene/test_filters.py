import math
import operator
import random
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colbert_pyserini.config import BM25Settings
from colbert_pyserini.errors import InputError, MissingPassageError
from colbert_pyserini.lucene import LuceneIndex, update_index
from colbert_pyserini.metadata.encoding import encode_metadata
from colbert_pyserini.metadata.where import parse_where
from colbert_pyserini.records import Passage

LONG = "x" * 40_000
TEXTS = ["", "acme", "Acme", "acme OR *", "acme\0", "id:*", "é", "😀", "\uffff", "1", "true", "2024-13-45", "x", "xy"]
NUMBERS = [0, -0.0, 1, 1.0, -1, 0.5, -0.5, 2024, 2**53, 2**53 + 1, 2**64 - 1, 2**64, -(2**63) + 1, 1e300, -1e300]
DAY = datetime(2024, 5, 1, tzinfo=UTC)
DATE_TEXTS = {"2024-05-01": DAY, "2024-05-01T02:00:00+02:00": DAY, "2024-05-01 00:00:01Z": DAY + timedelta(seconds=1)}
DATES = [*DATE_TEXTS, DAY, DAY.date(), date(1, 1, 1), datetime(2024, 5, 1), datetime(9999, 12, 31, 0, 0, 0, 1)]
VALUES = [*TEXTS, *NUMBERS, *DATES, True, False, LONG + "a", LONG + "b"]
FIELDS = ["id", "contents", "colbert.terms", "tags", "a:b *", "author.name", LONG[:2000]]
TYPED_FIELDS = {"texts": TEXTS, "numbers": NUMBERS, "dates": DATES, "booleans": [True, False]}
"""These have one type each. FIELDS have several, as indexes of format 2 may, so they support no negation or range."""
COMPARISONS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def to_comparable(value):
    value = DATE_TEXTS.get(value, value) if isinstance(value, str) else value
    if isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
        return "date", moment.replace(tzinfo=moment.tzinfo or UTC)
    return {str: "text", bool: "boolean"}.get(type(value), "number"), value


def matches_where(record, where):
    """The reference implementation of `where`."""
    return all(matches_entry(record, name, condition) for name, condition in where.items())


def matches_entry(record, name, condition):
    if name in ("$and", "$or"):
        return (all if name == "$and" else any)(matches_where(record, part) for part in condition)
    stored = record.get("author", {}).get("name") if name == "author.name" else record.get(name)
    values = [to_comparable(item) for item in (stored if isinstance(stored, list) else [stored]) if item is not None]
    condition = condition if isinstance(condition, dict) else {"$eq": condition}
    bounds = [
        (COMPARISONS[operator_name], *to_comparable(bound))
        for operator_name, bound in condition.items()
        if operator_name in COMPARISONS
    ]
    if bounds:
        return any(
            all(value_type == bound_type and test(value, bound) for test, bound_type, bound in bounds)
            for value_type, value in values
        )
    [(operator_name, operand)] = condition.items()
    if operator_name == "$exists":
        return operand == (stored is not None)
    operands = operand if operator_name in ("$in", "$nin") else [operand]
    return any(to_comparable(item) in values for item in operands) == (operator_name in ("$eq", "$in"))


@pytest.fixture(scope="module")
def metadata_index(tmp_path_factory, corpus):
    """An index of three segments with some passages deleted, and the metadata of the rest."""
    rng, path = random.Random(3), tmp_path_factory.mktemp("metadata")

    def draw_value(name):
        choices = TYPED_FIELDS.get(name, VALUES)
        return rng.choice(choices) if rng.random() < 0.7 else rng.choices(choices, k=rng.randint(0, 3))

    passages = [Passage(passage.docid, passage.text) for passage in corpus[:300]]
    for passage in passages[70:]:
        passage.metadata = {name: draw_value(name) for name in rng.sample([*FIELDS, *TYPED_FIELDS], rng.randint(0, 11))}
        if "author.name" in passage.metadata:
            passage.metadata["author"] = {"name": passage.metadata.pop("author.name")}
    generation = update_index(path, None, add=passages[:70])
    generation = update_index(path, generation, add=[*passages[70:198], Passage("gone", "", metadata={"gone": 1})])
    update_index(
        path, generation, add=passages[198:], delete=["gone", *(passage.docid for passage in passages[5:198:20])]
    )
    del passages[5:198:20]
    with LuceneIndex(path) as index:
        yield index, {passage.docid: passage.metadata or {} for passage in passages}


def sample_by_index(choices):
    """Hypothesis would print all the long texts that are passed to `sampled_from`."""
    return st.integers(0, len(choices) - 1).map(lambda index: choices[index])


values = sample_by_index(VALUES)
conditions = st.one_of(
    values,
    st.fixed_dictionaries({"$eq": values}),
    st.fixed_dictionaries({"$in": st.lists(values, max_size=8)}),
    st.fixed_dictionaries({"$exists": st.booleans()}),
)


def make_typed_conditions(name):
    operand = st.sampled_from(TYPED_FIELDS[name])
    negations = st.fixed_dictionaries({"$ne": operand}) | st.fixed_dictionaries({"$nin": st.lists(operand, max_size=8)})
    ranges = st.dictionaries(st.sampled_from(list(COMPARISONS)), operand, min_size=1, max_size=3)
    return st.fixed_dictionaries({name: negations if name == "booleans" else negations | ranges})


wheres = st.recursive(
    st.one_of(
        st.dictionaries(sample_by_index([*FIELDS, *TYPED_FIELDS]), conditions, min_size=1, max_size=2),
        *map(make_typed_conditions, TYPED_FIELDS),
    ),
    lambda inner: st.dictionaries(
        st.sampled_from(["$and", "$or"]), st.lists(inner, min_size=1, max_size=3), min_size=1
    ),
    max_leaves=4,
)


@settings(max_examples=150)
@given(wheres)
def test_match_where_equals_the_reference_implementation(metadata_index, where):
    index, records = metadata_index
    doc_filter = index.match_where(where)
    assert index.get_docids(np.flatnonzero(doc_filter.mask)) == [
        docid for docid in records if matches_where(records[docid], where)
    ]
    all_numbers = index.search("ka0 ka1", 300, ordered=True)[0]
    assert index.search("ka0 ka1", 5, doc_filter, ordered=True)[0].tolist() == list(
        all_numbers[doc_filter.mask[all_numbers]][:5]
    )


def test_match_where_equals_the_reference_for_every_value_and_bound(metadata_index):
    index, records = metadata_index
    bounds = [(name, bound) for name in ("texts", "numbers", "dates") for bound in TYPED_FIELDS[name]]
    ranges = [{name: {operator_name: bound}} for operator_name in COMPARISONS for name, bound in bounds]
    for where in (*({"tags": value} for value in VALUES), *ranges):
        actual = index.get_docids(np.flatnonzero(index.match_where(where).mask))
        assert actual == [docid for docid in records if matches_where(records[docid], where)], where


def test_metadata_round_trips_with_its_types(metadata_index):
    index, records = metadata_index
    actual = {passage.docid: passage.metadata or {} for passage in index.iter_passages()}
    assert actual == {docid: index.get_metadata(docid) for docid in records} == records
    assert list(map(encode_metadata, actual.values())) == list(map(encode_metadata, records.values()))
    with pytest.raises(MissingPassageError):
        index.get_metadata("gone")


def test_metadata_preserves_time_zones_and_large_integers(tmp_path):
    evening = datetime(2024, 5, 1, 20, tzinfo=timezone(timedelta(hours=-5)))
    record = {"at": evening, "huge": 10**40 + 1, "like a date": {"date": "2024-05-01"}, "count": np.int32(2)}
    update_index(tmp_path, None, add=[Passage("a", "", metadata=record)])
    index = LuceneIndex(tmp_path)
    assert index.get_metadata("a") == record and index.get_metadata("a")["at"].utcoffset() == evening.utcoffset()
    assert index.match_where({"at": {"$gt": "2024-05-02"}, "huge": {"$gt": 1e39}, "count": Decimal(2)}).mask.all()


def make_nested_where(depth):
    return {"$and": [make_nested_where(depth - 1)]} if depth else {"tags": 1}


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"tenant": "acme"}, "No passage has the field 'tenant'. The fields are .*tags"),
        ({"gone": {"$ne": 1}}, "No passage has the field 'gone'"),
        ({"$or": [{"numbers": {"$ne": 1}}, {"tenant": {"$nin": []}}]}, "No passage has the field"),
        ({"tags": {"$regex": "a"}}, "'.regex', under 'tags', is not an operator"),
        ({"tags": {"$ne": 1, "gt": 2}}, "'gt', under 'tags', is not an operator"),
        ({"author": {"name": "x"}}, "named with a dot"),
        ({"tags": {}}, "not an operator"),
        ({"$not": {"tags": 1}}, "must be field names"),
        ({1: 1}, "must be field names"),
        *((invalid, "one or more") for invalid in ({}, None, "tags:1", [{"tags": 1}], {"$and": []}, {"$or": [{}]})),
        ({"$or": {"tags": 1}}, "takes a list"),
        ({"tags": {"$in": "abc"}}, "takes a list"),
        ({"tags": ["a", "b"]}, "several by .in"),
        *(({"tags": {"$ne": invalid}}, "use .exists") for invalid in (None, math.nan, b"a", "\ud800")),
        ({"tags": {"$exists": "false"}}, "true or false"),
        ({"tags": {"$gt": 1, "$lt": "z"}}, "all numbers"),
        ({"tags": {"$gt": False}}, "all numbers"),
        ({"tags": {"$gt": "x" * 2000}}, "1,024 bytes"),
        ({"author": {"$gt": 1}}, "numbers cannot bound it"),
        *(
            ({"tags": test}, "'tags' contains text and .* one type")
            for test in ({"$ne": 1}, {"$nin": ["a"]}, {"$gt": 1})
        ),
        ({"texts": {"$gte": "1/2/2024"}}, "'texts' is an ambiguous date"),
        ({"tags": 2**70}, "over 64 bits"),
        (make_nested_where(17), "levels deep"),
        ({"$or": [{"tags": 1}] * 257}, "256 times"),
        ({"tags": {"$in": [1] * 100_001}}, "100,000 values"),
    ],
)
def test_match_where_rejects_an_invalid_where(metadata_index, where, message):
    with pytest.raises(InputError, match=message):
        metadata_index[0].match_where(where)


def test_parse_where_distinguishes_true_from_1():
    assert len({parse_where({"tags": value}) for value in (1, 1.0, True, "1")}) == 3


def test_bit_sets_intersect(metadata_index):
    index = metadata_index[0]
    even, tagged = np.arange(index.max_doc) % 2 == 0, index.match_where({"tags": {"$exists": True}})
    assert ((index.prepare_filter(np.flatnonzero(even)) & tagged).mask == (even & tagged.mask)).all()


def test_match_where_raises_for_an_index_without_metadata(index, corpus):
    assert (index.get_metadata(corpus[0].docid), index.list_metadata_fields()) == ({}, [])
    with pytest.raises(InputError, match="has no metadata"):
        index.match_where({"id": {"$exists": False}})


def test_metadata_does_not_change_scores(tmp_path, corpus, queries):
    update_index(tmp_path / "untagged", None, add=corpus)
    tagged = [
        Passage(passage.docid, passage.text, metadata={"contents": "ka0 lo1", "id": "x", "raw": 1})
        for passage in corpus
    ]
    update_index(tmp_path / "tagged", None, add=tagged)
    for bm25 in (BM25Settings(), BM25Settings(rm3=True)):
        without_tags, with_tags = (LuceneIndex(tmp_path / name, None, bm25) for name in ("untagged", "tagged"))
        assert (without_tags.contents_id, with_tags.doc("x")) == (with_tags.contents_id, None)
        for query in queries:
            np.testing.assert_array_equal(without_tags.search(query, 50), with_tags.search(query, 50))
