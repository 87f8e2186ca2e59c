import csv
import gzip
import json
import sys
import tracemalloc

import hypothesis
import pyarrow.parquet
import pytest
from hypothesis import strategies as st

from colbert_pyserini.errors import InputError, SetupError
from colbert_pyserini.records import Passage
from colbert_pyserini.text.fields import get_passage_text
from colbert_pyserini.trec.collection import read_collection, read_docids
from colbert_pyserini.utils.limits import MAX_PASSAGE_CHARACTERS

PAIRS = [("007", "a cat, asleep"), ("7", ""), ("é#1", '"Yes," she said')]
RECORDS = [{"id": docid, "contents": text} for docid, text in PAIRS]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
TSV = "".join(f"{docid}\t{text}\n" for docid, text in PAIRS)
CSV = '007,"a cat, asleep"\n7,\né#1,"""Yes,"" she said"\n'


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content.encode()) if path.suffix == ".gz" else content.encode())
    return path


def read_pairs(source, **options):
    return [(passage.docid, passage.text) for passage in read_collection(source, **options)]


@pytest.mark.parametrize(
    "transform", [str, lambda text: "\ufeff\r\n" + text.replace("\n", "\r\n\r\n")], ids=["clean", "windows"]
)
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.jsonl", JSON_LINES),
        ("c.json", JSON_LINES),
        ("part_00.gz", JSON_LINES),
        ("array.json", json.dumps(RECORDS)),
        ("indented.json", json.dumps(RECORDS, indent=2)),
        ("c.tsv", TSV),
        ("c.TSV.gz", TSV),
        ("header.tsv", "Doc ID\tPassage\n" + TSV),
        ("trailing.tsv", TSV.replace("\n", "\t\n") + "\t\t\n"),
        ("quoted.tsv", '"007"\t"a cat, asleep"\n"7"\t""\n"é#1"\t"""Yes,"" she said"\n'),
        ("spreadsheet.tsv", '007\ta cat, asleep\n7\t\né#1\t"""Yes,"" she said"\n'),
        ("c.csv", CSV),
        ("titled.csv", "My passages, 2nd export\n,\nID,Text\n" + CSV + ",\n"),
        ("semicolon.csv", 'text;id\na cat, asleep;007\n;7\n"""Yes,"" she said";é#1\n'),
        ("padded.csv", 'id, text\n007 , "a cat, asleep"\n7, \né#1, """Yes,"" she said"\n'),
    ],
    ids=lambda value: value if "\n" not in value and len(value) < 20 else "",
)
def test_read_collection_returns_the_same_passages_from_every_format(tmp_path, name, content, transform):
    assert read_pairs(write_file(tmp_path / name, transform(content))) == PAIRS


@hypothesis.given(st.lists(st.text('ab "\t\n\r,;\\é\u2028'), min_size=1, max_size=5))
def test_read_collection_round_trips_any_text(tmp_path_factory, texts):
    directory = tmp_path_factory.mktemp("round")
    expected = [(f"d{number}", text) for number, text in enumerate(texts)]
    records = [{"id": docid, "text": text} for docid, text in expected]
    write_file(directory / "c.jsonl", "\n".join(json.dumps(record, ensure_ascii=False) for record in records))
    write_file(directory / "c.json", json.dumps(records, indent=1, ensure_ascii=False))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), directory / "c.parquet")
    with (directory / "c.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "text"), *expected])
    assert read_pairs(directory) == expected * 4


def test_read_collection_preserves_tabs_and_quotation_marks_in_ms_marco_text(tmp_path):
    path = write_file(tmp_path / "c.tsv", '0\t"opens\n1\tname, id, text\tmore \n2\tcloses"\n3\t"whole"\n')
    assert read_pairs(path) == [("0", '"opens'), ("1", "name, id, text\tmore "), ("2", 'closes"'), ("3", '"whole"')]


def test_read_collection_unquotes_a_tsv_with_a_header(tmp_path):
    path = write_file(tmp_path / "c.tsv", 'id\ttext\ttitle\n1\t"say ""a""\nb"\tT\n')
    assert read_pairs(path) == [("1", 'T say "a"\nb')]


def test_read_collection_accepts_numeric_ids_and_prefers_pid_to_docid(tmp_path):
    path = write_file(
        tmp_path / "c.jsonl",
        '{"id": 7, "text": "a"}\n{"id": 8.0, "text": "b"}\n{"docid": "d", "pid": "p", "passage": "c"}',
    )
    assert read_pairs(path) == [("7", "a"), ("8", "b"), ("p", "c")]


def test_read_collection_selects_fields_by_name_or_column_number(tmp_path):
    csv_path = write_file(tmp_path / "c.csv", "Key,Head,Rest\nD1,h,r\n")
    assert read_pairs(csv_path, id_field="key", text_fields=["Rest", "head"]) == [("D1", "r h")]
    assert read_pairs(write_file(tmp_path / "c.tsv", "D1\turl\th\tr\n"), text_fields=["3", "4"]) == [("D1", "h r")]


def test_read_collection_retains_raw_only_if_it_yields_the_same_text(tmp_path):
    line = '{"_id": "1", "title": "T", "text": "x"}'
    path = write_file(tmp_path / "c.jsonl", f"\n{line}\r\n")
    assert list(read_collection(path)) == [Passage("1", "T x", line, f"{path}, line 2")]
    assert next(read_collection(path, text_fields=["title", "text"])).raw == line
    assert next(read_collection(path, text_fields=["text"])).raw is None


def test_read_collection_tracks_line_numbers_in_a_long_array(tmp_path):
    path = write_file(tmp_path / "c.json", json.dumps([{"id": n, "text": "x" * 100} for n in range(2000)], indent=1))
    assert [passage.origin for passage in read_collection(path)] == [f"{path}, line {2 + 4 * n}" for n in range(2000)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.jsonl", JSON_LINES + '{"id": "4", "text": \n' + JSON_LINES, "line 4: this is not valid JSON"),
        ("c.jsonl", JSON_LINES + '"words"\n', "line 4: expected a JSON object"),
        ("c.json", json.dumps(RECORDS)[:-1], "unexpected end of file"),
        ("c.json", '{"a":' * 100_000, "nested too deeply"),
        ("c.jsonl", '{"id": "a b", "text": ""}', "line 1: the id 'a b' contains whitespace"),
        ("c.jsonl", '{"id": "", "text": ""}', "the id is empty"),
        ("c.jsonl", '{"id": null, "text": ""}', "neither a string nor an integer"),
        ("c.jsonl", '{"id": 1.5, "text": ""}', "neither a string nor an integer"),
        ("c.jsonl", '{"id": "1", "text": "\\ud83d"}', "line 1: the text contains an unpaired surrogate"),
        ("c.jsonl", '{"id": "1", "_id": "2", "text": ""}', "'id' and '_id' .* --id-field"),
        ("c.jsonl", "\n", "contains no passages"),
        ("c.tsv", "1\ta\nbroken line\n", "line 2: expected 2 columns"),
        ("c.tsv", "1\ta\n\ufeff2\tb\n", "line 2: .* invisible character"),
        ("c.tsv", "é" * 513 + "\ta\n", "limit of 1,024 bytes"),
        ("c.tsv", "1\turl\ttitle here\tbody here\n", "4 columns and no header"),
        ("c.tsv", "Nummer\tInhalt\n1\ta\n", r"header \(Nummer, Inhalt\) is unknown"),
        ("c.csv", "slug,markdown\nvpn,Use WireGuard\nholidays,25 days\n", "Is this line a header"),
        ("c.tsv", "slug\tmarkdown\nvpn\tWireGuard\n", "Is this line a header"),
        ("c.csv", "Seite;Inhalt\nvpn;Use WireGuard\n", "Is this line a header"),
        ("c.csv", "entry,Page Body\nvpn,Use WireGuard\n", "Is this line a header"),
        ("c.csv", "col1,col2\nvpn,Use WireGuard\n", "Is this line a header"),
        ("c.csv", "0,1\nvpn,Use WireGuard\n", "Is this line a header"),
        ("c.tsv", "Passages\t\n1\ta b\n", "line 1: .*If it is a title"),
        ("c.tsv", 'id\ttext\n1\t"opens\n2\tcloses"\n', "line 2: a quoted field"),
        ("c.csv", "Exported,2024\nid,text\n1,a\n", "line 2: a header with rows above it"),
        ("c.csv", "id,text,text\n1,a,b\n", "are ambiguous"),
        ("c.csv", "id,words\n1,a\n", "--text-fields"),
        ("c.csv", "id,text\n1,a\n2,a, b\n", "line 3: expected 2 columns"),
        ("c.csv", 'id,text\n1,"open\n2,b\n', "line 2: a quoted field"),
        ("c.parquet", "words", "as Parquet"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_read_collection_reports_the_location_and_cause_of_malformed_input(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_pairs(write_file(tmp_path / name, content))


def test_read_collection_reads_only_the_corpus_of_a_beir_directory(tmp_path):
    write_file(tmp_path / "corpus.jsonl", JSON_LINES)
    for name in ("queries.jsonl", "qrels/test.tsv", "runs/bm25.txt"):
        write_file(tmp_path / name, "q1\tnot a passage\n")
    assert read_pairs(tmp_path) == PAIRS


def test_read_collection_rejects_a_directory_with_queries(tmp_path):
    write_file(tmp_path / "docs.tsv", TSV)
    write_file(tmp_path / "dev.queries.tsv", "q1\twhy\n")
    with pytest.raises(InputError, match=r"contains dev\.queries\.tsv"):
        read_pairs(tmp_path)


def test_read_collection_reads_a_directory_recursively_in_path_order(tmp_path):
    for name, content in {
        "b/00.tsv": "2\tb",
        "a.tsv": "1\ta",
        "c.jsonl": "",
        ".DS_Store": "x",
        "README.md": "x",
    }.items():
        write_file(tmp_path / name, content)
    assert read_pairs(tmp_path) == [("1", "a"), ("2", "b")]


@pytest.mark.parametrize(
    ("name", "head", "row", "tail"),
    [
        ("c.jsonl", "", '{"id": 1, "text": "%s"}\n', ""),
        ("c.json", "[\n", '{"id": 1, "text": "%s"},\n', "]"),
        ("c.csv", "id,text\n", '1,"%s"\n', ""),
    ],
)
def test_read_collection_uses_bounded_memory(tmp_path, name, head, row, tail):
    path = write_file(tmp_path / name, head + row % ("x" * 5000) * 2000 + tail)
    tracemalloc.start()
    count = sum(1 for _ in read_collection(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2000
    assert peak < path.stat().st_size / 5


@pytest.mark.parametrize("source", [PAIRS, dict(PAIRS), RECORDS, [Passage(*pair) for pair in PAIRS]])
def test_read_collection_accepts_python_objects(source):
    assert read_pairs(source) == PAIRS


@pytest.mark.parametrize(
    ("item", "message"),
    [("ab", "expected a pair"), (("a\n", "b"), "whitespace"), (("a", None), "NoneType"), ((True, "b"), "neither")],
)
def test_read_collection_validates_python_objects(item, message):
    with pytest.raises(InputError, match=f"passage 2: .*{message}"):
        read_pairs([(1, "fine"), item])


def test_read_collection_enforces_the_exact_passage_limit(tmp_path):
    path = write_file(tmp_path / "c.csv", "id,text\n1," + "x" * MAX_PASSAGE_CHARACTERS)
    assert len(read_pairs(path)[0][1]) == MAX_PASSAGE_CHARACTERS
    with pytest.raises(InputError, match="the limit is 10,000,000"):
        read_pairs([("1", "x" * (MAX_PASSAGE_CHARACTERS + 1))])


def test_read_collection_loads_an_ir_datasets_name(tmp_path, monkeypatch):
    monkeypatch.setenv("IR_DATASETS_HOME", str(tmp_path))
    ir_datasets = pytest.importorskip("ir_datasets")
    ir_datasets.registry.register(
        "local/pets", ir_datasets.create_dataset(docs_tsv=write_file(tmp_path / "d.tsv", TSV))
    )
    assert read_pairs("local/pets") == read_pairs("irds:local/pets", text_fields=["text"]) == PAIRS
    with pytest.raises(InputError, match="no such name"):
        read_collection("local/pests")


def test_read_collection_reports_a_missing_source_before_iteration(monkeypatch):
    monkeypatch.setitem(sys.modules, "ir_datasets", None)
    with pytest.raises(InputError, match=r"no file or directory gone\.jsonl\.$"):
        read_collection("gone.jsonl")
    with pytest.raises(SetupError, match=r"colbert-pyserini\[ir-datasets\]"):
        read_collection("beir/scifact")


def test_read_docids_requires_one_id_per_line(tmp_path):
    assert read_docids(write_file(tmp_path / "ids", "\ufeff007\r\n\r\n 7 \r\né#1")) == ["007", "7", "é#1"]
    with pytest.raises(InputError, match=r"line 2: .* one id on each line"):
        read_docids(write_file(tmp_path / "ids", "1\n2 3\n"))


@pytest.mark.parametrize(
    ("content", "docids"),
    [
        ('"d1"\n"a,b"\n', ["d1", "a,b"]),
        ("'d1',\n'd2'\n", ["d1", "d2"]),
        ('d1\n"""Rivers""_(song)"\n"a,b"\n', ["d1", '"Rivers"_(song)', "a,b"]),
        ('d1\n"Heroes"\n"Rivers"_(song)\n', ["d1", '"Heroes"', '"Rivers"_(song)']),
    ],
)
def test_read_docids_unquotes_ids(tmp_path, content, docids):
    assert read_docids(write_file(tmp_path / "ids", content)) == docids


@pytest.mark.parametrize("first", ["d1\tcats", "vpn\tUse WireGuard", "a\tcat", "1\tsummary"])
def test_read_collection_reads_a_short_first_row_as_data(tmp_path, first):
    second = "d2" if first[0] == "d" else "b"
    assert len(read_pairs(write_file(tmp_path / "c.tsv", f"{first}\n{second}\tblue sky\n"))) == 2


@pytest.mark.parametrize(
    "change_case", [str, str.lower, str.title, lambda text: text.replace("Capital of", "the capital of")]
)
def test_read_collection_reads_a_first_row_in_the_style_of_the_others_as_data(tmp_path, change_case):
    content = change_case("paris\tCapital\nrome\tCapital of Italy\n")
    assert read_pairs(write_file(tmp_path / "c.tsv", content)) == [
        tuple(line.split("\t")) for line in content.splitlines()
    ]


def test_read_collection_reports_an_unknown_header_in_the_style_of_its_rows(tmp_path, caplog):
    with pytest.raises(InputError, match="Is this line a header"):
        read_pairs(write_file(tmp_path / "c.tsv", "word\tdefinition\nrome\tcapital of italy\n"))
    assert len(read_pairs(write_file(tmp_path / "c.tsv", "city\trole\nrome\tcapital of italy\n"))) == 2
    assert "line 1: the row ['city', 'role'] is read as data" in caplog.text


def test_read_collection_accepts_an_unknown_header_with_explicit_fields(tmp_path):
    path = write_file(tmp_path / "two.csv", "slug,markdown\nvpn,Use WireGuard\nholidays,25 days\n")
    assert read_pairs(path, id_field="slug", text_fields=["markdown"]) == [
        ("vpn", "Use WireGuard"),
        ("holidays", "25 days"),
    ]


def test_read_collection_strips_markup_from_trec_documents(tmp_path):
    (tmp_path / "la010189").write_bytes(
        b"<DOC>\n<DOCNO> LA-1 </DOCNO>\n<DOCID> 9 </DOCID>\n<HEADLINE>Harbour</HEADLINE><TEXT>\n<P>R&amp;D <!-- PJG -->"
        b"costs\n\xa35.</P></TEXT>\n</DOC><DOC><DOCNO>LA-2</DOCNO>Bees</DOC>\n"
        b"<DOC>\n<DOCNO>GX-3</DOCNO><DOCHDR>HTTP/1.1</DOCHDR><html><script>x</script>A <b>p</b>age</html></DOC>\n\x1a"
    )
    write_file(tmp_path / "dtds/la.dtd", "<!ELEMENT DOC>")
    expected = [("LA-1", "Harbour\nR&D costs \ufffd5."), ("LA-2", "Bees"), ("GX-3", "A page")]
    assert read_pairs(tmp_path) == read_pairs(tmp_path / "la010189") == expected
    for content in ("<DOC><DOCNO>1</DOCNO>cut", "<DOC><DOCNO>1</DOCNO>a\n<DOC><DOCNO>2</DOCNO>b</DOC>"):
        with pytest.raises(InputError, match=r"line 1: .*</DOC>"):
            read_pairs(write_file(tmp_path / "bad.txt", content))


@pytest.mark.parametrize("source", [None, 7, b"c.tsv", "", "a\0b", "x" * 5000 + ".tsv"], ids=lambda v: ascii(v)[:9])
def test_read_collection_rejects_an_invalid_source(source):
    with pytest.raises(InputError):
        read_pairs(source)


def test_read_collection_reads_the_scifact_directory(data_directory):
    passages = list(read_collection(data_directory / "collections/scifact"))
    assert len(passages) == 5183
    assert all(get_passage_text(json.loads(passage.raw)) == passage.text for passage in passages)
