"""`fast-plaid`, with the same 2-bit residuals as PLAID."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import torch
from fast_plaid.search import FastPlaid

from scripts.benchmarks.systems import SearchCases, load_passage_vectors
from scripts.benchmarks.timing import Timing, time_repeats, time_warm_calls


def time_build(vectors: Path, index: Path, plaid_index: Path | None = None) -> Timing:
    """Time a build or, if `plaid_index` is given, a conversion of PLAID's centroids, codes and posting lists."""
    if plaid_index:
        return time_repeats(partial(_convert_index, plaid_index, index))
    passages = list(map(torch.from_numpy, load_passage_vectors(vectors, np.float32)))
    return Timing(time_repeats(lambda: FastPlaid(str(index), device="cpu").create(passages, nbits=2)).seconds)


def _convert_index(source: Path, index: Path) -> None:
    index.mkdir(parents=True)
    arrays = dict(zip(("bucket_cutoffs", "bucket_weights"), torch.load(source / "buckets.pt"), strict=True))
    arrays |= zip(("ivf", "ivf_lengths"), torch.load(source / "ivf.pid.pt"), strict=True)
    for pattern in ("centroids.pt", "avg_residual.pt", "*.codes.pt", "*.residuals.pt"):
        arrays |= {path.stem: torch.load(path) for path in source.glob(pattern)}
    for name, array in arrays.items():
        np.save(index / f"{name}.npy", (array.long() if name.endswith(".codes") else array).numpy())
    for path in source.glob("doclens.*.json"):
        shutil.copy(path, index)
    metadata = json.loads((source / "metadata.json").read_text())
    (index / "metadata.json").write_text(json.dumps(metadata | {"nbits": metadata.pop("config")["nbits"]}))


def time_search(index: Path, queries: list[np.ndarray], cases: SearchCases) -> list[Timing]:
    """Time a search for each of `cases`. Outputs are rows."""
    searcher = FastPlaid(str(index), device="cpu")
    tensors = [torch.from_numpy(query)[None] for query in queries]
    searches = [partial(searcher.search, top_k=k, show_progress=False, **options) for k, options in cases]
    return [time_warm_calls(search, tensors).map_outputs(lambda hits: list(dict(hits[0]))) for search in searches]
