"""moto's S3 server on loopback, which can be made to fail or hang. It prints its port, and ends with its input."""

import io
import logging
import os
import sys
import threading

from moto.server import create_backend_app
from werkzeug.serving import make_server


class Switchable:
    """A WSGI application. A request for `/_mode/MODE` makes the store `up`, `failing` or `hanging`."""

    def __init__(self):
        self.s3, self.mode = create_backend_app("s3"), "up"
        self.may_answer, self.one_at_a_time = threading.Event(), threading.Lock()  # moto is not safe for threads

    def __call__(self, environ, start_response):
        if environ["PATH_INFO"].startswith("/_mode/"):
            self.mode = environ["PATH_INFO"].rpartition("/")[2]
            (self.may_answer.clear if self.mode == "hanging" else self.may_answer.set)()
            start_response("200 OK", [])
            return [b""]
        length = int(environ.get("CONTENT_LENGTH") or 0)
        body = environ["wsgi.input"].read(length)
        if self.mode == "hanging":
            self.may_answer.wait()
        if self.mode == "failing" or len(body) < length:  # S3 keeps nothing of an upload whose client has died
            start_response("500 Internal Server Error", [])
            return [b"<Error><Code>InternalError</Code><Message>The store is down</Message></Error>"]
        with self.one_at_a_time:
            return list(self.s3(environ | {"wsgi.input": io.BytesIO(body)}, start_response))


if __name__ == "__main__":
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, Switchable(), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()
    os._exit(0)
