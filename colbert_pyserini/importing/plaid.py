"""Reading the PLAID index that `colbert-ai` writes.

Passages are stored consecutively, in chunks. A vector is a centroid plus one bucket weight per dimension, normalized to
unit length. Bucket indexes of `nbits` bits are packed into bytes, each with its lowest bit first.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from colbert_pyserini.errors import InvalidIndexError
from colbert_pyserini.readers.text import read_text
from colbert_pyserini.store.segment import compute_starts

type _Length = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]


class PlaidConfig(msgspec.Struct, frozen=True):
    """The `config` entry of `metadata.json`."""

    dim: _Length
    nbits: Literal[1, 2, 4, 8]
    doc_maxlen: int
    query_maxlen: int
    checkpoint: str | None = None
    pool_factor: int = 1


class _PlaidMetadata(msgspec.Struct, frozen=True):
    config: PlaidConfig
    num_chunks: Annotated[int, msgspec.Meta(ge=1)]


def make_import_error(path: Path, reason: object) -> InvalidIndexError:
    """Return the error for a file of the source that cannot be used."""
    return InvalidIndexError(f"Cannot import {path}: {reason}. Copy the index again, or build a new one with `index`.")


def read_json[T](path: Path, schema: type[T]) -> T:
    """Return the JSON file at `path`, validated as `schema`."""
    try:
        return msgspec.json.decode(read_text(path), type=schema)
    except (msgspec.DecodeError, RecursionError) as error:
        raise make_import_error(path, error) from None


def _load_tensor(path: Path, dtype_kind: str, shape: tuple[int | None, ...], item: int | None = None) -> np.ndarray:
    """Memory-map a tensor, or the `item` of a tuple of tensors. None in `shape` matches any length."""
    import torch

    if not path.is_file():
        raise make_import_error(path, "it is missing")
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        array = (loaded if item is None else loaded[item]).detach().numpy()
    except Exception as error:  # torch's message would advise disabling weights_only.
        raise make_import_error(path, "it is corrupt, or contains objects other than tensors") from error
    has_shape = array.ndim == len(shape) and all(
        expected in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
    )
    if array.dtype.kind != dtype_kind or not has_shape or (dtype_kind == "u" and array.itemsize != 1):
        raise make_import_error(path, f"its dtype {array.dtype} or shape {array.shape} does not match the other files")
    if dtype_kind == "f" and not np.isfinite(array).all():
        raise make_import_error(path, "it contains NaN or infinity")
    return array


class PlaidIndex:
    """The PLAID index in `directory`. `lengths` has each passage's vector count, which is 0 if it was removed."""

    def __init__(self, directory: Path) -> None:
        if not (directory / "metadata.json").is_file() or not (directory / "centroids.pt").is_file():
            raise InvalidIndexError(
                f"{directory} is not a finished index of Stanford ColBERT or RAGatouille. "
                "Pass the directory that contains metadata.json and centroids.pt."
            )
        metadata = read_json(directory / "metadata.json", _PlaidMetadata)
        self.directory, self.config = directory, metadata.config
        dim, nbits = self.config.dim, self.config.nbits
        chunk_lengths = [
            np.array(read_json(directory / f"doclens.{index}.json", list[_Length]), np.int64)
            for index in range(metadata.num_chunks)
        ]
        self.lengths = np.concatenate(chunk_lengths)
        self._vector_starts, self._chunk_starts = (
            compute_starts(self.lengths),
            compute_starts(list(map(len, chunk_lengths))),
        )
        self._centroids = _load_tensor(directory / "centroids.pt", "f", (None, dim)).astype(np.float32)
        bucket_weights = _load_tensor(directory / "buckets.pt", "f", (1 << nbits,), item=1).astype(np.float32)
        bits_by_byte = np.unpackbits(np.arange(256, dtype=np.uint8)).reshape(256, -1, nbits)
        self._residuals_by_byte = bucket_weights[bits_by_byte @ (1 << np.arange(nbits))]
        self._cached_chunk: tuple[int, np.ndarray, np.ndarray] | None = None  # Passages are read in order.

    def decode_passage(self, pid: int) -> np.ndarray:
        """Return the unit vectors of the passage `pid`."""
        chunk_index = int(np.searchsorted(self._chunk_starts, pid, "right")) - 1
        start, stop = self._vector_starts[self._chunk_starts[chunk_index : chunk_index + 2]].tolist()
        chunk = self._cached_chunk
        if not chunk or chunk[0] != chunk_index:
            chunk = self._cached_chunk = chunk_index, *self._load_chunk(chunk_index, stop - start)
        _, codes, residuals = chunk
        span = slice(self._vector_starts[pid] - start, self._vector_starts[pid + 1] - start)
        vectors = self._centroids[codes[span]]
        vectors += self._residuals_by_byte[residuals[span]].reshape(vectors.shape)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def _load_chunk(self, chunk_index: int, vector_count: int) -> tuple[np.ndarray, np.ndarray]:
        codes = _load_tensor(path := self.directory / f"{chunk_index}.codes.pt", "i", (vector_count,))
        if vector_count and not 0 <= codes.min() <= codes.max() < len(self._centroids):
            raise make_import_error(path, "it refers to a centroid that is missing from centroids.pt")
        shape = vector_count, self.config.dim * self.config.nbits // 8
        return codes, _load_tensor(self.directory / f"{chunk_index}.residuals.pt", "u", shape)


class DecodedPassages(Sequence[np.ndarray]):
    """The vectors of the passages `pids`, decoded on access."""

    def __init__(self, index: PlaidIndex, pids: np.ndarray) -> None:
        self._index, self._pids = index, pids

    def __len__(self) -> int:
        return len(self._pids)

    def __getitem__(self, position: Any) -> Any:
        return self._index.decode_passage(int(self._pids[position]))
