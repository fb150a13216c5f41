"""The HTTP port: `/metrics`, `/healthz` and `/readyz`."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from urllib.parse import urlsplit

from prometheus_client import MetricsHandler

from gta_server.engine.engine import Engine


@contextmanager
def serve_monitoring(engine: Engine, listener: socket.socket) -> Iterator[None]:
    class Handler(MetricsHandler):
        registry = engine.metrics.registry
        timeout = 30

        def do_GET(self) -> None:
            path = urlsplit(self.path).path
            if path == "/metrics":
                super().do_GET()
            elif path not in ("/healthz", "/readyz"):
                self.send_error(HTTPStatus.NOT_FOUND)
            elif not engine.running:
                self.send_error(HTTPStatus.SERVICE_UNAVAILABLE)
            else:
                self.send_response(HTTPStatus.OK)
                self.end_headers()
                self.wfile.write(b"ok\n")

    server = ThreadingHTTPServer(listener.getsockname()[:2], Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, args=(0.1,), name="gta-http", daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()
