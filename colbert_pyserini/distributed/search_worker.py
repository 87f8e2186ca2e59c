"""The search side of a Ray worker: a `LocalEngine` over one shard of each open commit."""

import pickle
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from colbert_pyserini.config import DenseSettings, EngineSettings
from colbert_pyserini.distributed.shards import Shard, ShardStore
from colbert_pyserini.errors import ClusterError, ColBERTError
from colbert_pyserini.gpu.device import resolve_device
from colbert_pyserini.search.engine import LocalEngine
from colbert_pyserini.search.filters import DocFilter
from colbert_pyserini.search.queries import Query
from colbert_pyserini.search.retrievers import Retriever
from colbert_pyserini.search.timings import Timings
from colbert_pyserini.store.snapshot import Store

_MAX_CACHED_FILTERS = 16


class ShardSearcher:
    """An open shard. Its methods are the operations of a `ShardRequest`, and their rows are local to the shard."""

    def __init__(self, shard: Shard, settings: EngineSettings) -> None:
        try:
            self.store = ShardStore(shard)
        except FileNotFoundError as error:
            raise ClusterError(
                f"A Ray worker cannot access {error.filename}. Every node needs the index at that path. "
                "If a later commit has removed the file, open the index again."
            ) from None
        self._engine = LocalEngine(self.store, settings, resolve_device(settings.device))
        self._engine.scorer.prepare()
        self._retrievers: dict[DenseSettings, Retriever] = {}

    def describe_scorer(self) -> tuple[str, str]:
        """Return the scorer's kernel and name."""
        return self._engine.scorer.kernel, self._engine.scorer.name

    def score(self, queries: list[np.ndarray], rows: list[np.ndarray]) -> list[np.ndarray]:
        """Return each query's MaxSim scores for its `rows`."""
        return list(self._engine.scorer.score(queries, rows))

    def search(
        self, settings: DenseSettings, queries: Sequence[Query], depth: int, doc_filter: DocFilter | None = None
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the rows and scores of each query's best `depth` passages."""
        if settings not in self._retrievers:
            self._retrievers[settings] = self._engine.create_dense_retriever(settings, self._engine.scorer, Timings())
        results = (
            result.select_top(depth) for result in self._retrievers[settings].retrieve(queries, depth, doc_filter)
        )
        return [(result.rows, result.scores) for result in results]


type ShardOperation = Callable[..., Any]
"""A picklable function of a `ShardSearcher`. If the request has a filter, it also receives `doc_filter`."""


@dataclass(frozen=True)
class ShardRequest:
    """A shard or a filter is sent once, and then only its key. A worker that does not have it responds with None."""

    operation: ShardOperation
    shard_key: int
    shard: tuple[Shard, EngineSettings] | None = None
    filter_key: int | None = None
    filter_data: np.ndarray | None = None
    """The shard's allowed rows, or if its dtype is uint8, a packed mask of the excluded rows."""


class _RowFilter(DocFilter):
    """A filter that the driver has already resolved to rows."""

    def __init__(self, store: Store, filter_data: np.ndarray) -> None:
        self.store, self.docids = store, None
        if filter_data.dtype == np.uint8:
            self.excluded = np.unpackbits(filter_data, count=len(store.deleted)).view(bool)
        else:
            self.excluded = np.ones(len(store.deleted), bool)
            self.excluded[filter_data] = False


class SearchWorker:
    """A Ray actor. Requests and responses are pickled bytes, which Ray transfers faster than arrays."""

    def __init__(self) -> None:
        self._searchers: dict[int, ShardSearcher] = {}
        self._filters: OrderedDict[int, DocFilter] = OrderedDict()  # Least recently used first.
        self._searcher_lock, self._filter_lock = threading.Lock(), threading.Lock()

    def handle_request(self, request: bytes) -> bytes:
        """Return the pickled result of a pickled `ShardRequest`, or its error."""
        try:
            return pickle.dumps(self._run_request(pickle.loads(request)))
        except (ColBERTError, OSError) as error:
            return pickle.dumps(error)

    def release_shard(self, shard_key: int) -> None:
        """Close a shard, and drop its filters."""
        with self._searcher_lock, self._filter_lock:
            if searcher := self._searchers.pop(shard_key, None):
                entries = self._filters.items()
                self._filters = OrderedDict(entry for entry in entries if entry[1].store is not searcher.store)

    def send_heartbeat(self) -> None:
        """Return at once. This method has a dedicated thread, so a worker that is only busy still responds."""

    def _run_request(self, request: ShardRequest) -> Any:
        if request.shard:
            with self._searcher_lock:
                if request.shard_key not in self._searchers:
                    self._searchers[request.shard_key] = ShardSearcher(*request.shard)
        if (searcher := self._searchers.get(request.shard_key)) is None:
            return None
        if request.filter_key is None:
            return request.operation(searcher)
        with self._filter_lock:
            doc_filter = self._filters.pop(request.filter_key, None)
            if request.filter_data is not None:
                doc_filter = _RowFilter(searcher.store, request.filter_data)
            if doc_filter is None:
                return None
            self._filters[request.filter_key] = doc_filter
            if len(self._filters) > _MAX_CACHED_FILTERS:
                self._filters.popitem(last=False)
        return request.operation(searcher, doc_filter=doc_filter)
