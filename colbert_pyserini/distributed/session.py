"""Connecting to a Ray cluster, or starting a local one that uses only the loopback interface."""

import faulthandler
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from multiprocessing.pool import ThreadPool
from typing import Any
from unittest.mock import patch

from colbert_pyserini.errors import SetupError
from colbert_pyserini.utils.cpu import get_core_count

LOCAL_ADDRESS = "local"
NO_TPU = {"TPU": 0}
"""A node's resources. A node that detects a TPU queries the cloud's metadata server."""
_LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps Ray on loopback on every system.
    "RAY_USAGE_STATS_ENABLED": "0",
}


def import_ray() -> Any:
    """Return the `ray` module, or raise `SetupError` if it is not installed."""
    try:
        import ray
    except ImportError:
        raise SetupError("Ray is not installed. Run: pip install 'colbert-pyserini[ray]'") from None
    return ray


@contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Make the nodes that start in this block listen on loopback, and send no external requests.

    Even with its dashboard and usage reports disabled, Ray starts an API server that probes cloud metadata addresses.
    No setting prevents that, so the server is patched out. If Ray renames a patched name, this raises before it starts.
    """
    with (
        patch.dict(os.environ, _LOCAL_ENVIRONMENT),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextmanager
def disable_crash_handlers() -> Iterator[None]:
    """Keep Ray from replacing the SIGSEGV handler, which the JVM needs in normal operation."""
    with (
        patch.dict(os.environ, RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1"),
        patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        patch.object(faulthandler, "enable"),
    ):
        yield


class SharedContexts[T]:
    """Reference-counted context managers: one `factory(*arguments)` for each distinct tuple of arguments."""

    def __init__(self, factory: Callable[..., AbstractContextManager[T]]) -> None:
        self._factory, self._lock = factory, threading.RLock()
        self.reference_counts = Counter[tuple[Any, ...]]()
        self._entered: dict[tuple[Any, ...], tuple[T, ExitStack]] = {}

    @contextmanager
    def acquire(self, *arguments: Any) -> Iterator[T]:
        """Yield the context's value. Its first user enters it, and its last user exits it."""
        with self._lock:
            if arguments not in self._entered:
                stack = ExitStack()
                self._entered[arguments] = stack.enter_context(self._factory(*arguments)), stack
            self.reference_counts[arguments] += 1
        try:
            yield self._entered[arguments][0]
        finally:
            with self._lock:
                self.reference_counts -= Counter([arguments])
                if not self.reference_counts[arguments]:
                    self._entered.pop(arguments)[1].close()


def _start_local_ray(ray: Any, stack: ExitStack) -> None:
    options = {
        "num_cpus": get_core_count(),
        "include_dashboard": False,
        "resources": NO_TPU,
        "logging_level": "warning",
    }
    with restrict_to_loopback():
        try:
            if threading.current_thread() is threading.main_thread():
                ray.init(LOCAL_ADDRESS, **options)
            else:
                # Linux kills Ray's processes when the thread that started them ends, as a web request's thread does.
                # Unlike an executor's thread, a ThreadPool's outlives Ray's exit handler.
                stack.enter_context(ThreadPool(1)).apply(ray.init, [LOCAL_ADDRESS], options)
        except Exception as error:  # Ray raises a bare Exception when it times out on a busy machine.
            raise SetupError(f"Ray did not start on this machine. Try again. Its error was: {error}") from error


@contextmanager
def _open_connection(ray: Any, address: str) -> Iterator[None]:
    with ExitStack() as stack:
        with disable_crash_handlers():
            if address == LOCAL_ADDRESS:
                _start_local_ray(ray, stack)
            else:
                try:
                    ray.init(address, logging_level="warning")
                except (ConnectionError, ValueError) as error:
                    message = f"No Ray cluster responds at ray={address!r} ({error}). Pass its head node's host:port."
                    raise SetupError(message) from None
        stack.callback(ray.shutdown)
        yield


_connections = SharedContexts(_open_connection)
_connection_lock = threading.RLock()


@contextmanager
def connect_to_ray(address: bool | str) -> Iterator[Any]:
    """Yield the `ray` module, connected to `address`. A connection that the caller made is reused, and left open."""
    ray, stack = import_ray(), ExitStack()
    with _connection_lock:
        current_address = next((key for _, key in _connections.reference_counts), None)
        if current_address and not ray.is_initialized():
            raise SetupError("Ray was shut down while an index was open on it. Close that index first.")
        if current_address and address not in (True, LOCAL_ADDRESS, current_address):
            raise SetupError(
                f"Cannot connect to ray={address!r}: this process is using the cluster at {current_address}, and can "
                "use only one at a time."
            )
        if current_address or not ray.is_initialized():
            address = current_address or (LOCAL_ADDRESS if address is True else address)
            stack.enter_context(_connections.acquire(ray, address))
    try:
        yield ray
    finally:
        with _connection_lock:  # Otherwise a connection that is closing could be mistaken for the caller's.
            stack.close()


def list_worker_nodes(ray: Any, resource: str) -> list[dict[str, Any]]:
    """Return the node of each worker. `resource` is "GPU" for a worker per GPU, or "CPU" for one per node with CPUs."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource)]
    return [node for node in nodes for _ in range(int(node["Resources"]["GPU"]) if resource == "GPU" else 1)]


def should_use_gpus(ray: Any, device: str) -> bool:
    """Return whether workers run on GPUs. `device` is auto, cpu or cuda."""
    return device == "cuda" or (device == "auto" and bool(list_worker_nodes(ray, "GPU")))
