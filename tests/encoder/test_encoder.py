import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checkpoints import VOCABULARY, WORDS, make_tiny_checkpoint

from colbert_pyserini.encoder import ColBERTEncoder, tokenizer
from colbert_pyserini.errors import InputError, SetupError
from colbert_pyserini.kernels.maxsim_reference import maxsim
from colbert_pyserini.utils.limits import MAX_PASSAGE_CHARACTERS, MAX_QUERY_CHARACTERS


def make_text(count, seed=0):
    return " ".join(np.random.default_rng(seed).choice(WORDS, count))


@pytest.fixture(scope="module")
def encoder(tiny_checkpoint):
    return ColBERTEncoder(tiny_checkpoint, device="cpu", passage_length=20)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("method", ["encode_queries", "encode_passages"])
def test_vectors_are_independent_of_batch_and_thread_count(tiny_checkpoint, precision, method):
    texts = [make_text(count, seed) for seed, count in enumerate([0, 1, 5, 5, 5, 5, 5, 5, 40, 40, 300])]
    single_threaded, multi_threaded = (
        ColBERTEncoder(tiny_checkpoint, device="cpu", precision=precision, threads=threads) for threads in (1, 3)
    )
    for text, vectors in zip(texts, getattr(single_threaded, method)(texts), strict=True):
        np.testing.assert_array_equal(vectors, getattr(multi_threaded, method)([text])[0], strict=True)


def test_new_encoder_is_thread_safe(tiny_checkpoint, encoder):
    texts = [make_text(seed % 9, seed) for seed in range(64)]
    new_encoder = ColBERTEncoder(tiny_checkpoint, device="cpu", precision=encoder.precision)
    with ThreadPoolExecutor(8) as pool:
        shared = list(pool.map(lambda text: new_encoder.encode_queries([text])[0], texts))
    np.testing.assert_array_equal(shared, encoder.encode_queries(texts))


def test_short_query_is_padded_and_long_query_is_not_truncated(encoder):
    assert encoder.query_tokens("why") == ["[CLS]", "[unused0]", "why", "[SEP]"] + ["[MASK]"] * 28
    assert encoder.query_tokens(make_text(100))[2:-1] == make_text(100).split()
    assert [len(vectors) for vectors in encoder.encode_queries(["why", make_text(100), make_text(509)])] == [
        32,
        103,
        512,
    ]


@pytest.mark.parametrize(("dim", "length"), [(48, 8), (64, 48), (96, 300)])
def test_encoder_supports_other_dimensions_and_query_lengths(tmp_path, dim, length):
    encoder = ColBERTEncoder(make_tiny_checkpoint(tmp_path, dim), query_length=length)
    vectors = np.array(encoder.encode_queries(["why", make_text(600)]))
    assert (vectors.shape, vectors.dtype, encoder.dim) == ((2, length, dim), np.float32, dim)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=-1), 1, atol=1e-5)
    assert encoder.query_tokens(make_text(600))[-1] == "[SEP]"


@pytest.mark.parametrize("count", [510, 1_018, 1_500])
def test_query_beyond_the_position_limit_repeats_no_token(encoder, count):
    text = make_text(count)
    short, long = encoder.encode_queries(["why", text])
    tokens = encoder.query_tokens(text)
    assert (len(short), len(long)) == (32, len(tokens))
    assert [token for token in tokens if token[0] != "["] == text.split()
    np.testing.assert_array_equal(long[:512], encoder.encode_queries([make_text(509)])[0])


def test_query_length_checkpoint_uses_the_published_length(tmp_path):
    encoder = ColBERTEncoder(make_tiny_checkpoint(tmp_path, query_maxlen=24), query_length="checkpoint")
    assert [encoder.query_length, *map(len, encoder.encode_queries(["why", make_text(600)]))] == [24, 24, 24]


def test_spelled_out_special_token_is_ordinary_text(encoder):
    spelled, spaced = (
        "a [PAD] [SEP] [MASK] [CLS] [UNK] [unused0] b",
        "a [ pad ] [ sep ] [ mask ] [ cls ] [ unk ] [ unused0 ] b",
    )
    np.testing.assert_array_equal(*encoder.encode_queries([spelled, spaced]))
    np.testing.assert_array_equal(*encoder.encode_passages([spelled, spaced]))
    assert encoder.encode_windows(["\u0e01"]).token_ids[2] == encoder.unknown_id == VOCABULARY.index("[UNK]")


@pytest.mark.parametrize("long_passages", ["split", "cut"])
@pytest.mark.parametrize(
    "text", [make_text(300), " " * 300 + make_text(30).replace(" ", "ing,  \n ") + " " * 300, "?" * 500]
)
def test_tokenizing_in_pieces_yields_the_same_tokens(encoder, monkeypatch, text, long_passages):
    expected = encoder.passage_tokens(text, long_passages), encoder.encode_windows([text], long_passages)
    monkeypatch.setattr(tokenizer, "_PIECE_CHARACTERS", 40)
    assert encoder.passage_tokens(text, long_passages) == expected[0]
    encoded = encoder.encode_windows([text], long_passages)
    assert (encoded.truncated_count, encoded.token_ids.tolist()) == (
        expected[1].truncated_count,
        expected[1].token_ids.tolist(),
    )


def test_peak_memory_is_independent_of_text_length(encoder, monkeypatch):
    monkeypatch.setattr("colbert_pyserini.encoder.colbert._MAX_TOKENS_PER_CALL", 1_000)
    text = make_text(4_000)
    for operation in (
        lambda: encoder.encode_windows([text * 50] * 4, "cut"),
        lambda: encoder.rerank("sky", [text] * 10),
    ):
        tracemalloc.start()
        operation()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 4e6  # All the vectors of the second would take 6 MB.


def test_non_finite_vectors_raise_for_queries_and_reranking(encoder, monkeypatch):
    def encode_with_nan(batch, encode=encoder.backend.encode):
        return np.where(batch.ids[batch.token_mask, None] == VOCABULARY.index("cat"), np.nan, encode(batch))

    monkeypatch.setattr(encoder.backend, "encode", encode_with_nan)
    with pytest.raises(SetupError, match="not finite for the query 'a cat'"):
        encoder.encode_queries(["sky", "a cat"])
    with pytest.raises(SetupError, match="not finite for the passage 'the cat'"):
        encoder.rerank("sky", ["dog", "the cat"])


def test_long_passage_is_split_without_losing_tokens(encoder):
    text = make_text(17 * 3)
    encoded = encoder.encode_windows(["", text, "?!", "sky"])
    assert encoded.window_counts.tolist() == [1, 3, 1, 1]
    assert encoded.window_lengths.tolist() == [3, 20, 20, 20, 3, 4]
    assert encoded.truncated_count == 0
    tokens = [VOCABULARY[token] for token in encoded.token_ids]
    assert [token for token in tokens if token[0] != "["] == [*text.split(), "sky"]
    np.testing.assert_array_equal(encoder.encode_passages([text])[0], encoded.vectors[3:63])
    np.testing.assert_array_equal(encoder.encode_passages([" ".join(text.split()[34:])])[0], encoded.vectors[43:63])


def test_encode_windows_counts_truncated_passages(encoder):
    encoded = encoder.encode_windows([make_text(17), make_text(18), make_text(500)], "cut")
    assert (encoded.truncated_count, encoded.window_lengths.tolist()) == (2, [20, 20, 20])


def test_empty_input_returns_no_vectors(encoder):
    assert encoder.encode_queries([]) == encoder.encode_passages(iter([])) == encoder.rerank("sky", []) == []
    assert encoder.encode_windows([]).vectors.shape == (0, 32)


@pytest.mark.parametrize("long_passages", ["split", "cut"])
def test_passage_tokens_align_with_vectors_and_characters(encoder, long_passages):
    text = "  The SKY,\tscattering (light)!\r\n" * 6
    windows, encoded = encoder.passage_tokens(text, long_passages), encoder.encode_windows([text], long_passages)
    assert [len(window) for window in windows] == encoded.window_lengths.tolist()
    spans = [span for window in windows for span in window]
    assert [token for token, _, _ in spans] == [VOCABULARY[token] for token in encoded.token_ids]
    for token, start, end in spans:
        assert text[start:end].lower() == ("" if token[0] == "[" else token.removeprefix("##"))


def test_rerank_scores_a_text_as_its_best_window(encoder):
    relevant_text = "the blue sky " * 4
    hits = encoder.rerank("blue sky", ["cat", "dog " * 17 + relevant_text, "cat"])
    assert [hit.docid for hit in hits] == ["1", "0", "2"]
    assert hits[0].score == maxsim(encoder.encode_queries(["blue sky"])[0], encoder.encode_passages([relevant_text])[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda encoder: encoder.encode_queries(None), "list of texts, got None"),
        (lambda encoder: encoder.rerank("sky", {"d1": "text"}), "not dict"),
        (lambda encoder: encoder.rerank(["sky"], ["text"]), "not list"),
        (lambda encoder: encoder.passage_tokens(3), "not int"),
        (lambda encoder: encoder.encode_queries([" " * (MAX_QUERY_CHARACTERS + 1)]), "limit is 100,000"),
        (lambda encoder: encoder.encode_passages([" " * (MAX_PASSAGE_CHARACTERS + 1)]), "limit is 10,000,000"),
        (lambda encoder: encoder.encode_queries("one text"), "list of texts"),
        (lambda encoder: encoder.encode_passages([None]), "not NoneType"),
        (lambda encoder: encoder.encode_queries(["\ud800"]), "Unicode"),
        (lambda encoder: encoder.encode_passages(["a", "\ud800"]), "Unicode"),
        (lambda encoder: encoder.encode_passages(["a"], "drop"), "split or cut"),
    ],
)
def test_invalid_texts_are_rejected(encoder, call, message):
    with pytest.raises(InputError, match=message):
        call(encoder)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"query_length": 3}, "4 to 512"),
        ({"passage_length": 513}, "4 to 512"),
        ({"passage_length": 0}, "4 to 512"),
        ({"precision": "fp16"}, "auto, fp32, int8"),
        ({"threads": 0}, "1 or more"),
        ({"threads": "2"}, "1 or more"),
        ({"query_length": "long"}, 'or "checkpoint"'),
        ({"passage_length": 20.5}, "4 to 512"),
        ({"trust_remote_code": "no"}, "True or False"),
        ({"checkpoint": None}, "not None"),
        ({"checkpoint": "a\0b"}, "neither a directory"),
    ],
)
def test_invalid_settings_are_rejected(tiny_checkpoint, setting, message):
    with pytest.raises(InputError, match=message):
        ColBERTEncoder(**{"checkpoint": tiny_checkpoint, "device": "cpu"} | setting)
