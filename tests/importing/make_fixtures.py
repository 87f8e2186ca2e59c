"""Write the indexes in fixtures/ with the real colbert-ai, from synthetic vectors. Run in that package's environment.

    PYTHONPATH=. python tests/importing/make_fixtures.py

`expected.npz` in each index contains the vectors that colbert-ai decodes, a query, and its scores for that query.
"""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from colbert.data import Collection
from colbert.infra import ColBERTConfig

from scripts.benchmarks.systems.plaid import open_index, write_index

LENGTHS = [5, 21, 4, 12, 30, 7, 18, 4, 26, 9, 15, 6]
PASSAGES_PER_CHUNK = 5
DIM = 32


def make_unit_vectors(random, count):
    """Return vectors in a cone, like a model's: on a CPU colbert-ai clamps a negative maximum to 0."""
    vectors = random.standard_normal((count, DIM)) + 0.7
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def write_fixture(directory, nbits):
    random = np.random.default_rng(nbits)
    passages = [make_unit_vectors(random, length) for length in LENGTHS]
    shutil.rmtree(directory, ignore_errors=True)
    with mock.patch.object(Collection, "get_chunksize", return_value=PASSAGES_PER_CHUNK):
        write_index(passages, directory, nbits=nbits, checkpoint="models/moved", doc_maxlen=40, query_maxlen=32)
    index, query = open_index(directory), make_unit_vectors(random, 16)
    pids = list(range(len(LENGTHS)))
    scores = dict(zip(*index.rank(ColBERTConfig(), torch.from_numpy(query)[None], pids=pids), strict=True))
    vectors = index.lookup_pids(torch.tensor(pids), out_device="cpu")[0].half().numpy()
    np.savez(directory / "expected.npz", vectors=vectors, query=query, scores=[scores[pid] for pid in pids])
    for name in ("plan.json", "ivf.pid.pt", "avg_residual.pt"):
        (directory / name).unlink()
    # Remove the settings that contain local paths.
    metadata = json.loads((directory / "metadata.json").read_text())
    metadata["config"] |= {"root": "experiments", "index_path": None, "name": "fixture"}
    (directory / "metadata.json").write_text(json.dumps(metadata) + "\n")


if __name__ == "__main__":
    for bits in (1, 2, 4):
        write_fixture(Path(__file__).parent / "fixtures" / f"nbits{bits}", bits)
