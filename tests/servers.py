"""Servers on the loopback interface: a mock that misbehaves on request, and the real llama-server."""

import json
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from helpers import need


def completion(text, finish="stop", **message):
    choice = {"message": {"role": "assistant", "content": text, **message}, "finish_reason": finish}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}


def shout(body):
    return completion(body["messages"][-1]["content"].upper())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.respond(lambda: (200, {"data": []}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        self.respond(lambda: self.server.answer(body))

    def respond(self, make):
        given = self.headers["Authorization"].removeprefix("Bearer ")
        status, body = make() if self.server.key in (None, given) else (401, {"error": f"Bad key {given}"})
        content = body.encode() if isinstance(body, str) else json.dumps(body).encode()
        with suppress(OSError):  # the client may have given up
            self.send_response(status)
            self.send_header("Content-Type", "text/html" if isinstance(body, str) else "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class Mock(ThreadingHTTPServer):
    """`answer` maps a request's body to a status and a body."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.key, self.requests, self.url = shout, None, [], f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def asked(self):
        return [body["messages"][-1]["content"] for body in self.requests]

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def post(url, path, **body):
    request = urllib.request.Request(
        url.removesuffix("/v1") + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as response:
        return json.load(response)


@contextmanager
def llama_server(file, *options):
    """Serve a GGUF file, and yield the url."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command, log = [need("llama-server"), "-m", file, "--port", str(port), *options], file.with_suffix(".log")
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            for _ in range(2400):
                assert server.poll() is None, log.read_text(errors="replace")[-2000:]
                with suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()
