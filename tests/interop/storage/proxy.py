"""A proxy on the loopback interface that fails or delays the requests that a test picks."""

import contextlib
import http.client
import http.server
import threading


class Proxy(http.server.ThreadingHTTPServer):
    """`rule(method, path, forward)` returns a status to answer with, "drop", or None to go on."""

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port, self.endpoint = upstream_port, f"http://127.0.0.1:{self.server_port}"
        self.rule = lambda *_: None


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = self.command, self.path, body, dict(self.headers)

        def forward():
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
            with contextlib.closing(upstream):
                upstream.request(*request)
                response = upstream.getresponse()
                return response.status, response.getheaders(), response.read()

        verdict = self.server.rule(self.command, self.path, forward)
        if verdict == "drop":
            self.close_connection = True
            return
        status, headers, content = (verdict, [], b"") if verdict else forward()
        self.send_response_only(status)
        lengths = [value for name, value in headers if name.lower() == "content-length"]
        for name, value in headers:
            if name.lower() not in ("connection", "transfer-encoding", "content-length"):
                self.send_header(name, value)
        self.send_header("Content-Length", lengths[0] if lengths else len(content))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def proxy_for(server):
    with Proxy(server.port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
