"""Indexes whose vectors are pooled."""

import json

import numpy as np
import pytest
from checkpoints import make_tiny_checkpoint
from lifecycle import INITIAL, SMALL_BATCH
from sentence_transformers import MultiVectorEncoder
from sentence_transformers.multi_vector_encoder.modules import HierarchicalTokenPooling

from colbert_pyserini import ColBERTEncoder, ColBERTReranker, add_passages, build_index, index_info, sync_index
from colbert_pyserini.errors import InputError
from colbert_pyserini.store.snapshot import Store

LONG = ("long", "cat dog " * 200 + "the blue sky " + "cat dog " * 200)


def read_vectors(directory, docid):
    store = Store(directory)
    return np.concatenate(store.decode_passage(store.get_rows([docid])[0]))


def assert_same_vectors(actual, expected):
    differences = np.abs(actual[:, None] - np.asarray(expected)).max(axis=2)
    assert len(actual) == len(expected) and max(differences.min(axis=0).max(), differences.min(axis=1).max()) < 2e-3


def make_pooling_checkpoint(directory, **options):
    model = MultiVectorEncoder(str(make_tiny_checkpoint(directory / "base", spread=0.1)))
    model.append(HierarchicalTokenPooling(**options))
    model.save(str(directory / "pooling"), create_model_card=False)
    return directory / "pooling", model


def test_build_add_and_sync_pool_identically(tmp_path, tiny_encoder):
    text, options = INITIAL[0][1] + " the sea is blue", {"encoder": tiny_encoder}
    unpooled = build_index({"built": text}, tmp_path / "unpooled", bm25=False, **options)
    info = build_index({"built": text}, tmp_path / "index", bm25=False, pool_factor=2, **options)
    assert (unpooled.pool_factor, info.pool_factor, info.vectors) == (1, 2, 1 + (unpooled.vectors - 1) // 2)
    add_passages(info.path, {"added": text}, **options)
    assert sync_index(info.path, dict.fromkeys(("built", "added", "synced"), text), **options).pool_factor == 2
    for docid in ("added", "synced"):
        np.testing.assert_allclose(read_vectors(info.path, docid), read_vectors(info.path, "built"), atol=1e-3)
    vectors = tiny_encoder.encode_passages([text])
    precomputed = build_index(
        {"precomputed": text}, tmp_path / "precomputed", vectors=vectors, bm25=False, pool_factor=2, **options
    )
    assert_same_vectors(read_vectors(precomputed.path, "precomputed"), read_vectors(info.path, "built"))


def test_build_with_another_pool_factor_is_another_index(tmp_path, tiny_encoder):
    built = build_index(SMALL_BATCH, tmp_path, encoder=tiny_encoder, bm25=False)
    assert build_index(SMALL_BATCH, tmp_path, encoder=tiny_encoder, bm25=False, pool_factor=1) == built
    with pytest.raises(InputError, match="other passages or settings"):
        build_index(SMALL_BATCH, tmp_path, encoder=tiny_encoder, bm25=False, pool_factor=2)


@pytest.mark.parametrize("factor", [0, 0.5, -2, float("nan"), float("inf"), "many", True])
def test_build_rejects_an_invalid_pool_factor(tmp_path, tiny_encoder, factor):
    with pytest.raises(InputError, match="pool_factor"):
        build_index(SMALL_BATCH, tmp_path, encoder=tiny_encoder, pool_factor=factor)


def test_explanations_sum_to_the_score_and_mark_the_matching_words(tmp_path, tiny_encoder, small_chunks):
    texts = dict([*INITIAL, LONG, ("empty", ""), ("short", "A red apple, a blue sky and the cold sea at night.")])
    assert not build_index(texts, tmp_path, encoder=tiny_encoder, pool_factor=2).uncompressed_vectors
    reranker = ColBERTReranker(tmp_path, encoder=tiny_encoder)
    for hit in reranker.rerank("blue sky", ["short", "long", "empty"]):
        explanation, text = reranker.explain("blue sky", hit.docid), texts[hit.docid]
        contributions = [match.contribution for match in explanation.matches]
        assert sum(contributions) == pytest.approx(hit.score, abs=0.01)
        assert np.max(explanation.similarities, axis=1).tolist() == contributions
        assert explanation.to_html().count('class="top"') == len(contributions)
        if text:
            marked = [text[mark.start : mark.end] for mark in explanation.marks() if mark.query_tokens]
            assert marked == ["blue", "sky"] and "blue sky" in reranker.excerpts("blue sky", [hit])[0].text


@pytest.mark.parametrize(
    ("options", "expected_pool_factor"),
    [
        ({"pool_factor": 3, "num_protected_tokens": 2, "normalize_embeddings": False}, 3),
        ({"max_tokens": 6}, "checkpoint"),
    ],
)
def test_build_applies_the_checkpoints_pooling(tmp_path, options, expected_pool_factor):
    (checkpoint, reference_model), text = (
        make_pooling_checkpoint(tmp_path, **options),
        "why is the sky blue and the cold sea green at night",
    )
    encoder, (expected,) = (
        ColBERTEncoder(checkpoint, device="cpu", precision="fp32"),
        reference_model.encode_document([text]),
    )
    assert len(expected) == 6
    assert_same_vectors(encoder.encode_passages([text])[0], expected)
    score = reference_model.similarity(reference_model.encode_query(["sky"]), [expected]).item()
    assert encoder.rerank("sky", [text])[0].score == pytest.approx(score, abs=1e-3)

    def build(name, **build_options):
        return build_index({"a": text}, tmp_path / name, encoder=encoder, bm25=False, **build_options)

    assert build("default").pool_factor == expected_pool_factor
    assert_same_vectors(read_vectors(tmp_path / "default", "a"), expected)
    assert (build("none", pool_factor=1).vectors, build("half", pool_factor=2).vectors) == (15, 8)
    unit_vectors = np.asarray(expected / expected.norm(dim=1, keepdim=True))
    assert build("precomputed", vectors=[unit_vectors]).vectors == 6  # The checkpoint has pooled them.
    assert add_passages(tmp_path / "precomputed", {"b": text}, encoder=encoder).vectors == 12
    if expected_pool_factor == 3:
        assert build("same", vectors=[unit_vectors], pool_factor=3).vectors == 6
    for factor in (1, 2):
        with pytest.raises(InputError, match="has already pooled"):
            build("contradicted", vectors=[unit_vectors], pool_factor=factor)


def test_encoder_rejects_a_checkpoint_that_pools_queries(tmp_path):
    with pytest.raises(InputError, match="pools the vectors of queries"):
        ColBERTEncoder(make_pooling_checkpoint(tmp_path, pool_factor=2, tasks=["query", "document"])[0])


def test_cli_sets_changes_and_shows_the_pool_factor(cli, tmp_path, tiny_checkpoint):
    (collection := tmp_path / "c.tsv").write_text("a\tthe sky is blue and the sea is green\n")
    index = "--index", tmp_path / "index"
    cli("index", *index, "--input", collection, "--encoder", tiny_checkpoint, "--precision", "fp32", "--pool-factor", 2)
    assert json.loads(cli("info", *index, "--format", "json"))["pool_factor"] == 2
    assert "4 vectors" in cli("recompress", *index, "--pool-factor", 3)
    assert index_info(index[1]).pool_factor == 3 and "pool factor             3\n" in cli("info", *index)
