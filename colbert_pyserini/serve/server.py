"""Starting and stopping the HTTP service."""

import asyncio
import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from colbert_pyserini.errors import InputError
from colbert_pyserini.search.searcher import Searcher
from colbert_pyserini.serve import limits
from colbert_pyserini.serve.access import Access, is_loopback
from colbert_pyserini.serve.connections import HTTPServer
from colbert_pyserini.serve.dispatcher import Dispatcher
from colbert_pyserini.serve.generation import SearchSettings
from colbert_pyserini.serve.openapi import create_openapi_route
from colbert_pyserini.serve.routes import create_routes
from colbert_pyserini.serve.service import open_service
from colbert_pyserini.utils.files import PathLike

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

SHUTDOWN_SECONDS = 20
_STOP_POLL_SECONDS = 0.1
_LISTEN_BACKLOG = 2_048

log = logging.getLogger(__name__)


class Server:
    """The HTTP service. The constructor opens the index and warms it up, and only then listens at `url`.

    Args:
        index: An index directory, whose new commits are followed; an open searcher, which is served read-only in its
            one mode; or None, to re-rank only the texts that clients send.
        access: The address to listen on, and the tokens. By default 127.0.0.1:8000 with no token.
        settings: The options of the index and of each mode's searcher.
        search_timeout: The seconds after which a search is stopped, with the status 504.

    Raises:
        InputError: The arguments conflict, or the address cannot be bound.
        InvalidIndexError: `index` is not an index, or is corrupt.
    """

    def __init__(
        self,
        index: PathLike | Searcher | None = None,
        access: Access | None = None,
        settings: SearchSettings | None = None,
        *,
        search_timeout: float = limits.SEARCH_TIMEOUT_SECONDS,
    ) -> None:
        access, settings = access or Access(), settings or SearchSettings()
        if access.writable and index is None:
            raise InputError("--writable requires --index.")
        if isinstance(index, Searcher) and (access.writable or settings != SearchSettings()):
            raise InputError("An open searcher is read-only and keeps its settings. Pass the index directory instead.")
        if not search_timeout > 0:
            raise InputError(f"search_timeout must be a positive number of seconds; got {search_timeout}.")
        self._should_stop = False
        with ExitStack() as resources:
            self._listener = resources.enter_context(access.bind_socket())
            address, port = self._listener.getsockname()[:2]
            self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
            service = open_service(index, settings, search_timeout)
            resources.callback(service.close)
            routes = create_routes(service, access.writable)
            routes.append(create_openapi_route(routes, bool(access.token or access.write_token)))
            self._service, self._dispatcher = service, Dispatcher(routes, access, is_loopback(address), service.metrics)
            self._listener.listen(_LISTEN_BACKLOG)
            self._resources = resources.pop_all()

    def run(self) -> None:
        """Serve until Ctrl-C or SIGTERM, then finish the requests and the write that are in progress."""
        with self._stop_on_signals(), self._resources:
            log.info("Listening on %s (the API is at /docs).", self.url)
            asyncio.run(self._serve(), loop_factory=new_event_loop)

    @contextmanager
    def in_background(self) -> Iterator[str]:
        """Serve from a thread while the block runs, and yield the URL."""
        thread = threading.Thread(target=self.run, name="colbert-http")
        thread.start()
        try:
            yield self.url
        finally:
            self._should_stop = True
            thread.join()

    async def _serve(self) -> None:
        server = HTTPServer(self._dispatcher.handle_request)
        acceptor = await asyncio.get_running_loop().create_server(server, sock=self._listener, backlog=_LISTEN_BACKLOG)
        watcher = asyncio.create_task(self._service.watch_index())
        while not self._should_stop:
            await asyncio.sleep(_STOP_POLL_SECONDS)
        acceptor.close()
        server.pre_shutdown()
        watcher.cancel()
        await self._service.wait_for_writes()
        await server.shutdown(SHUTDOWN_SECONDS / 2)  # aiohttp waits for this time twice.

    @contextmanager
    def _stop_on_signals(self) -> Iterator[None]:
        """Make Ctrl-C and SIGTERM stop the service gracefully. A second Ctrl-C ends the process at once."""

        def handle_signal(*_: object) -> None:
            self._should_stop = True
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        with ExitStack() as handlers:
            for number in signals:
                handlers.callback(signal.signal, number, signal.signal(number, handle_signal) or signal.SIG_DFL)
            yield
