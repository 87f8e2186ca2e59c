"""Partitioning an index into shards, with no Ray."""

import numpy as np
import pytest

from colbert_pyserini import ColBERTIndex, add_passages
from colbert_pyserini.config import EngineSettings
from colbert_pyserini.distributed.search_worker import ShardSearcher
from colbert_pyserini.distributed.shards import ShardStore, partition_store
from colbert_pyserini.errors import ClusterError, InvalidIndexError
from colbert_pyserini.kernels.scorer import NumbaScorer
from colbert_pyserini.store.codec import CENTROID_SHIFT
from colbert_pyserini.store.snapshot import Store


@pytest.mark.parametrize("worker_count", [1, 2, 3, 7, 2000])
def test_shards_partition_the_rows_and_preserve_scores(updated_index, worker_count, tiny_encoder):
    full_store, (query,) = Store(updated_index), tiny_encoder.encode_queries(["blue sky"])
    shards, rows = partition_store(full_store, worker_count), np.arange(len(full_store.deleted))
    assert [0, *(shard.stop for shard in shards)] == [*(shard.start for shard in shards), len(rows)]
    (scores,) = NumbaScorer(full_store).score([query], [rows])
    for shard in shards[:: 1 + len(shards) // 8]:
        store, span = ShardStore(shard), slice(shard.start, shard.stop)
        local_rows = rows[span] - shard.start
        assert (
            store.docids(local_rows) == full_store.docids(rows[span])
            and (store.deleted == full_store.deleted[span]).all()
        )
        assert (store.find_rows(store.docids(store.get_live_rows())) == store.get_live_rows()).all()
        assert (NumbaScorer(store).score([query], [local_rows])[0] == scores[span]).all()


def test_single_segment_is_split_evenly_with_local_posting_lists(index):
    segments = [ShardStore(shard).segments[0] for shard in partition_store(Store(index), 3)]
    assert max(segment.vector_count for segment in segments) < 1.15 * min(segment.vector_count for segment in segments)
    for segment in segments:
        windows = np.repeat(np.arange(segment.window_count), np.diff(segment["window_starts"]))
        centroids = np.repeat(np.arange(len(segment["centroids"])), np.diff(segment["list_starts"]))
        expected = sorted(set(zip((segment["heads"] >> CENTROID_SHIFT).tolist(), windows.tolist(), strict=True)))
        assert list(zip(centroids.tolist(), segment["list_windows"].tolist(), strict=True)) == expected


def test_small_commit_does_not_move_shard_boundaries(index_copy, tiny_encoder):
    before = [ShardStore(shard) for shard in partition_store(Store(index_copy), 2)]
    add_passages(index_copy, [("new", "blue sky")], encoder=tiny_encoder)
    after = [ShardStore(shard) for shard in partition_store(Store(index_copy), 2)]
    assert all(old.segments[0] is new.segments[0] for old, new in zip(before, after, strict=True))


def test_shard_searcher_rejects_different_or_missing_files(index_copy):
    shard = partition_store(Store(index_copy), 5)[1]
    codes = next(index_copy.glob("store/*/codes.bin"))
    codes.write_bytes(codes.read_bytes()[::-1])
    with pytest.raises(InvalidIndexError, match=r"codes\.bin"):
        ShardSearcher(shard, EngineSettings("cpu"))
    codes.unlink()
    with pytest.raises(ClusterError, match=r"cannot access .*codes\.bin"):
        ShardSearcher(shard, EngineSettings("cpu"))


def test_gpu_scorer_distinguishes_two_ranges_of_one_segment(index, tiny_encoder):
    (query,) = tiny_encoder.encode_queries(["blue sky"])
    indexes = [
        ColBERTIndex(ShardStore(shard), device="cpu", kernel="torch") for shard in partition_store(Store(index), 2)
    ]
    for shard_index in indexes:
        arguments = [query], [np.arange(5)]
        assert next(iter(shard_index.scorer.score(*arguments))) == pytest.approx(
            NumbaScorer(shard_index.store).score(*arguments)[0], abs=0.03
        )
