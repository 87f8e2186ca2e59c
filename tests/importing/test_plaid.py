from pathlib import Path

import numpy as np
import pytest
import torch

from colbert_pyserini import ColBERTError, import_index
from colbert_pyserini.importing.plaid import DecodedPassages, PlaidIndex


@pytest.mark.parametrize("plaid", [1, 2, 4], indirect=True)
def test_decoded_vectors_equal_those_of_colbert_ai(plaid):
    order = np.random.default_rng(0).permutation(len(plaid.vectors))
    for pid, vectors in zip(order, DecodedPassages(PlaidIndex(plaid.directory), order), strict=True):
        np.testing.assert_allclose(vectors, plaid.vectors[pid], atol=3e-4)  # The fixtures are in fp16.


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["centroids.pt", "buckets.pt", "0.codes.pt", "2.residuals.pt"])
def test_import_rejects_a_pickle_that_would_run_code(plaid, tmp_path, name):
    torch.save(TouchOnUnpickle(tmp_path / "ran"), plaid.directory / name)
    with pytest.raises(ColBERTError, match=f"{name}.*objects other than tensors"):
        import_index(plaid.directory, tmp_path / "output", plaid.passages, bm25=False)
    assert not (tmp_path / "ran").exists()


def modify_tensor(change):
    return lambda path: torch.save(change(torch.load(path)), path)


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("metadata.json", Path.unlink, "not a finished index"),
        ("metadata.json", lambda path: path.write_text("{"), "metadata.json"),
        ("metadata.json", lambda path: path.write_text(path.read_text().replace('bits": 2', 'bits": 3')), "nbits"),
        ("doclens.1.json", Path.unlink, "doclens.1.json"),
        ("doclens.1.json", lambda path: path.write_text("[7, -18, 4, 26, 9]"), "doclens.1.json"),
        ("1.codes.pt", Path.unlink, "1.codes.pt: it is missing"),
        ("1.codes.pt", modify_tensor(lambda codes: codes[1:]), "1.codes.pt.*does not match"),
        ("1.codes.pt", modify_tensor(lambda codes: codes - 1000), "refers to a centroid"),
        ("1.codes.pt", modify_tensor(lambda codes: codes + 1000), "refers to a centroid"),
        ("2.residuals.pt", lambda path: path.write_bytes(path.read_bytes()[:400]), "2.residuals.pt: it is corrupt"),
        ("2.residuals.pt", modify_tensor(torch.Tensor.float), "2.residuals.pt.*does not match"),
        ("centroids.pt", modify_tensor(lambda centroids: centroids[:, 1:]), "centroids.pt.*does not match"),
        ("centroids.pt", modify_tensor(lambda centroids: centroids * np.nan), "centroids.pt.*NaN"),
    ],
)
def test_import_names_a_corrupt_file_and_leaves_no_output(plaid, tmp_path, name, corrupt, message):
    corrupt(plaid.directory / name)
    with pytest.raises(ColBERTError, match=message):
        import_index(plaid.directory, tmp_path / "output", plaid.passages, bm25=False)
    assert not (tmp_path / "output").exists()
