"""PLAID, as `colbert-ai` builds and searches it. Only its encoder is replaced, by precomputed vectors."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from colbert.indexing import collection_indexer
from colbert.infra import ColBERTConfig
from colbert.modeling.colbert import ColBERT
from colbert.search.index_storage import IndexScorer

from scripts.benchmarks.systems import SearchCases, load_passage_vectors
from scripts.benchmarks.timing import Timing, time_repeats, time_warm_calls


def write_index(passages: Sequence[np.ndarray], index: Path, **settings: Any) -> None:
    """Build an index of each passage's vectors. `settings` are those of `ColBERTConfig`."""

    def encode_passages(rows: list[str]) -> tuple[torch.Tensor, list[int]]:
        batch = [passages[int(row)] for row in rows]
        return torch.from_numpy(np.concatenate(batch, dtype=np.float32)), list(map(len, batch))

    index.mkdir(parents=True)
    config = ColBERTConfig(index_path=str(index), dim=passages[0].shape[1], **settings)
    with mock.patch.object(collection_indexer, "Checkpoint"):
        indexer = collection_indexer.CollectionIndexer(config, list(map(str, range(len(passages)))), verbose=0)
    indexer.encoder.encode_passages = encode_passages
    indexer.run([[None]])


def open_index(index: Path) -> IndexScorer:
    """Open an index on the CPU."""
    ColBERT.try_load_torch_extensions(False)
    return IndexScorer(str(index), use_gpu=False)


def time_build(vectors: Path, index: Path, **settings: Any) -> Timing:
    """Time a build with 2-bit residuals."""
    return time_repeats(partial(write_index, load_passage_vectors(vectors), index, nbits=2, **settings))


def time_maxsim(index: Path, queries: list[np.ndarray], candidates: list[np.ndarray]) -> Timing:
    """Time the scoring of each query's candidate rows. Outputs are scores, in the candidates' order."""
    scorer, config = open_index(index), ColBERTConfig()
    jobs = [(torch.from_numpy(query)[None], rows.tolist()) for query, rows in zip(queries, candidates, strict=True)]
    timing = time_warm_calls(lambda job: (job[1], scorer.rank(config, job[0], pids=job[1])), jobs)
    return timing.map_outputs(lambda output: list(map(dict(zip(*output[1], strict=True)).get, output[0])))


def time_search(index: Path, queries: list[np.ndarray], cases: SearchCases) -> list[Timing]:
    """Time a search for each of `cases`. Outputs are rows."""
    scorer, tensors = open_index(index), [torch.from_numpy(query)[None] for query in queries]

    def time_case(k: int, config: ColBERTConfig) -> Timing:
        return time_warm_calls(lambda query: scorer.rank(config, query)[0][:k], tensors)

    return [time_case(k, ColBERTConfig(**options)) for k, options in cases]
