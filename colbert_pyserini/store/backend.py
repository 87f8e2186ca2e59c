"""The array back end for training and applying the codec, whose algorithms use the API common to NumPy and torch."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from colbert_pyserini.store import kmeans
from colbert_pyserini.utils.parallel import map_blocks

type Array = Any  # NumPy's, or torch's on a GPU

_GROUPS_PER_BLOCK = 64


class VectorGroups(NamedTuple):
    """Sets of vectors to cluster separately. Group i is `members[starts[i] : starts[i + 1]]`."""

    members: np.ndarray
    starts: np.ndarray
    centre_counts: np.ndarray
    distances: np.ndarray
    """Each member's 1 - cosine with its existing centre, which it keeps unless a new one is nearer."""


def pad_vectors(vectors: np.ndarray, code_bytes: int) -> np.ndarray:
    """Return `vectors` in float32, with zeros appended so that the dimension is a multiple of `code_bytes`."""
    vectors = np.ascontiguousarray(vectors, np.float32)
    padding = -vectors.shape[1] % code_bytes
    return np.pad(vectors, ((0, 0), (0, padding))) if padding else vectors


class ArrayBackend:
    """The CPU implementation of the operations that NumPy and torch do not share. `gpu.compression` has the GPU's."""

    xp: ModuleType = np
    block_size = 4_096
    """The number of vectors processed at a time. On a CPU, a block fits in the cache."""

    def to_device(self, array: Array) -> Array:
        """Return `array` as the back end's array type."""
        return np.asarray(array)

    def to_host(self, array: Array) -> np.ndarray:
        """Return `array` as a NumPy array."""
        return np.asarray(array)

    def gather_padded(self, vectors: Array, indexes: Array, code_bytes: int) -> Array:
        """Return `vectors[indexes]`, padded as by `pad_vectors`."""
        return pad_vectors(vectors[indexes], code_bytes)

    def map_blocks[T](self, function: Callable[[slice], T], count: int) -> list[T]:
        """Call `function` on slices of at most `block_size` that cover `range(count)`. Return the results in order."""
        return map_blocks(function, count, self.block_size)

    def dot_rows(self, left: Array, right: Array) -> Array:
        """Return the dot product of each row of `left` with the same row of `right`."""
        return np.einsum("nd,nd->n", left, right)

    def find_nearest_centres(self, points: Array, centres: Array, firsts: Array, ends: Array) -> Array:
        """Return, for each point, the index of the most similar of `centres[first:end]`."""
        return kmeans.find_nearest_centres(points, centres, firsts, ends)

    def find_nearest_codewords(self, points: Array, codewords: Array) -> Array:
        """Return, for each point and subspace, the index of the nearest of `codewords[subspace]`."""
        return kmeans.find_nearest_codewords(points, codewords)

    def move_codewords(self, points: Array, codes: Array, codewords: Array) -> None:
        """Move each codeword, in place, to the mean of the points assigned to it."""
        kmeans.move_codewords(points, codes, codewords)

    def cluster_groups(self, vectors: Array, groups: VectorGroups, code_bytes: int, unit: int) -> np.ndarray:
        """Return the concatenated spherical k-means centres of all groups, padded, times `unit`, in int8."""

        def cluster_block(block: slice) -> np.ndarray:
            random = np.random.default_rng(block.start)
            centroids = [pad_vectors(vectors[:0], code_bytes).astype(np.int8)]
            for group in np.flatnonzero(groups.centre_counts[block]) + block.start:
                span = slice(*groups.starts[group : group + 2])
                points = pad_vectors(vectors[groups.members[span]], code_bytes)
                draws = random.random(groups.centre_counts[group])
                centres = kmeans.run_spherical_kmeans(points, draws, groups.distances[span])
                centroids.append(np.rint(centres * unit).astype(np.int8))
            return np.concatenate(centroids)

        return np.concatenate(map_blocks(cluster_block, len(groups.centre_counts), _GROUPS_PER_BLOCK))


CPU = ArrayBackend()
