"""Runs the server: it binds its port, loads the model, serves, and shuts down."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import uvicorn

from polyrail import AsyncEngine
from polyrail.errors import OptionError, PolyrailError
from polyrail.server.app import create_app
from polyrail.server.connections import ACCEPT_BATCH, most_connections, timed_protocol
from polyrail.server.options import ServedModel, ServerOptions
from polyrail.server.state import ServerState

logger = logging.getLogger(__name__)

BACKLOG = 2048
FLUSH_SECONDS = 3
"""The time that errors get to reach the clients, once the engine has stopped."""
KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep a connection, or they would send on one that is closing."""


def run(
    models: Sequence[ServedModel], options: ServerOptions, ready: Callable[[str], None]
) -> None:
    """Returns after a drain, and raises if an engine dies. `ready` is given the URL."""
    with bound(options.host, options.port) as listener:  # first, since loading takes long
        engines = [(model, AsyncEngine(model.source, model.engine)) for model in models]
        server = Server(ServerState(engines, options))
        gc.freeze()  # or each full collection would walk torch's objects, and stall every stream
        with _explained(options.host, options.port):  # another may have bound it too, and won
            listener.listen(BACKLOG)
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        with asyncio.Runner() as runner:
            for number in (signal.SIGINT, signal.SIGTERM):
                runner.get_loop().add_signal_handler(number, server.drain)
            ready(url)
            runner.run(server.live(listener))


class Server(uvicorn.Server):
    def __init__(self, state: ServerState) -> None:
        config = uvicorn.Config(
            create_app(state),
            lifespan="off",
            ws="none",
            http=timed_protocol(state.options.client_timeout, most_connections()),
            backlog=ACCEPT_BATCH,
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._state, self._engines = state, [service.engine for service in state.services]

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():  # asyncio has also made its batch the kernel's backlog
            listener.listen(BACKLOG)

    async def live(self, listener: socket.socket) -> None:
        serving = asyncio.create_task(self.serve([listener]))
        stopped = [asyncio.create_task(engine.wait_closed()) for engine in self._engines]
        either: list[asyncio.Future[Any]] = [serving, *stopped]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        self.should_exit = True
        self._shut_engines_down()  # so that the other models' requests get an error too
        await asyncio.wait([serving], timeout=FLUSH_SECONDS)
        self.force_exit = True
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await serving
        for death in filter(None, await asyncio.gather(*stopped)):
            if not isinstance(death.__cause__, PolyrailError):  # a bug, or a device's failure
                logger.error("The engine has died.", exc_info=death.__cause__)
            raise death

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise the signal again in the end, so that a clean drain looks a crash."""
        yield

    def drain(self) -> None:
        """Takes no more connections. A second signal does not wait for the open ones."""
        patience = 0 if self.should_exit else self._state.options.drain_timeout
        asyncio.get_running_loop().call_later(patience, self._shut_engines_down)
        self.should_exit = True

    def _shut_engines_down(self) -> None:
        for engine in self._engines:
            engine.shutdown()


@contextmanager
def bound(host: str, port: int) -> Iterator[socket.socket]:
    with _explained(host, port):
        # The protocol is named, or asyncio would leave Nagle's algorithm to delay each token.
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
    with listener:
        with _explained(host, port):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        yield listener


@contextmanager
def _explained(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OptionError(
            f"Cannot listen on {host}, port {port}: {cause}. Give another --host or --port."
        ) from None
