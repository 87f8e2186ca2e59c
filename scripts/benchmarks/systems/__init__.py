"""The code that is timed in a process of its own. `environments.run_system` calls these functions by name."""

from pathlib import Path
from typing import Any

import numpy as np

type SearchCases = list[tuple[int, dict[str, Any]]]
"""Pairs of k and a system's search options."""


def load_passage_vectors(directory: Path, dtype: type | None = None) -> list[np.ndarray]:
    """Return each passage's vectors: memory-mapped from the fp16 file, or in memory as `dtype`."""
    vectors: np.ndarray = np.asarray(np.load(directory / "vectors.npy", mmap_mode="r"), dtype)
    return np.split(vectors, np.load(directory / "doclens.npy").cumsum()[:-1])
