"""The base classes of the CPU back ends, and the torch reference.

No CPU back end pads a sequence, so a text's vectors are independent of the rest of its batch.
"""

import threading
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, override

import numpy as np

from colbert_pyserini.encoder.backends.base import BackendProvider, BackendRequest, EncoderBackend
from colbert_pyserini.encoder.sequences import TokenBatch, TokenSequence, Vectors
from colbert_pyserini.utils.parallel import MAX_THREADS_PER_SEQUENCE

if TYPE_CHECKING:
    from colbert_pyserini.encoder.checkpoint.model import ColBERTModel

_MAX_BATCH_TOKENS = 256


class CPUBackend(EncoderBackend):
    """A back end that computes the vectors of each sequence as a separate array."""

    device = "cpu"

    @abstractmethod
    def encode_sequences(self, sequences: Sequence[TokenSequence]) -> list[Vectors]:
        """Return a unit vector for every token of each sequence, whether or not it is in the token mask."""

    @override
    def encode(self, batch: TokenBatch) -> Vectors:
        return np.concatenate(self.encode_sequences(batch.to_sequences())).compress(batch.token_mask, axis=0)


class ThreadedBackend(CPUBackend):
    """Spreads a single sequence over the threads. Many sequences run as one batch per thread, with no barriers."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._active_callers: set[int] = set()

    @abstractmethod
    def get_batch_key(self, sequence: TokenSequence) -> Hashable:
        """Return a key that is equal for sequences that can share a batch without padding."""

    @abstractmethod
    def run_batch(self, batch: Sequence[TokenSequence], threads: int) -> Sequence[Vectors]:
        """Return the vectors of sequences that have the same batch key, computed on `threads` threads."""

    @override
    def encode_sequences(self, sequences: Sequence[TokenSequence]) -> list[Vectors]:
        if len(sequences) == 1:
            return [self._run_single(sequences[0])]
        batches = self._plan_batches(sequences)
        vectors: dict[int, Vectors] = {}
        with ThreadPoolExecutor(self.threads) as pool:
            map_batches = pool.map if threading.main_thread().is_alive() else map  # Pools close with the main thread.
            results = map_batches(lambda batch: self.run_batch([sequences[index] for index in batch], 1), batches)
            for batch, result in zip(batches, results, strict=True):
                vectors.update(zip(batch, result, strict=True))
        return [vectors[index] for index in range(len(sequences))]

    def _run_single(self, sequence: TokenSequence) -> Vectors:
        self._active_callers.add(threading.get_ident())
        try:
            # Concurrent callers, as in a server, already fill the cores, so more threads would only add contention.
            threads = min(self.threads, MAX_THREADS_PER_SEQUENCE) if len(self._active_callers) == 1 else 1
            return self.run_batch([sequence], threads)[0]
        finally:
            self._active_callers.remove(threading.get_ident())

    def _plan_batches(self, sequences: Sequence[TokenSequence]) -> list[list[int]]:
        """Group the indexes of `sequences`, longest first, so that the threads finish together."""
        lengths = [len(sequence.ids) for sequence in sequences]
        capacity = min(_MAX_BATCH_TOKENS, sum(lengths) // self.threads)
        batches: list[list[int]] = []
        open_batches: dict[Hashable, list[int]] = {}
        for index in sorted(range(len(sequences)), key=lengths.__getitem__, reverse=True):
            key = self.get_batch_key(sequences[index])
            batch = open_batches.get(key)
            if batch is None or lengths[batch[0]] * (len(batch) + 1) > capacity:
                batch = open_batches[key] = []
                batches.append(batch)
            batch.append(index)
        return batches


class TorchBackend(CPUBackend):
    """The reference that other back ends are checked against, and the last in the chain."""

    precision = "fp32"
    description = "torch in fp32"

    def __init__(self, model: "ColBERTModel") -> None:
        self.model = model

    @override
    def encode_sequences(self, sequences: Sequence[TokenSequence]) -> list[Vectors]:
        # One at a time, since the shape of a batch changes the rounding.
        return [self.model.encode_sequence(sequence.ids, sequence.key_count) for sequence in sequences]


class TorchProvider(BackendProvider):
    """Supports every checkpoint."""

    name, precision = TorchBackend.description, TorchBackend.precision

    @override
    def open(self, request: BackendRequest, fallback: BackendProvider | None) -> TorchBackend:
        return TorchBackend(request.checkpoint.load().model)
