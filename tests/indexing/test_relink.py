import pytest
from lifecycle import INITIAL, SMALL_BATCH

from colbert_pyserini import ColBERTReranker, build_index, index_info, lucene, relink_index
from colbert_pyserini.errors import InputError, InvalidIndexError
from colbert_pyserini.records import Passage


@pytest.fixture
def relocated(tmp_path, tiny_encoder, small_chunks):
    """An index, the new path of its external Lucene index, and the hits for `sky` from before the move."""
    lucene.update_index(tmp_path / "old", None, add=[Passage(*pair) for pair in INITIAL])
    build_index(None, index := tmp_path / "index", lucene_index=tmp_path / "old", encoder=tiny_encoder)
    with ColBERTReranker(index) as searcher:
        hits = searcher.search("sky")
    return index, (tmp_path / "old").rename(tmp_path / "new"), hits


def test_cli_accepts_the_new_lucene_path(relocated, cli):
    index, new_path, hits = relocated
    with pytest.raises(SystemExit, match=r"old no longer exists.*relink"):
        cli("search", "--index", index, "--query", "sky")
    flags = "--index", index, "--lucene-index", new_path
    for command in (["search"], ["search", "--mode", "dense"], ["explain"]):
        assert "sky" in cli(*command, *flags, "--query", "sky")
    cli("recompress", *flags, "--code-bytes", "32")
    assert index_info(index).lucene == str(new_path)
    assert ColBERTReranker(index).text(hits[0].docid) == dict(INITIAL)[hits[0].docid]


def test_relink_accepts_only_the_same_lucene_index(relocated, cli, tmp_path, tiny_encoder):
    index, new_path, hits = relocated
    build_index(SMALL_BATCH, tmp_path / "other", encoder=tiny_encoder)
    with pytest.raises(InvalidIndexError, match="is not the one"):
        relink_index(index, tmp_path / "other" / "lucene")
    with pytest.raises(InputError, match="not built with --lucene-index"):
        relink_index(tmp_path / "other", new_path)
    cli("relink", "--index", index, "--lucene-index", new_path)
    assert ColBERTReranker(index).search("sky") == hits
