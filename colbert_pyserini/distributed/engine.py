"""The search engine whose work is done by Ray's workers. A query waits for every shard that it needs, or raises."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, override

import numpy as np

from colbert_pyserini.config import DenseSettings, EngineSettings
from colbert_pyserini.distributed.pool import open_worker_pool
from colbert_pyserini.distributed.search_worker import ShardOperation, ShardRequest, ShardSearcher
from colbert_pyserini.distributed.shards import Shard, partition_store
from colbert_pyserini.errors import ClusterError
from colbert_pyserini.kernels.scorer import StoreScorer
from colbert_pyserini.search.candidates import Candidates
from colbert_pyserini.search.filters import DocFilter
from colbert_pyserini.search.queries import Query
from colbert_pyserini.search.retrievers import Retriever
from colbert_pyserini.search.stages import Scorer
from colbert_pyserini.search.timings import Timings
from colbert_pyserini.store.snapshot import Store

_MAX_ATTEMPTS = 4
_unique_keys = itertools.count()


class RayEngine:
    """The `Engine` for one commit that is sharded across a cluster. Closing its scorer releases the workers."""

    def __init__(self, store: Store, settings: EngineSettings) -> None:
        self.store, self._client = store, ShardClient(store, settings)
        try:
            self.scorer = RayScorer(store, self._client)
        except BaseException:
            self._client.close()
            raise

    def create_dense_retriever(self, settings: DenseSettings, scorer: Scorer, timings: Timings) -> Retriever:
        """Return a retriever that searches every shard. Each worker uses its local scorer."""
        return _ShardedRetriever(self.store, self._client, settings)

    def ping_workers(self) -> None:
        """Raise `ClusterError` unless every worker responds. A dead one is replaced, as it is during a search."""
        self._client.call_all(ShardSearcher.describe_scorer)


class ShardClient:
    """Calls operations on the shards of one commit. Worker `i` has `shards[i]`."""

    def __init__(self, store: Store, settings: EngineSettings) -> None:
        device = settings.device.strip().lower().partition(":")[0]
        device = "cpu" if settings.kernel in ("numba", "reference") else device
        self._shard_key, stack = next(_unique_keys), ExitStack()
        self.close = weakref.finalize(self, stack.close)
        self.close.atexit = False
        self._pool = stack.enter_context(open_worker_pool(settings.ray, device))
        stack.callback(self._pool.release_shards, self._shard_key)
        self._settings = replace(settings, device=device if self._pool.uses_gpus else "cpu")
        self._filter_keys = weakref.WeakKeyDictionary[DocFilter, int]()
        self.shards = partition_store(store, len(self._pool))

    def call_all(
        self, operation: ShardOperation, doc_filter: DocFilter | None = None, *, send_shard: bool = False
    ) -> Any:
        """Run `operation` on all shards concurrently, and return the list of results."""
        if send_filter := doc_filter is not None and doc_filter not in self._filter_keys:
            self._filter_keys.setdefault(doc_filter, next(_unique_keys))
        waiters = [
            self.submit(index, operation, doc_filter, send_shard=send_shard, send_filter=send_filter)
            for index in range(len(self.shards))
        ]
        return [wait() for wait in waiters]

    def submit(
        self,
        index: int,
        operation: ShardOperation,
        doc_filter: DocFilter | None = None,
        *,
        send_shard: bool = False,
        send_filter: bool = False,
    ) -> Callable[[], Any]:
        """Start `operation` on one shard. Return a function that waits for the result, and resends it if needed."""
        if not self.close.alive:
            raise ClusterError("The index is closed, and its Ray workers have released it. Open it again.")

        def create_request(send_shard: bool, send_filter: bool) -> ShardRequest:
            shard = (self.shards[index], self._settings) if send_shard else None
            if doc_filter is None:
                return ShardRequest(operation, self._shard_key, shard)
            filter_data = _serialize_filter(doc_filter, self.shards[index]) if send_filter else None
            return ShardRequest(operation, self._shard_key, shard, self._filter_keys[doc_filter], filter_data)

        def wait() -> Any:
            retries = (self._pool.submit(index, create_request(True, True)) for _ in range(_MAX_ATTEMPTS - 1))
            for call in itertools.chain([first_call], retries):
                if (response := self._pool.wait_for_response(call, self._settings.ray_timeout)) is not None:
                    return response
            raise ClusterError(
                f"Ray worker {index} dies each time that it is replaced. The log has the cause. "
                "Check that every node has this release of colbert-pyserini, and enough memory for its shard."
            )

        first_call = self._pool.submit(index, create_request(send_shard, send_filter))
        return wait


def _serialize_filter(doc_filter: DocFilter, shard: Shard) -> np.ndarray:
    """Return the `ShardRequest.filter_data` for `shard`."""
    if doc_filter.docids is None:
        return np.packbits(doc_filter.excluded[shard.start : shard.stop])
    return doc_filter.rows[slice(*np.searchsorted(doc_filter.rows, [shard.start, shard.stop]))] - shard.start


class RayScorer(StoreScorer):
    """Sends each candidate to the worker that has it. A passage's score does not depend on the other candidates."""

    def __init__(self, store: Store, client: ShardClient) -> None:
        super().__init__(store)
        self._client, descriptions = client, client.call_all(ShardSearcher.describe_scorer, send_shard=True)
        kernels, self._names = {kernel for kernel, _ in descriptions}, sorted({name for _, name in descriptions})
        self.kernel = kernels.pop() if len(kernels) == 1 else "auto"

    @property
    @override
    def name(self) -> str:
        return f"{' and '.join(self._names)} on {len(self._client.shards)} Ray workers"

    @override
    def close(self) -> None:
        self._client.close()

    @override
    def score(self, queries: Sequence[np.ndarray], candidates: Sequence[np.ndarray]) -> Iterable[np.ndarray]:
        """Send the requests, and return an iterator that waits for the responses."""
        requests = []
        for shard_index, shard in enumerate(self._client.shards):
            all_positions = (np.flatnonzero((rows >= shard.start) & (rows < shard.stop)) for rows in candidates)
            # By query index, the positions of its candidates that are in this shard.
            if selection := {index: positions for index, positions in enumerate(all_positions) if len(positions)}:
                rows = [candidates[index][positions] - shard.start for index, positions in selection.items()]
                operation = partial(ShardSearcher.score, queries=[queries[index] for index in selection], rows=rows)
                requests.append((selection, self._client.submit(shard_index, operation)))

        def iter_scores() -> Iterator[np.ndarray]:
            scores = [np.full(len(rows), np.nan, np.float32) for rows in candidates]
            for selection, wait in requests:
                for (index, positions), shard_scores in zip(selection.items(), wait(), strict=True):
                    scores[index][positions] = shard_scores
            yield from scores

        return iter_scores()


@dataclass
class _ShardedRetriever(Retriever):
    """Merges the shards' best hits, which include the collection's because every shard breaks ties by docid."""

    store: Store
    client: ShardClient
    settings: DenseSettings

    stage_name = "workers"
    applies_exclusions = True

    @override
    def retrieve(self, queries: Sequence[Query], depth: int, doc_filter: DocFilter | None) -> list[Candidates]:
        queries = [replace(query, text=None) for query in queries]
        operation = partial(ShardSearcher.search, settings=self.settings, queries=queries, depth=depth)
        responses, results = self.client.call_all(operation, doc_filter), []
        for index in range(len(queries)):
            rows, scores = [np.empty(0, np.int64)], [np.empty(0, np.float32)]  # An empty index has no shards.
            for response, shard in zip(responses, self.client.shards, strict=True):
                rows.append(response[index][0] + shard.start)
                scores.append(response[index][1])
            results.append(Candidates(self.store, np.concatenate(rows), np.concatenate(scores)).select_top(depth))
        return results
