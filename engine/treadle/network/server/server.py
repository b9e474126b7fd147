"""The listening socket, and the two threads that serve it."""

import asyncio
import socket
import threading

import uvicorn

from treadle.errors import OptionError
from treadle.events import Failed, Source
from treadle.network.server.metrics import Metrics
from treadle.network.server.routes import Routes
from treadle.network.server.settings import Settings
from treadle.network.server.switchboard import Switchboard, Watcher
from treadle.network.system import KEY_VARIABLE, allow_many_connections, is_loopback

POLL_S = 0.1
# Longer than clients keep an idle connection, so that none sends a call on one that is being closed.
KEEP_ALIVE_S = 120
BACKLOG = 4096


class Server:
    """Make it before the source, so that it takes its port before any model is loaded."""

    def __init__(self, settings: Settings):
        self._settings = settings
        self._socket = _listen(settings)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, source: Source, watcher: Watcher) -> None:
        """From now on the server reads the source's events, and gives them all to `watcher`.

        That is called on the server's event loop, so it must not wait for anything.
        """

        def run() -> None:
            try:
                asyncio.run(self._serve(source, watcher))
            except Exception as error:
                watcher([Failed(f"the server stopped: {error!r}", bad_input=False)])

        allow_many_connections()
        self._thread = threading.Thread(target=run, name="server", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Open calls end with an error, and their jobs are cancelled. The source is its owner's to close."""
        self._closing.set()
        if self._thread:
            self._thread.join()
        self._socket.close()

    async def _serve(self, source: Source, watcher: Watcher) -> None:
        settings, loop = self._settings, asyncio.get_running_loop()
        metrics = Metrics(settings.served_name)
        switchboard = Switchboard(source, watcher, metrics, settings.max_queue)
        config = uvicorn.Config(
            Routes(settings, switchboard, metrics).app(),
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="critical",  # the terminal belongs to the dashboard
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=1,
        )
        server = uvicorn.Server(config)

        def stop() -> None:
            switchboard.stop("the server is shutting down")
            server.should_exit = True

        def pump() -> None:
            while not self._closing.is_set():
                if events := source.poll(POLL_S):
                    loop.call_soon_threadsafe(switchboard.dispatch, events)
            loop.call_soon_threadsafe(stop)

        threading.Thread(target=pump, name="server events", daemon=True).start()
        await server.serve([self._socket])


def _listen(settings: Settings) -> socket.socket:
    host = "127.0.0.1" if settings.host == "localhost" else settings.host
    if not (settings.api_key or is_loopback(host)):
        raise OptionError(f"other computers could reach --host {host}, so it needs a key: set {KEY_VARIABLE}")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, settings.port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise OptionError(f"cannot listen on {host}, port {settings.port}: {reason}") from None
    # Connections inherit this. Without it a token could wait 40 ms for the one before to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
