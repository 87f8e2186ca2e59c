import random

import pytest

from colbert_pyserini.lucene import LuceneIndex, update_index
from colbert_pyserini.records import Passage


@pytest.fixture(scope="session")
def words():
    return [f"{start}{end}" for start in ("ka", "lo", "mi", "nu", "po", "ra") for end in range(50)]


@pytest.fixture(scope="session")
def corpus(words):
    """Short texts from a small vocabulary, so that most scores tie, with docids in random order."""
    rng = random.Random(1)
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    docids = [f"{rng.choice(['', '0', 'é', 'ｚ', '😀'])}{number}" for number in rng.sample(range(10**5), 1500)]  # noqa: RUF001
    return [Passage(docid, " ".join(rng.choices(words, weights, k=rng.randint(2, 9)))) for docid in docids]


@pytest.fixture(scope="session")
def queries(words):
    rng = random.Random(2)
    return ["ka0", "the of", "unknown", "", *(" ".join(rng.choices(words, k=size)) for size in (1, 2, 3, 5, 9, 30))]


@pytest.fixture(scope="session")
def index_directory(tmp_path_factory, corpus):
    """An index of three segments, with some documents deleted."""
    path = tmp_path_factory.mktemp("lucene")
    deleted = [Passage(f"deleted{number}", passage.text) for number, passage in enumerate(corpus[:30])]
    generation = update_index(path, None, add=corpus[:700] + deleted[:15])
    generation = update_index(path, generation, add=deleted[15:] + corpus[700:1300])
    update_index(path, generation, add=corpus[1300:], delete=[passage.docid for passage in deleted])
    return path


@pytest.fixture(scope="session")
def index(index_directory):
    with LuceneIndex(index_directory) as index:
        yield index
