import datetime
import json
import logging

import lifecycle
import pytest
from lifecycle import INITIAL, LARGE_BATCH, SMALL_BATCH

from colbert_pyserini import add_passages, build_index, compact_index, delete_passages, index_info, lucene, sync_index
from colbert_pyserini.errors import InputError, UnreadableDocumentsError

DAY = datetime.date(2024, 5, 1)
RECORDS = [
    {"id": docid, "text": text, "number": n, "day": DAY, "tags": ["a", str(n)]}
    for n, (docid, text) in enumerate(INITIAL)
]


def read_records(directory):
    with lucene.LuceneIndex(directory / "lucene") as index:
        return {
            passage.docid: {"id": passage.docid, "text": passage.text} | (passage.metadata or {})
            for passage in index.iter_passages()
        }


def index_by_id(records):
    return {record["id"]: record for record in records}


@pytest.fixture
def log_capture(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("colbert_pyserini"), "propagate", True)
    caplog.set_level(logging.INFO, "colbert_pyserini")
    return caplog


@pytest.fixture
def records_index(tmp_path, tiny_encoder, small_chunks):
    build_index(RECORDS, tmp_path / "built", encoder=tiny_encoder)
    return tmp_path / "built"


def test_metadata_survives_resume_add_and_compact(tmp_path, tiny_encoder, small_chunks, encoded_texts, log_capture):
    encoded_texts.interrupt_after = 45
    with pytest.raises(KeyboardInterrupt):
        build_index([record | {"number": 0} for record in RECORDS], tmp_path, encoder=tiny_encoder)
    assert build_index(RECORDS, tmp_path, encoder=tiny_encoder).metadata_fields == ("day", "number", "tags")
    assert (
        len(encoded_texts) == len(RECORDS) and "Storing the metadata fields 'day', 'number', 'tags'" in log_capture.text
    )
    for is_public in (True, False):  # The second differs from the first only in its metadata.
        added = {"id": "d1", "text": "sky", "public": is_public}
        add_passages(tmp_path, [added], encoder=tiny_encoder)
    assert "public" in compact_index(tmp_path).metadata_fields
    assert read_records(tmp_path) == index_by_id([*RECORDS, added])


def test_build_with_other_metadata_is_another_build(records_index, tiny_encoder):
    assert build_index(RECORDS, records_index, encoder=tiny_encoder) == index_info(records_index)
    for records, options in [(INITIAL, {}), (RECORDS, {"metadata_fields": ["day", "number", "tags"]})]:
        with pytest.raises(InputError, match="other passages or settings"):
            build_index(records, records_index, encoder=tiny_encoder, **options)


def test_excluded_fields_are_never_stored(cli, tmp_path, tiny_checkpoint, tiny_encoder):
    def write(*docids):
        records = [{"key": docid, "words": "sky", "year": 2024, "team": "x", "secret": "s"} for docid in docids]
        (tmp_path / "c.jsonl").write_text("\n".join(map(json.dumps, records)))
        return "--index", tmp_path / "index", "--input", tmp_path / "c.jsonl"

    fields = "--id-field", "key", "--text-fields", "words"
    metadata_flags = "--metadata-fields", "year", "--metadata-fields", "team,later"
    assert "are 'team', 'year'." in cli("index", *write("a"), "--encoder", tiny_checkpoint, *fields, *metadata_flags)
    cli("add", *write("b"), *fields)
    assert "contains 3 passages" in cli("sync", *write("a", "b", "c"))
    (tmp_path / "d.jsonl").write_text('{"id": "d", "contents": "sky", "later": 1, "secret": "s"}')
    add_passages(tmp_path / "index", tmp_path / "d.jsonl", encoder=tiny_encoder)
    with lucene.LuceneIndex(tmp_path / "index" / "lucene") as index:
        assert [passage.metadata for passage in index.iter_passages()] == [{"year": 2024, "team": "x"}] * 3 + [
            {"later": 1}
        ]
        assert not any("secret" in passage.raw for passage in index.iter_passages())
    assert json.loads(cli("info", *write()[:2], "--format", "json"))["metadata_fields"] == ["later", "team", "year"]
    cli("index", *write("a"), "--encoder", tiny_checkpoint, *fields, "--metadata-fields", "", "--overwrite")
    assert index_info(tmp_path / "index").metadata_fields == ()


def test_build_without_internal_lucene_warns_that_metadata_is_not_stored(tmp_path, tiny_encoder, log_capture):
    with pytest.raises(InputError, match="bm25=False"):
        build_index(RECORDS[:3], tmp_path, encoder=tiny_encoder, bm25=False, metadata_fields=["day"])
    assert build_index(RECORDS[:3], tmp_path, encoder=tiny_encoder, bm25=False).metadata_fields == ()
    assert "Metadata is not stored ('day', 'number', 'tags')" in log_capture.text


def test_sync_commits_once_and_encodes_only_changed_texts(records_index, tiny_encoder, encoded_texts):
    new_records = [{"id": "d0", "text": "another text"}, {"id": "new", "text": "a new text", "number": -1}]
    records = [*new_records, RECORDS[1] | {"number": 99}, {"id": "d2", "text": INITIAL[2][1]}, *RECORDS[10:]]
    sync_index(records_index, records, encoder=tiny_encoder)
    assert encoded_texts == ["another text", "a new text"] and read_records(records_index) == index_by_id(records)
    assert json.loads((records_index / "manifest.json").read_text())["generation"] == 2
    assert lifecycle.read_state(records_index, tiny_encoder)[1] == {record["id"]: record["text"] for record in records}
    compacted = compact_index(records_index)
    assert (
        sync_index(records_index, records[::-1]) == compacted
        and len(encoded_texts) == 2
        and lifecycle.list_orphan_files(records_index) == []
    )


def test_sync_of_metadata_only_needs_no_encoder(records_index, tmp_path):
    segments, records = (
        lifecycle.read_segment_checksums(records_index),
        [record | {"day": None} for record in RECORDS[:5]] + RECORDS[5:],
    )
    sync_index(records_index, records, encoder=tmp_path / "no checkpoint")
    assert (
        lifecycle.read_segment_checksums(records_index) == segments
        and not read_records(records_index)["d4"].get("day")
        and read_records(records_index)["d5"]["day"] == DAY
    )


def test_sync_detects_additions_and_deletions_without_lucene(tmp_path, tiny_encoder, small_chunks, encoded_texts):
    build_index(INITIAL, tmp_path, encoder=tiny_encoder, bm25=False)
    add_passages(tmp_path, LARGE_BATCH, encoder=tiny_encoder)
    delete_passages(tmp_path, ["d9"])
    encoded_texts.clear()
    assert sync_index(tmp_path, RECORDS, encoder=tiny_encoder, max_deletions=45).passages == len(INITIAL)
    assert encoded_texts == [INITIAL[n][1] for n in (0, 1, 2, 3, 4, 9)]


def test_sync_completes_an_index_built_with_only_run(tmp_path, tiny_encoder):
    (tmp_path / "run").write_text("1 Q0 few0 1 2 x\n")
    build_index(SMALL_BATCH, tmp_path / "index", encoder=tiny_encoder, only_run=tmp_path / "run")
    assert sync_index(tmp_path / "index", SMALL_BATCH[:2], encoder=tiny_encoder).passages == 2
    assert sorted(read_records(tmp_path / "index")) == ["few0", "few1"]


def test_sync_of_an_empty_or_missing_collection_deletes_nothing(records_index, tmp_path):
    before = index_info(records_index)
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty.jsonl").touch()
    for source in ([], None, "", tmp_path / "empty", tmp_path / "empty.jsonl", tmp_path / "unmounted"):
        with pytest.raises(InputError):
            sync_index(records_index, source)
    assert index_info(records_index) == before and lifecycle.list_orphan_files(records_index) == []


def test_deletion_limit_is_five_passages_or_a_quarter_of_the_index(records_index, tmp_path, tiny_encoder):
    before = index_info(records_index)
    with pytest.raises(InputError, match=r"18 of the index's 70 .* 'd0'.* limit is 17.* --max-deletions 18"):
        sync_index(records_index, RECORDS[18:])
    with pytest.raises(InputError, match="limit is 0"):
        sync_index(records_index, RECORDS[1:], max_deletions=0)
    assert index_info(records_index) == before and lifecycle.list_orphan_files(records_index) == []
    assert sync_index(records_index, RECORDS[17:]).passages == 53
    assert sync_index(records_index, RECORDS[-7:], max_deletions=46).passages == 7
    with pytest.raises(InputError, match="limit is 5"):
        sync_index(records_index, RECORDS[-1:])
    assert sync_index(records_index, RECORDS[-2:]).passages == 2


def test_dry_run_lists_the_changes_and_makes_none(records_index, cli, tmp_path, encoded_texts, log_capture):
    before = index_info(records_index)
    records = [RECORDS[0] | {"text": "sea"}, RECORDS[1] | {"number": -1}, RECORDS[2], {"id": "new", "text": "sky"}]
    preview = sync_index(records_index, records, dry_run=True)
    assert (preview.added, preview.text_changed, preview.metadata_changed) == (("new",), ("d0",), ("d1",))
    assert set(preview.deleted) == {record["id"] for record in RECORDS[3:]} and "--max-deletions 67" in log_capture.text
    (tmp_path / "one.tsv").write_text("new\tsky\n")
    lines = cli("sync", "--index", records_index, "--input", tmp_path / "one.tsv", "--dry-run").splitlines()
    assert lines[:2] == ["added\tnew", "deleted\td0"] and len(lines) == 71
    assert (
        index_info(records_index) == before and not encoded_texts and lifecycle.list_orphan_files(records_index) == []
    )


@pytest.fixture
def documents(tmp_path, tiny_encoder):
    """A directory of three public documents, indexed in the sibling directory `index`."""
    (directory := tmp_path / "docs").mkdir()
    for name in "abc":
        (directory / f"{name}.md").write_text(f"---\naccess: public\n---\nthe sky {name}")
    build_index(directory, tmp_path / "index", encoder=tiny_encoder)
    return directory


@pytest.mark.parametrize("content", ["", "---\naccess: secret\n---\n"])
def test_sync_deletes_an_emptied_document(documents, content):
    index = documents.with_name("index")
    (documents / "a.md").write_text(content)
    with pytest.raises(InputError, match=r"Nothing was added: .*'a\.md' is empty or unreadable"):
        add_passages(index, documents)
    assert sync_index(index, documents).passages == 2 and sorted(read_records(index)) == ["b.md", "c.md"]
    for name in ("b.md", "c.md"):
        (documents / name).write_text(content)
    assert sync_index(index, documents).passages == 0


@pytest.mark.parametrize("content", [b"the sky \xe9\xff", b"---\naccess: secret\ntags: [a\n---\nthe sky"])
def test_sync_omits_an_unreadable_document_until_it_is_repaired(documents, cli, tiny_encoder, content):
    index = documents.with_name("index")
    (documents / "a.md").write_bytes(content)
    (documents / "b.md").unlink()
    with pytest.raises(UnreadableDocumentsError) as raised:
        sync_index(index, documents)
    assert raised.value.docids == ("a.md",) and list(read_records(index)) == ["c.md"]
    with pytest.raises(SystemExit, match=r"could not be read: 'a\.md'"):
        cli("sync", "--index", index, "--input", documents)
    (documents / "a.md").write_text("---\naccess: secret\n---\nthe sky")
    sync_index(index, documents, encoder=tiny_encoder)
    assert read_records(index)["a.md"]["access"] == "secret"
