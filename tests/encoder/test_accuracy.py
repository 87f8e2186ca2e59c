import numpy as np
import pytest

from colbert_pyserini.encoder.backends.accuracy import measure_deviation
from colbert_pyserini.encoder.backends.onnx.provider import OnnxProvider
from colbert_pyserini.encoder.backends.quantized.provider import QuantizedProvider


def compress_into_cone(vectors, fraction):
    """Return unit vectors for which every 1 - cosine is `fraction` of what it was."""
    unit = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    axis = np.full((*vectors.shape[:-1], 1), (1 - fraction) ** 0.5)
    return np.concatenate([unit * fraction**0.5, axis], axis=-1, dtype=np.float32)


@pytest.mark.parametrize(("noise", "is_usable"), [(0.001, True), (0.03, False)])
def test_deviation_is_independent_of_the_width_of_the_cone(noise, is_usable):
    rng = np.random.default_rng(0)
    expected = rng.standard_normal((20, 30, 64))
    actual = expected + noise * 8 * rng.standard_normal(expected.shape)
    wide, narrow = (
        measure_deviation(compress_into_cone(actual, fraction), compress_into_cone(expected, fraction), 10)
        for fraction in (1, 0.05)
    )
    assert narrow == pytest.approx(wide, rel=0.01)
    assert narrow.is_within(QuantizedProvider.tolerance) == is_usable
    assert not narrow.is_within(OnnxProvider.tolerance)


@pytest.mark.parametrize("wrong_value", [0, np.nan])
def test_deviation_of_one_wrong_token_exceeds_the_tolerance(wrong_value):
    expected = np.random.default_rng(0).standard_normal((20, 300, 64), np.float32) / 8
    actual = expected.copy()
    actual[-1, -1] = wrong_value
    assert not measure_deviation(actual, expected, 10).is_within(QuantizedProvider.tolerance)
