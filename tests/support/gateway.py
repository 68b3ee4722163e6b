"""An HTTP proxy in front of a real API server, which lets a test act between a request and its answer."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def gateway(server, before_answering):
    """Yields a kubeconfig. `before_answering(method, path, status)` runs once the server has answered."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
            headers = {key: value for key, value in self.headers.items() if key in ("Accept", "Content-Type")}
            headers["Authorization"] = f"Bearer {server.token}"
            upstream = http.client.HTTPSConnection("127.0.0.1", server.port, context=server.tls)
            with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(upstream):
                upstream.request(self.command, self.path, body, headers)
                reply = upstream.getresponse()
                before_answering(self.command, self.path, reply.status)
                self.send_response(reply.status)
                self.send_header("Content-Type", reply.getheader("Content-Type"))
                self.end_headers()
                while chunk := reply.read1():
                    self.wfile.write(chunk)

        do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.block_on_close = False  # Watches stay open for minutes.
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{listener.server_port}"
        yield server.write_kubeconfig(server.folder / f"kubeconfig-{listener.server_port}", url=url)
        listener.shutdown()
