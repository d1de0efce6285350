import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    """A loopback HTTP server that sends each of `replies` in order, and then repeats the last.

    A reply is a status, a body, "silence", ("cut", body), or a status with headers and a body.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies = [404]
        self.requests = []
        self.closing = threading.Event()

    def make_url(self, path="table.csv", user=""):
        return f"http://{user}127.0.0.1:{self.server_port}/{path}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        replies = self.server.replies
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        self.server.requests.append((self.path, self.headers.get("Authorization")))
        if reply == "silence":
            self.server.closing.wait(60)
        elif isinstance(reply, tuple) and len(reply) == 3:
            self.send_response(reply[0])
            for name, value in (reply[1] | {"Content-Length": len(reply[2])}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(reply[2])
        elif isinstance(reply, int):
            self.send_error(reply)
        else:
            body = reply[1] if isinstance(reply, tuple) else reply
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if isinstance(reply, tuple) else body)

    def log_message(self, *_):
        pass
