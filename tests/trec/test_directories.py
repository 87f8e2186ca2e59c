import datetime
import os

import pytest

from colbert_pyserini.errors import InputError
from colbert_pyserini.trec.collection import read_collection
from colbert_pyserini.trec.validation import validate_id


@pytest.fixture
def make_directory(tmp_path):
    def write_files(files):
        for name, content in files.items():
            path = tmp_path / "docs" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "docs"

    return write_files


def read_texts(source, **options):
    return {passage.docid: passage.text for passage in read_collection(source, **options)}


def format_record(docid):
    return f'{{"id": "{docid}", "contents": "x"}}\n'


def test_read_collection_reads_files_whose_names_only_resemble_a_test_collection(make_directory, caplog):
    names = ["corpus-2023.jsonl", "faq.jsonl", "help-topics.jsonl", "sql-queries.jsonl", "topics/2024.jsonl"]
    assert list(read_texts(make_directory({name: format_record(name) for name in names}))) == names
    assert not caplog.text


@pytest.mark.parametrize(
    ("corpus", "skipped_names"),
    [
        ("corpus.tsv", ["queries.jsonl", "qrels/test.tsv", "SOURCE.md"]),
        ("collection.tsv", ["queries.dev.small.tsv", "qrels.train.tsv", "top1000.dev"]),
        ("collection.tsv", ["metadata.jsonl", "qas.search.jsonl", "questions.search.tsv"]),
        ("corpus/00.tsv", ["test_queries.tsv"]),
        ("part-0.txt", ["README.md", "LICENSE", "_SUCCESS", "run.sh"]),
    ],
    ids=["beir", "msmarco", "lotte", "shards", "auxiliary"],
)
def test_read_collection_counts_and_names_the_files_skipped_next_to_a_corpus(
    make_directory, caplog, corpus, skipped_names
):
    files = {corpus: "0\tCranes lift.\n"} | dict.fromkeys(skipped_names, "no passage\n")
    assert read_texts(make_directory(files)) == {"0": "Cranes lift."}
    assert f"Skipped {len(skipped_names)} file" in caplog.text
    assert all(name in caplog.text for name in skipped_names)


def test_read_collection_returns_the_text_and_path_of_documents(make_directory, caplog):
    root = make_directory(
        {
            "README.md": "# Start\n",
            "it/my vpn.MD": "\ufeff---\r\ntitle: VPN\r\ntags: [net]\r\npath: other\r\n---\r\nUse `wg`.\r\n",
            "it/rule.md": "---\nNo front matter\n---\n",
            "list.txt": "1.\tfirst step\n2.\tsecond step\n",
            "page.html": "<title>T</title><style>x</style><p>Un<b>believ</b>able\nR&amp;D<li>b<br>c<!-- d -->",
            "old.htm": '<meta charset="windows-1252"><p>café'.encode("cp1252"),
            "topics/queries.md": "SQL",
            "faq.jsonl": format_record("faq"),
            **{
                "empty.txt": "\n",
                "logo.png": b"\x89PNG",
                "package.json": '{"name": "x"}',
                "prices.csv": "a,b,c\n1,2,3",
            },
        }
    )
    passages = {passage.docid: (passage.text, passage.metadata) for passage in read_collection(root)}
    assert passages == {
        "README.md": ("# Start", {"path": "README.md"}),
        "faq": ("x", {"path": "faq.jsonl"}),
        "it/my%20vpn.MD": ("VPN\n\nUse `wg`.", {"title": "VPN", "tags": ["net"], "path": "it/my vpn.MD"}),
        "it/rule.md": ("---\nNo front matter\n---", {"path": "it/rule.md"}),
        "list.txt": ("1.\tfirst step\n2.\tsecond step", {"path": "list.txt"}),
        "old.htm": ("café", {"path": "old.htm"}),
        "page.html": ("T\nUnbelievable R&D\nb\nc", {"path": "page.html"}),
        "topics/queries.md": ("SQL", {"path": "topics/queries.md"}),
    }
    assert all(part in caplog.text for part in ("4 files", "empty.txt", "logo.png", "package.json", "prices.csv"))
    assert read_texts(root / "README.md") == {"README.md": "# Start"}


def test_read_collection_ignores_code_named_like_queries(make_directory):
    assert list(
        read_texts(make_directory({"a.md": "a", "collection.json": "{}", "queries.sql": "SELECT", "x.py": ""}))
    ) == ["a.md"]


def test_read_collection_reads_record_files_with_field_names_among_documents(make_directory):
    files = {"a.txt": "id\ttext\nd1\tCranes lift.\n", "b.txt": format_record("d2"), "notes.md": "Notes"}
    assert list(read_texts(make_directory(files))) == ["d1", "d2", "notes.md"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("faq.csv", "id,text,private\n1,a,false\n2,b, c,false\n", "line 3: expected 3 columns"),
        ("faq.csv", "id,text\na b,x\n", "line 2: .*whitespace"),
        ("faq.csv", "id,text,text\n1,a,b\n", "are ambiguous"),
        ("faq.csv", "id,text\n1,a\n".encode("utf-16"), "not UTF-8"),
        ("faq.json", '[{"id": "a b", "text": "x"}]', "whitespace"),
        ("faq.json", '[null, {"id": "a", "text": "x"}]', "expected a JSON object"),
        ("faq.jsonl", '{"id": "a"}\n' + format_record("b"), "line 1: none of the fields"),
        ("faq.txt", format_record("a") + "cut", "not valid JSON"),
    ],
)
def test_read_collection_rejects_a_malformed_table_among_documents(make_directory, name, content, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_texts(make_directory({"a.md": "a", name: content}), unreadable=set())


def test_read_collection_rejects_a_shard_with_a_malformed_row(make_directory):
    with pytest.raises(InputError, match=r"b\.txt, line 2"):
        read_texts(make_directory({"a.txt": "doc:1\tone\n", "b.txt": "doc:2\ttwo\nbroken\n"}))


@pytest.mark.parametrize("document", ["a.md", "_posts/a.md"])
def test_read_collection_skips_tables_without_id_and_text_among_documents(make_directory, caplog, document):
    tables = {"users.csv": "user,password\nroot,hunter2\n", "budget.csv": "2023,100\n2024,200\n", "b.tsv": "1\ta b\n"}
    tables |= {"log.jsonl": '{"event": 1}\n', "package.json": '{"name": "x"}', "sizes.json": "[1, 2]"}
    root = make_directory(
        {document: "a", "logo.png": b"\x89PNG", "minutes.txt": "1\tWelcome all\n2\tThe budget\n"} | tables
    )
    assert list(read_texts(root)) == [document, "minutes.txt"]
    assert all(name in caplog.text for name in ["7 files", *tables])


@pytest.mark.parametrize("name", ["part.txt", "part.tsv", "part-00"])
def test_read_collection_rejects_headerless_rows_next_to_only_markdown(make_directory, name):
    rows = "intro\tWelcome to all\nfaq\tAsk us\n"
    with pytest.raises(InputError, match=f"Markdown, and {name}"):
        read_texts(make_directory({name: rows, "NOTES.md": "n"}))
    assert list(read_texts(make_directory({name: "id\ttext\n" + rows}))) == ["NOTES.md", "intro", "faq"]


@pytest.mark.parametrize("table", ["collection-dates.jsonl", "corpus.jsonl"])
@pytest.mark.parametrize("prose", ["sql/queries.txt", "queries.txt"])
def test_read_collection_does_not_mistake_documents_for_a_test_collection(make_directory, table, prose):
    assert set(read_texts(make_directory({"a.md": "a", table: format_record("r"), prose: "Useful SQL"}))) == {
        "a.md",
        "r",
        prose,
    }


def test_read_collection_reads_a_single_text_file_as_a_document_unless_it_has_rows(make_directory):
    prose = "[Draft] Connect first.\n\tThen open the wiki, and log in."
    root = make_directory({"one.txt": prose, "rows.txt": "id,text\n1,a\n", "bad.txt": "1\ta\nb\nc\n"})
    assert read_texts(root / "one.txt") == {"one.txt": prose}
    assert read_texts(root / "rows.txt") == {"1": "a"}
    with pytest.raises(InputError, match="expected 2 columns"):
        read_texts(root / "bad.txt")


def test_read_collection_omits_hidden_html(make_directory):
    page = '<div hidden>a<p hidden>b</div><p>c<b style="display: none">d</b><p hidden="until-found">e'
    assert read_texts(make_directory({"a.html": page})) == {"a.html": "c\ne"}


@pytest.mark.parametrize(
    "front_matter",
    [
        *(f"{line}\naccess: secret\n---" for line in ("title: Pay: the bands", "\ntitle: a: b", "date: 2024-02-30")),
        *("a: &x 1\nb: *x\n---", "to: *staff\n---", "a: 1\na: 2\n---", "access:secret\n---", "access: secret\n"),
        "a: !!bool maybe\n---",
    ],
)
def test_read_collection_reports_a_document_with_invalid_front_matter_as_unreadable(
    make_directory, caplog, front_matter
):
    unreadable = set()
    assert read_texts(make_directory({"a.md": "a", "pay.md": f"---\n{front_matter}\nText"}), unreadable=unreadable) == {
        "a.md": "a"
    }
    assert unreadable == {"pay.md"} and "front matter" in caplog.text


@pytest.mark.parametrize("text", ["---\n\nProse", "---\n# Title\n\nSee *this*: it.\nNote: a: b\nEnd\n\n---\nMore"])
def test_read_collection_reads_a_horizontal_rule_as_text(make_directory, text):
    assert read_texts(make_directory({"a.md": text})) == {"a.md": text}


@pytest.mark.parametrize("line_end", ["\r", "\r\n"])
def test_read_collection_reads_front_matter_with_any_line_ending(make_directory, line_end):
    (passage,) = read_collection(make_directory({"a.md": line_end.join(["---", "private: true", "---", "Text"])}))
    assert (passage.text, passage.metadata["private"]) == ("Text", True)


def test_read_collection_reads_front_matter_as_yaml_1_2(make_directory):
    front_matter = "NO: NO\nzip: 01234\nat: 12:30\non: true\nx: 1e3\nhex: 0x1F\nday: 2024-02-29\nnone:\ncode: '007'"
    (passage,) = read_collection(make_directory({"a.md": f"---\n{front_matter}\n---\nText"}))
    expected = {"NO": "NO", "zip": "01234", "at": "12:30", "on": True, "x": 1000.0, "hex": 31}
    assert repr(passage.metadata) == repr(expected | {"day": datetime.date(2024, 2, 29), "code": "007", "path": "a.md"})


def test_read_collection_derives_valid_unique_ids_from_paths(make_directory):
    deep = "/".join(["long name " * 20] * 5)
    names = ["a b.md", "a%20b.md", "a_b.md", "a\tb.md", "a\u00a0b.md", "a b.txt", "a/b.md", os.fsdecode(b"\xe9.md")]
    names += ["é.md", f"{deep}/1.md", f"{deep}/2.md"]
    assert len(set(map(validate_id, read_texts(make_directory(dict.fromkeys(names, "x")))))) == len(names)


def test_read_collection_skips_hidden_files_indexes_and_external_links(make_directory, tmp_path, caplog):
    root = make_directory({"a.md": "a", ".secret.md": "s", ".git/x.md": "s", "ix/unfinished-build/x.txt": "s"})
    (tmp_path / "secret.md").write_text("s")
    (tmp_path / "secret.jsonl").write_text(format_record("s"))
    links = {"out.md": "../secret.md", "out.jsonl": "../secret.jsonl", "up": "..", "loop": ".", "gone.md": "nothing"}
    for name, target in (links | {"shown.md": ".secret.md", "same.md": "a.md"}).items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe.txt")
    assert read_texts(root) == {"a.md": "a", "same.md": "a"}
    assert all(name in caplog.text for name in [*links, ".git/", "ix/", "pipe.txt", "10 files and directories"])


def test_read_collection_reads_a_directory_of_links_to_shards(make_directory, tmp_path):
    (tmp_path / "blob").write_text(format_record("d"))
    (make_directory({"README.md": "x"}) / "corpus.jsonl").symlink_to("../blob")
    assert list(read_texts(tmp_path / "docs")) == ["d"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("my note.txt", "café".encode("cp1252"), "not UTF-8"),
        ("my note.txt", "cafe".encode("utf-16-le"), "not UTF-8"),
        ("my note.pdf", "%PDF-1.4 cut", "not readable as PDF"),
        ("my note.docx", "PK", "not readable as Word"),
    ],
)
def test_read_collection_reports_every_unreadable_document(make_directory, caplog, name, content, cause):
    root, unreadable = make_directory({"a.md": "a", name: content}), set()
    with pytest.raises(InputError, match=f"{name} .{cause}"):
        read_texts(root)
    assert read_texts(root, unreadable=unreadable) == {"a.md": "a"}
    assert unreadable == {name.replace(" ", "%20")}
    assert f"{name} ({cause}" in caplog.text


def test_read_collection_fails_on_a_corrupt_record_file_or_an_unlistable_directory(make_directory, monkeypatch):
    root = make_directory({"a.md": "a", "faq.json": '[{"id": "1", "te', "hr/b.md": "b"})
    with pytest.raises(InputError, match="not valid JSON"):
        read_texts(root, unreadable=set())
    scan = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scan(f"{path}-gone" if str(path).endswith("hr/") else path))
    with pytest.raises(InputError, match=r"Cannot read .*hr"):
        read_texts(root, unreadable=set())


def test_read_collection_lists_the_skipped_files_of_a_directory_without_passages(make_directory):
    with pytest.raises(InputError, match=r"(?s)contains no passages.*logo\.png"):
        read_texts(make_directory({"logo.png": b"\x89PNG"}))


def test_read_collection_rejects_an_oversized_document(make_directory, monkeypatch):
    monkeypatch.setattr("colbert_pyserini.readers.text.MAX_DOCUMENT_BYTES", 70_000)
    with pytest.raises(InputError, match="over the limit"):
        read_texts(make_directory({"a.md": "x" * 200_000}))
