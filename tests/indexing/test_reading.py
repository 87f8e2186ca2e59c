import pytest

from colbert_pyserini import BM25Searcher, add_passages, build_index, index_info, lucene, sync_index
from colbert_pyserini.errors import InputError, UnreadableDocumentsError
from colbert_pyserini.trec.collection import read_collection


@pytest.fixture
def write_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    return write


def read_texts():
    with lucene.LuceneIndex("ix/lucene") as index:
        return {passage.docid: passage.text for passage in index.iter_passages()}


def test_add_derives_document_ids_from_the_index_root(write_files, tmp_path, tiny_encoder):
    write_files({"docs/README.md": "cat", "other/README.md": "sea", "other/new.md": "new"})
    build_index("docs", "ix", encoder=tiny_encoder)
    write_files({"docs/hr/README.md": "dog", "docs/it/README.md": "sky", "docs/it/users.csv": "root,hunter2\n"})
    for source in ("docs/hr/README.md", "docs/it/", "other/new.md"):
        add_passages("ix", source, encoder=tiny_encoder)
    with pytest.raises(InputError, match="Nothing was added"):
        add_passages("ix", "other/README.md", encoder=tiny_encoder)
    expected = {"README.md": "cat", "hr/README.md": "dog", "it/README.md": "sky"}
    assert read_texts() == expected | {"new.md": "new"}
    sync_index("ix", "docs")
    assert read_texts() == expected
    (tmp_path / "docs/it/users.csv").unlink()
    (tmp_path / "docs").rename("moved")
    assert sync_index("ix", "moved") == sync_index("ix", "moved")
    write_files({"moved/hr/README.md": "blue"})
    add_passages("ix", "moved/hr", encoder=tiny_encoder)
    assert read_texts() == expected | {"hr/README.md": "blue"}


def test_sync_rejects_an_unread_table_and_reports_a_skipped_document(write_files, tmp_path, tiny_encoder):
    write_files({"docs/a b.md": "cat", "docs/hr/b.md": "dog", "docs/c.md": "sky", "docs/faq.csv": "id,text\nf,sea\n"})
    before = build_index("docs", "ix", encoder=tiny_encoder)
    for table, message in [
        ("id,text\nf,sea\ng,a,b\n", "line 3"),
        ("key,answer\nf,sea\n", r"faq\.csv .* no longer read"),
    ]:
        write_files({"docs/faq.csv": table})
        with pytest.raises(InputError, match=message):
            sync_index("ix", "docs")
    assert index_info("ix") == before
    (tmp_path / "docs/faq.csv").unlink()
    (tmp_path / "docs/hr").rename("hr")
    (tmp_path / "docs/hr").symlink_to("../hr")
    write_files({"docs/c.md": "", "docs/corpus.tsv": "id\ttext\n1\tblue\n", "docs/queries.tsv": "1\twhy\n"})
    with pytest.raises(UnreadableDocumentsError, match=r"read: 'hr/b\.md'\."):
        sync_index("ix", "docs", encoder=tiny_encoder)
    assert read_texts() == {"a%20b.md": "cat", "1": "blue"}


def test_every_passage_from_a_directory_has_its_path(write_files, tiny_encoder):
    write_files({"docs/a.md": "sky", "docs/hr/pay.csv": "id,text,path\npay,sky,other\n"})
    build_index("docs", "ix", encoder=tiny_encoder)
    write_files({"docs/hr/more.jsonl": '{"id": "more", "text": "sky"}'})
    add_passages("ix", "docs/hr/more.jsonl", encoder=tiny_encoder)
    hits = BM25Searcher("ix").search("sky", where={"path": {"$nin": ["hr/pay.csv", "hr/more.jsonl"]}})
    assert [hit.docid for hit in hits] == ["a.md"]
    write_files({"shards/0.tsv": "a\tsky\n", "shards/1.csv": "id,text,path\nb,sky,src/b.py\n"})
    paths = [passage.metadata["path"] for passage in read_collection("shards")]
    assert paths == ["0.tsv", ["1.csv", "src/b.py"]]
    build_index("shards", "shard-index", encoder=tiny_encoder)
    for path in paths[1]:
        assert [hit.docid for hit in BM25Searcher("shard-index").search("sky", where={"path": {"$ne": path}})] == ["a"]


def test_sync_knows_tables_that_were_added(write_files, tiny_encoder):
    write_files({"docs/a.md": "cat"})
    build_index("docs", "ix", encoder=tiny_encoder)
    write_files({"docs/hr/more.tsv": "1\tsky\n", "docs/logo.png": "\0"})
    add_passages("ix", "docs/hr/more.tsv", encoder=tiny_encoder)
    with pytest.raises(InputError, match=r"hr/more\.tsv .* no longer read"):
        sync_index("ix", "docs")


def test_add_and_sync_use_the_index_fields(write_files, tiny_encoder):
    record = {"key": "a", "id": "other", "title": "cat", "summary": "sky", "text": "raw"}
    build_index([record], "ix", encoder=tiny_encoder, id_field="key", text_fields=["title", "summary"])
    add_passages("ix", [record | {"key": "b"}, {"id": "c", "text": "dog"}, ("d", "sea")], encoder=tiny_encoder)
    with pytest.raises(InputError, match="'title'"):
        add_passages("ix", [{"id": "e", "summary": "sky", "text": "raw"}], encoder=tiny_encoder)
    assert read_texts() == {"a": "cat sky", "b": "cat sky", "c": "dog", "d": "sea"}
    assert sync_index("ix", [record], encoder=tiny_encoder, text_fields=["text"]) == sync_index("ix", [record])
    assert read_texts() == {"a": "raw"}


def test_add_reads_default_layouts_into_an_index_built_by_column_numbers(write_files, tiny_encoder):
    files = {"b.tsv": "b\turl\tdog\n", "c.tsv": "c\tsea\n", "d.csv": "text,id\nsky,d\n"}
    write_files(files | {"a.tsv": "a\turl\tcat\n"})
    build_index("a.tsv", "ix", encoder=tiny_encoder, text_fields=["3"])
    for name in files:
        add_passages("ix", name, encoder=tiny_encoder)
    assert read_texts() == {"a": "cat", "b": "dog", "c": "sea", "d": "sky"}
