import gzip
from importlib.resources import files

import pytest

from colbert_pyserini.errors import InputError
from colbert_pyserini.records import Hit
from colbert_pyserini.trec.destinations import check_page_destination
from colbert_pyserini.trec.run_writer import write_run
from colbert_pyserini.trec.runs import read_run

HITS = {"1": [Hit("a", 2.0), Hit("b", 1.0)]}


@pytest.mark.parametrize(
    "content",
    [
        "1 0 d1 1\n1 0 d2 0\n",
        "1\t0\t184\t1\n2\t0\t12\t1\n",
        "query-id\tcorpus-id\tscore\n1\td1\t1\n",
        "1\td1\t1\n1\td2\t1\n",
        "1\td1\t1\n2\td2\t1\n",
        "1\t22\t23\n1\t22\t24\n",
        "d1\tCranes lift 20 40.5 ton boxes.\n",
        '{"id": "1", "input": "who", "output": [{"answer": "he", "provenance": [{"wikipedia_id": "1"}]}]}\n',
        '{"id": "1", "input": "who", "output": [{"provenance": [{"wikipedia_id": "1", "title": "T"}]}]}\n',
        "1 Q0 a 1 2.5 tag\nMy notes on this run\n",
        "\0\x01",
    ],
)
def test_write_run_never_replaces_a_file_that_is_not_a_run(tmp_path, content):
    (tmp_path / "file").write_text(content)
    (tmp_path / "file.gz").write_bytes(gzip.compress(content.encode()))
    (tmp_path / "link").symlink_to("file")
    for name in ("file", "file.gz", "link"):
        with pytest.raises(InputError, match="which is not a run"):
            write_run(tmp_path / name, HITS)
    assert (tmp_path / "file").read_text() == content


@pytest.mark.parametrize("name", ["run", "run.gz"])
@pytest.mark.parametrize("format", ["trec", "msmarco", "kilt"])
@pytest.mark.parametrize("count", [0, 1, 5000])
def test_write_run_replaces_an_existing_run(tmp_path, name, format, count):
    for _ in range(2):
        write_run(tmp_path / name, {"1": [Hit(f"d{i}", -i) for i in range(count)]}, format=format)
    if count != 1:
        write_run(tmp_path / name, HITS)
        assert read_run(tmp_path / name) == HITS


@pytest.mark.parametrize("name", ["anserini-cacm", "indri-web2012", "msmarco-dev", "terrier-vaswani"])
def test_write_run_replaces_runs_of_other_tools_but_not_their_qrels(data_directory, tmp_path, name):
    (tmp_path / "out").write_bytes((data_directory / f"trec-files/{name}.run").read_bytes())
    write_run(tmp_path / "out", HITS)
    (tmp_path / "out").write_bytes((data_directory / f"trec-files/{name}.qrels").read_bytes())
    with pytest.raises(InputError, match="not a run"):
        write_run(tmp_path / "out", HITS, format="msmarco")


@pytest.mark.parametrize("name", ["ix/manifest.json", "ix/new/run.trec", "link/run.trec", "lucene/run.trec"])
def test_commands_never_write_inside_an_index(tmp_path, cli, name):
    for directory in ("ix/store", "lucene"):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "ix/manifest.json").write_text('{"format_version": 1}')
    (tmp_path / "lucene/segments_1").touch()
    (tmp_path / "link").symlink_to("ix/store")
    run, target = tmp_path / "run", tmp_path / name
    write_run(run, HITS)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(InputError, match="is inside the index"):
        write_run(target, HITS)
    for command in (
        ["fuse", run, run, "--output"],
        ["compare", run, run, "--html"],
        ["train", "--triples", run, "--output"],
    ):
        with pytest.raises(SystemExit, match="is inside the index"):
            cli(*command, target)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("template", ["compare/page/report.html", "explain/page/heat_map.html"])
def test_check_page_destination_accepts_only_generated_pages(tmp_path, template):
    page, generated = tmp_path / "page.html", (files("colbert_pyserini") / template).read_text()
    page.write_text(generated)
    check_page_destination(page)
    untagged = generated.replace('<meta name="generator" content="colbert-pyserini">\n', "")
    for content in ("<p>My only copy", untagged, f"<pre>{generated}"):
        page.write_text(content)
        with pytest.raises(InputError, match="did not generate"):
            check_page_destination(page)
