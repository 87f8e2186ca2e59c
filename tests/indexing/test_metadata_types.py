import json
import shutil
from pathlib import Path
from unittest.mock import patch

import lifecycle
import pytest
from msgspec.structs import replace

from colbert_pyserini import BM25Searcher, add_passages, build_index, delete_passages, index_info, sync_index
from colbert_pyserini.errors import InputError
from colbert_pyserini.indexing.metadata_types import MetadataTypeChecker
from colbert_pyserini.store.manifest import read_manifest, write_manifest


@pytest.fixture
def index(tmp_path):
    return tmp_path / "index"


def make_records(*values):
    return [{"id": str(number), "text": "sky", "field": value} for number, value in enumerate(values)]


def write_documents(directory, *values):
    directory.mkdir()
    for number, value in enumerate(values):
        (directory / f"{number}.md").write_text(f"---\nfield: {value}\n---\nsky")
    return directory


def find_rows(index, condition):
    with BM25Searcher(index) as searcher:
        return sorted(int(hit.docid[0]) for hit in searcher.search("sky", where={"field": condition}))


@pytest.mark.parametrize(
    "values",
    [("true", "yes"), ("7", "007"), ("2024-03-05", "1/2/2024"), ("'2024-03-05'", "soon"), ("[1]", "[2, a]")],
)
def test_build_rejects_a_value_of_another_type_and_names_its_file(tmp_path, index, tiny_encoder, values):
    with pytest.raises(InputError, match=r"1\.md: the metadata field 'field' .*0\.md.* --metadata-types field=TYPE"):
        build_index(write_documents(tmp_path / "docs", *values), index, encoder=tiny_encoder)
    assert not index.exists()


@pytest.mark.parametrize(
    ("declared_type", "values", "condition", "expected_rows"),
    [
        ("boolean", ("true", "yes", "no", "'True'", "0"), {"$ne": True}, [2, 4]),
        ("text", ("007", "7", "'7'"), "7", [1, 2]),
        ("text", ("1.10", "1.1", "1.1.1"), "1.10", [0]),
        ("text", ("2024-05-01", "2024/05/01", "true"), {"$nin": ["2024-05-01", "true"]}, [1]),
        ("number", ("'12'", "3"), {"$gt": 5}, [0]),
        (
            "date",
            ("2024-03-05", "2024-04-01 10:00:00 +0100", "2024/4/1", "2023-12-31"),
            {"$gte": "2024-01-01"},
            [0, 1, 2],
        ),
    ],
)
def test_declared_type_converts_values(tmp_path, index, tiny_encoder, declared_type, values, condition, expected_rows):
    documents = write_documents(tmp_path / "docs", *values)
    info = build_index(documents, index, encoder=tiny_encoder, metadata_types={"field": declared_type})
    assert info.metadata_types == {"field": declared_type, "path": "text"}
    assert find_rows(index, condition) == expected_rows
    assert sync_index(index, documents) == info


@pytest.mark.parametrize(("declared_type", "value"), [("number", "007"), ("boolean", "maybe"), ("date", "1/2/2024")])
def test_declared_type_rejects_an_unconvertible_value(index, tiny_encoder, declared_type, value):
    with pytest.raises(InputError, match=f"passage 1: .*'field' is '{value}'.* is {declared_type}"):
        build_index(make_records(value), index, encoder=tiny_encoder, metadata_types={"field": declared_type})


def test_inference_allows_empty_text_among_numbers_and_a_few_dates_among_text(index, tiny_encoder):
    build_index(make_records(2024, "", 9.5), index, encoder=tiny_encoder)
    assert (find_rows(index, {"$gt": 1}), find_rows(index, {"$exists": False})) == ([0, 2], [1])
    build_index(make_records("2024-05-01", "a", "b"), index, encoder=tiny_encoder, overwrite=True)
    assert (find_rows(index, {"$ne": "2024-05-01"}), find_rows(index, {"$lt": "b"})) == ([1, 2], [0, 1])
    with pytest.raises(InputError, match=r"'field' contains text.*year-month-day"):
        find_rows(index, {"$gte": "2024-01-01"})


def test_field_type_changes_only_by_declaration(tmp_path, index, cli, tiny_encoder, encoded_texts):
    (table := tmp_path / "c.csv").write_text("id,text,field\n0,sky,1001\n1,sky,0042\n")
    before = build_index(make_records(1001), index, encoder=tiny_encoder)
    for change in (sync_index, add_passages):
        with pytest.raises(InputError, match=r"c\.csv, line 3: .*'field' is '0042'.* is number"):
            change(index, table)
    with pytest.raises(InputError, match="pass --metadata-types to `sync`"):
        add_passages(index, table, metadata_types={"field": "text"})
    assert index_info(index) == before and lifecycle.list_orphan_files(index) == []
    cli("sync", "--index", index, "--input", table, "--metadata-types", "field=text")
    assert len(encoded_texts) == 2 and "field=text" in cli("info", "--index", index)
    table.write_text("id,text,field\n2,sky,1001\n")
    add_passages(index, table, encoder=tiny_encoder)
    assert (find_rows(index, "1001"), find_rows(index, "0042")) == ([0, 2], [1])


def test_field_type_persists_after_its_last_passage_is_deleted(index, tiny_encoder):
    build_index(make_records(True, None), index, encoder=tiny_encoder)
    delete_passages(index, ["0"])
    with pytest.raises(InputError, match="is boolean"):
        add_passages(index, make_records("yes"))


@pytest.mark.parametrize("declaration", ["field", "field=integer", "field=text,field=number"])
def test_cli_rejects_an_invalid_declaration(index, cli, declaration):
    with pytest.raises(SystemExit, match=r"metadata.types"):
        cli("index", "--index", index, "--input", "c.csv", "--metadata-types", declaration)


def test_mixed_field_of_format_2_supports_only_equality_until_synced(index, tiny_encoder):
    records = make_records(True, "yes", False)
    with patch.object(MetadataTypeChecker, "check_passages", lambda _, passages: passages):
        build_index(records, index, encoder=tiny_encoder)
    write_manifest(index, replace(read_manifest(index), format_version=2, metadata_types={}))
    assert add_passages(index, records[2:], encoder=tiny_encoder).metadata_types == {"field": "mixed"}
    assert find_rows(index, True) == [0]
    with pytest.raises(InputError, match="'field' contains text and booleans"):
        find_rows(index, {"$ne": True})
    sync_index(index, records, metadata_types={"field": "boolean"})
    assert find_rows(index, {"$ne": True}) == [2]


def test_format_2_index_keeps_and_records_its_types(index):
    shutil.copytree(Path(__file__).parents[1] / "formats" / "2", index)
    with pytest.raises(InputError, match=r"'year' is 'soon'.* is number"):
        add_passages(index, [{"id": "new", "text": "sky", "year": "soon"}])
    delete_passages(index, ["é1"])
    manifest = json.loads((index / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["metadata_types"]) == (3, {"year": "number"})


@pytest.mark.parametrize("values", [(False, {"value": True}), ({"value": False}, True), (False, [{"value": True}])])
def test_field_cannot_mix_objects_and_single_values(index, tiny_encoder, values):
    records = make_records(*values)
    with pytest.raises(InputError, match="the metadata field 'field' is an object"):
        build_index(records, index, encoder=tiny_encoder)
    build_index(records[:1], index, encoder=tiny_encoder)
    with pytest.raises(InputError, match=r"passage 1: the metadata field 'field' is .*an object"):
        add_passages(index, records[1:], encoder=tiny_encoder)
    with BM25Searcher(index) as searcher:
        assert searcher.num_docs == 1
