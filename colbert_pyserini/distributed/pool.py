"""The search workers on a cluster, which all open indexes of this process share: starting, calling, replacing."""

import logging
import pickle
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from colbert_pyserini.distributed.search_worker import SearchWorker, ShardRequest
from colbert_pyserini.distributed.session import SharedContexts, connect_to_ray, list_worker_nodes, should_use_gpus
from colbert_pyserini.errors import ClusterError, SetupError
from colbert_pyserini.utils.cpu import THREADS_VARIABLE

log = logging.getLogger(__name__)

_MAX_CONCURRENT_REQUESTS = 4  # So that opening a new commit does not block queries.
_HEARTBEAT_INTERVAL_SECONDS = 1


class PendingCall(NamedTuple):
    """A request that was sent to `actor`, with Ray's reference to its response."""

    worker_index: int
    actor: Any
    reference: Any


class WorkerPool:
    """One worker per GPU, or otherwise per node with CPUs. Workers reserve no CPU, so a build can run concurrently."""

    def __init__(self, ray: Any, device: str) -> None:
        self._ray, self._job_key, self._lock = ray, _get_job_key(ray), threading.Lock()
        self.uses_gpus = should_use_gpus(ray, device)
        self._resource = "GPU" if self.uses_gpus else "CPU"
        if not (nodes := list_worker_nodes(ray, self._resource)):
            raise SetupError(f"The Ray cluster has no {self._resource} to search on. Start its workers first.")
        self._actor_class = ray.remote(concurrency_groups={"heartbeat": 1})(SearchWorker)
        self._node_ids = [node["NodeID"] for node in nodes]
        self._actors = [self._start_actor(node) for node in nodes]

    def __len__(self) -> int:
        return len(self._actors)

    @property
    def is_connected(self) -> bool:
        """Checked before each call, or a Ray that was shut down would restart itself with its default settings."""
        return self._ray.is_initialized() and _get_job_key(self._ray) == self._job_key

    def submit(self, worker_index: int, request: ShardRequest) -> PendingCall:
        """Send `request` to a worker, without waiting."""
        self._check_connected()
        actor = self._actors[worker_index]
        return PendingCall(worker_index, actor, actor.handle_request.remote(pickle.dumps(request)))

    def wait_for_response(self, call: PendingCall, timeout: float) -> Any:
        """Return the response, or None if the request must be resent with its shard and filter.

        A worker may take any time, as long as it responds to each heartbeat within `timeout` seconds.
        """
        ray = self._ray
        while True:
            self._check_connected()
            try:
                response = pickle.loads(ray.get(call.reference, timeout=_HEARTBEAT_INTERVAL_SECONDS))
            except ray.exceptions.GetTimeoutError:
                heartbeat = call.actor.send_heartbeat.options(concurrency_group="heartbeat").remote()
                if not ray.wait([call.reference, heartbeat], timeout=timeout)[0]:
                    self._replace_worker(call, "it sent no heartbeat")
                    raise ClusterError(
                        f"Ray worker {call.worker_index} sent no heartbeat within ray_timeout={timeout:g} s; "
                        f"restarting it. Try again, and check that the cluster has a {self._resource} for it."
                    ) from None
            except ray.exceptions.RayTaskError as error:
                raise ClusterError(f"Ray worker {call.worker_index} failed: {error}") from None
            except ray.exceptions.RayError as error:
                if isinstance(error, ray.exceptions.ActorUnschedulableError):  # A node's state propagates slowly.
                    time.sleep(_HEARTBEAT_INTERVAL_SECONDS)
                self._replace_worker(call, str(error))
                return None
            else:
                if isinstance(response, Exception):
                    raise response
                return response

    def release_shards(self, shard_key: int) -> None:
        """Make every worker close its shard with `shard_key`."""
        for actor in self._actors if self.is_connected else ():
            actor.release_shard.remote(shard_key)

    def close(self) -> None:
        """Kill the workers."""
        for actor in self._actors if self.is_connected else ():
            self._ray.kill(actor)

    def _start_actor(self, node: dict[str, Any]) -> Any:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        thread_count = node["Resources"].get("CPU", 1) // (node["Resources"]["GPU"] if self.uses_gpus else 1)
        return self._actor_class.options(
            num_cpus=0,
            num_gpus=int(self.uses_gpus),
            max_concurrency=_MAX_CONCURRENT_REQUESTS,
            enable_task_events=False,  # Otherwise the head node records every query.
            runtime_env={"env_vars": {THREADS_VARIABLE: str(max(1, int(thread_count)))}},
            # A GPU worker can use any free GPU, and Ray waits for one.
            scheduling_strategy=None if self.uses_gpus else NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        ).remote()

    def _check_connected(self) -> None:
        if not self.is_connected:
            raise ClusterError("The connection to Ray that the index was opened with has ended. Open the index again.")

    def _replace_worker(self, call: PendingCall, reason: str) -> None:
        """Kill the worker of `call`, and start another on the node with the fewest workers."""
        index = call.worker_index
        with self._lock:
            if self._actors[index] is not call.actor:  # Another query has already replaced it.
                return
            self._ray.kill(call.actor)
            if not (nodes := list_worker_nodes(self._ray, self._resource)):
                raise ClusterError(f"The Ray cluster has no {self._resource} left to search on. Start a node.")
            log.warning("Ray worker %s is being replaced: %s", index, reason)
            worker_counts = Counter(self._node_ids) - Counter([self._node_ids[index]])
            node = min(nodes, key=lambda node: worker_counts[node["NodeID"]])
            self._actors[index], self._node_ids[index] = self._start_actor(node), node["NodeID"]


def _get_job_key(ray: Any) -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


_pools = SharedContexts(lambda ray, _job_key, device: closing(WorkerPool(ray, device)))


@contextmanager
def open_worker_pool(address: bool | str, device: str) -> Iterator[WorkerPool]:
    """Yield this process's pool on the cluster at `address`, starting it if needed. `device` is auto, cpu or cuda."""
    with connect_to_ray(address) as ray, _pools.acquire(ray, _get_job_key(ray), device) as pool:
        yield pool
