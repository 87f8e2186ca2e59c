"""Query vectors that stay on the GPU between the encoder and the scorer."""

import itertools
from collections.abc import Callable

import numpy as np
import torch

from colbert_pyserini.gpu.stream import Stream


class DeviceQueries:
    """A batch of query vectors whose encoding may still be queued on `stream`.

    Query i is `vectors[starts[i] : starts[i + 1]]`, and any later rows are padding. `is_rounded_up` is whether the row
    count is a result of `round_up_capacity`, as a scoring graph needs. `check` raises for vectors that are not finite.
    """

    def __init__(
        self,
        stream: Stream,
        vectors: torch.Tensor,
        starts: np.ndarray,
        check: Callable[[list[np.ndarray]], None],
        *,
        is_rounded_up: bool,
    ) -> None:
        self.is_rounded_up = is_rounded_up
        self.stream, self.vectors, self.starts, self._check = stream, vectors, starts, check
        self._arrays: list[np.ndarray] | None = None

    def copy_to_host(self) -> list[np.ndarray]:
        """Return each query's vectors, for stages that run on the host. Only the first call waits for the GPU."""
        if self._arrays is None:
            with self.stream:
                wait = self.stream.fetch(self.vectors)
            vectors = wait()
            arrays = [vectors[start:end] for start, end in itertools.pairwise(self.starts.tolist())]
            self._check(arrays)
            self._arrays = arrays
        return self._arrays
