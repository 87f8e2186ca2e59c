import pytest
from msgspec.structs import replace

from colbert_pyserini.config import EncoderSettings
from colbert_pyserini.encoder import load_encoder
from colbert_pyserini.errors import InputError, InvalidIndexError
from colbert_pyserini.store.manifest import Encoding

SETTINGS = EncoderSettings(device="cpu", precision="fp32", query_length=16)


@pytest.fixture(scope="module")
def encoder(tiny_checkpoint):
    return load_encoder(tiny_checkpoint, SETTINGS, passage_length=40)


@pytest.fixture
def encoding(encoder):
    return Encoding(encoder.checkpoint, encoder.fingerprint, "fp32", encoder.dim, 50, "split", 16)


def test_load_encoder_applies_the_settings(encoder):
    assert (encoder.device, encoder.precision, encoder.query_length, encoder.passage_length) == ("cpu", "fp32", 16, 40)


def test_load_encoder_defaults_to_the_checkpoint_and_passage_length_of_the_index(encoding):
    encoder = load_encoder(None, SETTINGS, encoding)
    assert (encoder.checkpoint, encoder.passage_length) == (encoding.checkpoint, 50)


def test_load_encoder_returns_an_open_encoder_unchanged(encoder, encoding):
    assert load_encoder(encoder, EncoderSettings(precision="int8"), encoding) is encoder
    assert load_encoder(encoder, SETTINGS, replace(encoding, fingerprint=None), passage_length=40) is encoder


def test_load_encoder_rejects_other_lengths_for_an_open_encoder(encoder):
    with pytest.raises(InputError, match="query_length=16, but query_length=32"):
        load_encoder(encoder, EncoderSettings(query_length="checkpoint"))
    with pytest.raises(InputError, match="passage_length=40, but passage_length=50"):
        load_encoder(encoder, passage_length=50)


@pytest.mark.parametrize("difference", [{"fingerprint": "0" * 32}, {"fingerprint": None, "dim": 48}])
def test_load_encoder_rejects_a_checkpoint_that_differs_from_the_index(encoder, encoding, difference):
    for argument in (encoder, encoder.checkpoint):
        with pytest.raises(InvalidIndexError, match="is not the one that this index was built with"):
            load_encoder(argument, SETTINGS, replace(encoding, **difference))


def test_load_encoder_needs_a_checkpoint_for_an_index_built_from_vectors(encoding):
    with pytest.raises(InputError, match="built from vectors"):
        load_encoder(None, SETTINGS, replace(encoding, checkpoint=None))


def test_load_encoder_rejects_other_types():
    with pytest.raises(InputError, match="or a ColBERTEncoder; got 3"):
        load_encoder(3)
