"""MaxSim as the paper defines it. This is the specification that every kernel is tested against."""

import numpy as np


def maxsim(query: np.ndarray, passage: np.ndarray) -> float:
    """Return the sum, over the query's vectors, of the maximum dot product with any of the passage's vectors."""
    return float((query @ passage.T).max(axis=1).sum())
