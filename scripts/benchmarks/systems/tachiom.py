"""TACHIOM, from its wheel."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tachiom import Tachiom

from scripts.benchmarks.systems import SearchCases
from scripts.benchmarks.timing import Timing, time_repeats, time_warm_calls


def time_build(vectors: Path, index: Path, **settings: Any) -> Timing:
    """Time a build. `settings` are those of `Tachiom.build`."""
    index.mkdir(parents=True)
    paths = [str(vectors / f"{name}.npy") for name in ("vectors", "token_ids", "doclens")]
    return time_repeats(lambda: Tachiom.build(*paths, **settings).save(str(index / "index.bin")))


def time_search(index: Path, queries: list[np.ndarray], cases: SearchCases) -> list[Timing]:
    """Time a search for each of `cases`. Outputs are rows."""
    searcher = Tachiom.load(str(index / "index.bin"))
    timings = [time_warm_calls(partial(searcher.search, k=k, **options), queries, 0.3) for k, options in cases]
    return [timing.map_outputs(lambda output: output[1][np.isfinite(output[0])].tolist()) for timing in timings]
