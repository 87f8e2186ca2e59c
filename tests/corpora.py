"""Synthetic collections, and indexes of them that tests may read but not modify."""

import random
import shutil

import numpy as np
import pytest
from checkpoints import WORDS


def make_passages(count, seed=0, *, prefix="d", words=WORDS, lengths=(3, 20, 50, 90)):
    rng = random.Random(seed)
    return [(f"{prefix}{n}", " ".join(rng.choices(words, k=rng.choice(lengths)))) for n in range(count)]


def make_unit_vectors(rng, count, dim):
    vectors = rng.standard_normal((count, dim), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.fixture(scope="session")
def tiny_encoder(tiny_checkpoint):
    from colbert_pyserini import ColBERTEncoder

    return ColBERTEncoder(tiny_checkpoint, device="cpu", precision="fp32")


@pytest.fixture(scope="session")
def passages():
    """Enough to train a codec on. The last ten need several windows."""
    return make_passages(1500) + make_passages(10, 1, prefix="long", lengths=(400,))


@pytest.fixture(scope="session")
def index(tmp_path_factory, passages, tiny_encoder):
    """The directory of a compressed index of `passages`."""
    from colbert_pyserini import build_index

    directory = tmp_path_factory.mktemp("index")
    build_index(passages, directory, encoder=tiny_encoder)
    return directory


@pytest.fixture
def index_copy(index, tmp_path):
    """A copy of `index` that a test may modify."""
    return shutil.copytree(index, tmp_path / "copied")


@pytest.fixture(scope="session")
def updated_index(index, passages, tiny_encoder, tmp_path_factory):
    """`index` after additions and deletions, with metadata, and with duplicates of a passage, whose scores tie."""
    from colbert_pyserini import add_passages, delete_passages

    directory = shutil.copytree(index, tmp_path_factory.mktemp("updated") / "index")
    duplicates = [(f"{prefix}{n}", passages[1][1]) for n in range(15) for prefix in "az"]
    added = enumerate(make_passages(60, 2) + duplicates)
    records = [{"id": docid, "text": text, "odd": n % 2} for n, (docid, text) in added]
    add_passages(directory, records, encoder=tiny_encoder)
    delete_passages(directory, ["d100", "d1400", "a3"])
    return directory
