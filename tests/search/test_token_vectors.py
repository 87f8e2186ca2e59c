import numpy as np
import pytest

from colbert_pyserini import ColBERTIndex, ColBERTReranker, build_index
from colbert_pyserini.errors import MissingPassageError
from colbert_pyserini.kernels.maxsim_reference import maxsim
from colbert_pyserini.search.presets import SEARCHERS

QUERY = "green leaf"
LONG_TEXT = "a green car " + "the old road, " * 150 + "a red leaf"


def tokenize_windows(encoder, text):
    sequences = encoder.tokenizer.tokenize_passages([text], "split").windows.to_sequences()
    return [sequence.ids[sequence.token_mask].tolist() for sequence in sequences]


def assert_windows_reproduce_the_score(reranker, encoder, docid):
    (query,), windows = encoder.encode_queries([QUERY]), reranker.get_token_vectors(docid)
    (hit,) = reranker.rerank(query, [docid])
    assert max(maxsim(query, window.vectors) for window in windows) == pytest.approx(hit.score, abs=6e-4 * len(query))
    assert all(window.token_ids.shape == window.vectors.shape[:1] for window in windows)
    return windows


@pytest.mark.parametrize("options", [{}, {"code_bytes": 0}, {"pool_factor": 2}], ids=["compressed", "fp16", "pooled"])
def test_get_token_vectors_returns_all_windows_on_every_searcher(tmp_path, passages, tiny_encoder, options):
    info = build_index([*passages, ("long", LONG_TEXT)], tmp_path, encoder=tiny_encoder, **options)
    assert bool(info.uncompressed_vectors) == ("code_bytes" in options)
    index = ColBERTIndex(tmp_path, encoder=tiny_encoder)
    windows = assert_windows_reproduce_the_score(ColBERTReranker(index), tiny_encoder, "long")
    token_ids, expected = [window.token_ids.tolist() for window in windows], tokenize_windows(tiny_encoder, LONG_TEXT)
    assert len(windows) == len(expected) > 1
    if "pool_factor" in options:
        assert all(
            set(pooled) <= set(ids) and len(pooled) < len(ids) for pooled, ids in zip(token_ids, expected, strict=True)
        )
    else:
        assert token_ids == expected
    for searcher in (searcher_class(index) for searcher_class in SEARCHERS.values()):
        vectors = [window.vectors for window in searcher.get_token_vectors("long")]
        assert np.array_equal(np.concatenate(vectors), searcher.vectors("long"))
        with pytest.raises(MissingPassageError):
            searcher.get_token_vectors("absent")


def test_get_token_vectors_encodes_on_demand(tmp_path, index, passages, tiny_encoder):
    docid, text = passages[5]
    with ColBERTReranker.on_demand(index / "lucene", tmp_path, encoder=tiny_encoder) as reranker:
        windows = assert_windows_reproduce_the_score(reranker, tiny_encoder, docid)
    assert [window.token_ids.tolist() for window in windows] == tokenize_windows(tiny_encoder, text)
