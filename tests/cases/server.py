"""A small real server on 127.0.0.1."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer


@contextmanager
def serve_bytes(reply, status=200):
    """The URL of a server that answers each POST with `reply(body)`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            content = reply(self.rfile.read(int(self.headers["Content-Length"])))
            with suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
