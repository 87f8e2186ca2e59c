import logging

import numpy as np
import pytest
import torch
from checkpoints import make_tiny_checkpoint

from colbert_pyserini import ColBERTError, ColBERTReranker, import_index
from colbert_pyserini.importing.plaid import PlaidIndex
from colbert_pyserini.kernels.maxsim_reference import maxsim


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


def assert_scores(index, plaid, pids_by_docid):
    """Assert that the index contains exactly these ids, with colbert-ai's scores."""
    with ColBERTReranker(index) as reranker:
        assert reranker.num_docs == len(pids_by_docid)
        scores = {hit.docid: hit.score for hit in reranker.rerank(plaid.query, list(pids_by_docid))}
    assert scores == pytest.approx({docid: plaid.scores[pid] for docid, pid in pids_by_docid.items()}, abs=0.01)


@pytest.mark.parametrize("plaid", [1, 2, 4], indirect=True)
def test_import_reproduces_colbert_ai_scores(plaid, output, tiny_checkpoint):
    info = import_index(plaid.directory, output, iter(plaid.passages), bm25=False)
    assert (info.checkpoint, info.passage_length, info.long_passages) == (str(tiny_checkpoint), 40, "cut")
    assert_scores(output, plaid, {f"p{pid}": pid for pid in range(12)})


def test_import_compresses_a_larger_index_with_little_error(plaid, output):
    copies, random = 250, np.random.default_rng(0)
    lengths = plaid.read("doclens.0.json") * copies
    for chunk in range(3):
        plaid.write(f"doclens.{chunk}.json", lengths)
        torch.save(torch.tensor(random.integers(128, size=sum(lengths))), plaid.directory / f"{chunk}.codes.pt")
        residuals = random.integers(256, size=(sum(lengths), 8), dtype=np.uint8)
        torch.save(torch.tensor(residuals), plaid.directory / f"{chunk}.residuals.pt")
    info = import_index(plaid.directory, output, enumerate(plaid.texts[:5] * copies * 3), bm25=False)
    assert (info.code_bytes, info.uncompressed_vectors) == (32, 0)
    source = PlaidIndex(plaid.directory)
    hits = ColBERTReranker(output).rerank(plaid.query, range(info.passages))
    errors = [hit.score - maxsim(plaid.query, source.decode_passage(int(hit.docid))) for hit in hits]
    assert np.abs(errors).max() < 0.25


def test_cli_imports_an_index_that_is_searchable_by_text(plaid, output, tmp_path, cli):
    (tmp_path / "collection.tsv").write_text("".join(f"{pid}\t{text}\n" for pid, text in enumerate(plaid.texts)))
    assert "12 passages" in cli("import", plaid.directory, "--input", tmp_path / "collection.tsv", "--index", output)
    with ColBERTReranker(output) as reranker:
        assert [hit.docid for hit in reranker.search(plaid.texts[7])] == ["7"]
        assert reranker.text("4") == plaid.texts[4]


def test_import_skips_a_header_that_colbert_ai_indexed(plaid, output, tmp_path):
    rows = [f"{pid}\t{text}\tsky\n" for pid, text in enumerate(plaid.texts) if pid]
    (tmp_path / "collection.tsv").write_text("id\ttext\ttitle\n" + "".join(rows))
    import_index(plaid.directory, output, tmp_path / "collection.tsv", bm25=False)
    assert_scores(output, plaid, {str(pid): pid for pid in range(1, 12)})


@pytest.mark.parametrize("lists_removed", [True, False])
def test_import_skips_removed_passages_without_shifting_ids(plaid, output, lists_removed):
    live_pids = [pid for pid in range(12) if pid not in (0, 6)]
    plaid.remove(0)
    plaid.remove(6)
    import_index(
        plaid.directory,
        output,
        [plaid.passages[pid] for pid in (range(12) if lists_removed else live_pids)],
        bm25=False,
    )
    assert_scores(output, plaid, {f"p{pid}": pid for pid in live_pids})


def test_import_uses_ragatouille_ids_and_numbers_duplicates(plaid, output):
    docids = ["a", "a", "a", "007", 7, "b", "é", "b", "c", "d", "e", "f"]
    plaid.add_ragatouille_files(plaid.texts, dict(sorted(enumerate(docids), key=lambda pair: str(pair[0]))))
    import_index(plaid.directory, output, bm25=False)
    expected = ["a#0", "a#1", "a#2", "007", "7", "b#0", "é", "b#1", "c", "d", "e", "f"]
    assert_scores(output, plaid, {docid: pid for pid, docid in enumerate(expected)})


def test_import_matches_ragatouille_ids_after_a_deletion(plaid, output):
    plaid.remove(1)
    plaid.add_ragatouille_files(plaid.texts[:1] + plaid.texts[2:], {pid: f"d{pid}" for pid in range(12) if pid != 1})
    import_index(plaid.directory, output, bm25=False)
    assert_scores(output, plaid, {f"d{pid}": pid for pid in range(12) if pid != 1})


def test_import_rejects_ragatouille_texts_misaligned_by_a_second_deletion(plaid, output):
    texts = list(plaid.texts)
    for pid in (1, 6):
        plaid.remove(pid)
        del texts[pid]  # The second time, that position has passage 7.
    plaid.add_ragatouille_files(texts, {pid: f"d{pid}" for pid in range(12) if pid not in (1, 6)})
    with pytest.raises(ColBERTError, match=r"1 of 10 passages checked: .*passage 7 has 18 tokens, and 4 vectors"):
        import_index(plaid.directory, output, bm25=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda passages: None, "contains no ids and text"),
        (lambda passages: [], "has 0 passages"),
        (lambda passages: passages[:-1], "has 11 passages, and .* has 12"),
        (lambda passages: passages + passages, "has 24 passages"),
        (sorted, "does not match the vectors"),
        (lambda passages: [("same", text) for _, text in passages], "occurs twice"),
    ],
)
def test_import_rejects_another_collection(plaid, output, change, message):
    with pytest.raises(ColBERTError, match=message):
        import_index(plaid.directory, output, change(plaid.passages), bm25=False)
    assert not output.exists()


def test_import_accepts_a_moved_checkpoint(plaid, output, tmp_path, tiny_checkpoint):
    plaid.configure(checkpoint=str(tmp_path / "gone"))
    with pytest.raises(ColBERTError, match="use --encoder"):
        import_index(plaid.directory, output, plaid.passages, bm25=False)
    with pytest.raises(ColBERTError, match="48 dimensions, and the source has 32"):
        import_index(plaid.directory, output, plaid.passages, encoder=make_tiny_checkpoint(tmp_path / "other", dim=48))
    info = import_index(plaid.directory, output, plaid.passages, encoder=tiny_checkpoint, bm25=False)
    assert info.checkpoint == str(tiny_checkpoint)


def test_import_reports_a_different_query_length(plaid, output, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("colbert_pyserini"), "propagate", True)
    plaid.configure(query_maxlen=64)
    with caplog.at_level(logging.INFO, "colbert_pyserini"):
        import_index(plaid.directory, output, plaid.passages, bm25=False)
    assert "--query-length 64" in caplog.text


def test_import_cannot_overwrite_the_source(plaid):
    before = {path: path.read_bytes() for path in plaid.directory.iterdir()}
    with pytest.raises(ColBERTError, match="is not a ColBERT index"):
        import_index(plaid.directory, plaid.directory, plaid.passages, overwrite=True)
    assert {path: path.read_bytes() for path in plaid.directory.iterdir()} == before


@pytest.mark.parametrize("has_text", [True, False])
def test_get_token_vectors_recovers_token_ids_from_the_text(plaid, output, has_text):
    import_index(plaid.directory, output, iter(plaid.passages), bm25=has_text)
    with ColBERTReranker(output) as reranker:
        (window,) = reranker.get_token_vectors("p7")
        (sequence,) = reranker.encoder.tokenizer.tokenize_passages([plaid.texts[7]], "cut").windows.to_sequences()
    assert maxsim(plaid.query, window.vectors) == pytest.approx(plaid.scores[7], abs=0.01)
    assert window.token_ids.tolist() == [token_id if has_text else -1 for token_id in sequence.ids[sequence.token_mask]]
