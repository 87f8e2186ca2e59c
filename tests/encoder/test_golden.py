"""Agreement with Stanford's colbert-ai on the real checkpoint."""

import itertools
import json

import numpy as np
import pytest

from colbert_pyserini.encoder import ColBERTEncoder


@pytest.fixture(scope="module")
def golden(data_directory):
    """Without the two texts that spell out special tokens, which only colbert-ai reads as tokens."""
    cases = json.loads((data_directory / "reference/golden.json").read_bytes())
    cases = {
        text_type: [case for case in cases[text_type] if "[MASK]" not in case["text"]]
        for text_type in ("queries", "passages")
    }
    return cases, np.load(data_directory / "reference/golden.npz")


@pytest.fixture(scope="module")
def encoder(golden):
    return ColBERTEncoder(device="cpu", precision="fp32", query_length=32)


def test_queries_match_colbert_ai(encoder, golden):
    cases, vectors = golden[0]["queries"], golden[1]
    texts = [case["text"] for case in cases]
    sequences = encoder.tokenizer.tokenize_queries(texts).windows.to_sequences()
    for case, tokens, actual in zip(cases, sequences, encoder.encode_queries(texts), strict=True):
        assert tokens.ids.tolist() == case["token_ids"]
        assert tokens.key_count == sum(case["attention_mask"])
        np.testing.assert_allclose(actual, vectors[case["vectors"]], atol=1e-4, strict=True)


def test_passages_match_colbert_ai(encoder, golden):
    cases, vectors = golden[0]["passages"], golden[1]
    encoded = encoder.encode_windows([case["text"] for case in cases], "cut")
    expected_ids = [token for case in cases for token in itertools.compress(case["token_ids"], case["kept"])]
    assert encoded.token_ids.tolist() == expected_ids
    assert encoded.window_lengths.tolist() == [sum(case["kept"]) for case in cases]
    assert encoded.truncated_count == 1
    expected = np.concatenate([vectors[case["vectors"]] for case in cases])
    np.testing.assert_allclose(encoded.vectors, expected, atol=1e-4, strict=True)


def test_fingerprint_matches_existing_indexes(encoder):
    assert encoder.fingerprint == "5d1bc4d170983f9624b7451cab94e02c"


def test_int8_is_accurate_and_independent_of_the_batch(golden):
    encoder = ColBERTEncoder(device="cpu", precision="int8", query_length=32)
    for text_type, encode in (
        ("queries", encoder.encode_queries),
        ("passages", lambda texts: encoder.encode_passages(texts, "cut")),
    ):
        texts = [case["text"] for case in golden[0][text_type]]
        vectors = np.concatenate(encode(texts * 2)[: len(texts)])
        cosines = np.vecdot(vectors, np.concatenate([golden[1][case["vectors"]] for case in golden[0][text_type]]))
        assert cosines.mean() > 0.999
        assert cosines.min() > 0.97
        np.testing.assert_array_equal(vectors, np.concatenate([encode([text])[0] for text in texts]))
