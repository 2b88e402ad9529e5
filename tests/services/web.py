"""A web server on loopback, for a table's URLs."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


@pytest.fixture
def closed():
    """The address of a port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """A client may hang up."""


class Web:
    """`script` takes a request, and returns a body, or a status, headers and perhaps a body, or None to hang up.

    A status may be a pair, with its reason.
    """

    def __init__(self, script):
        self.script, self.asked, self.in_flight, self.most_in_flight = script, [], 0, 0
        web, lock = self, threading.Lock()

        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def do_GET(self):
                with lock:
                    web.asked.append((self.path, dict(self.headers)))
                    web.in_flight += 1
                    web.most_in_flight = max(web.most_in_flight, web.in_flight)
                reply = web.script(self)
                with lock:
                    web.in_flight -= 1
                if reply is None:
                    self.close_connection = True
                    return
                status, headers, body = (200, {}, reply) if isinstance(reply, bytes) else (*reply, b"")[:3]
                self.send_response(*status if isinstance(status, tuple) else [status])
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body * (self.command == "GET"))

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        self._server = _Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
