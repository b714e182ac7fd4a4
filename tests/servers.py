"""Servers on the loopback interface: a mock that misbehaves on request, and two real ones of llama.cpp's."""

import json
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from helpers import need


def completion(text, finish="stop", **message):
    choice = {"message": {"role": "assistant", "content": text, **message}, "finish_reason": finish}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}


def shout(body):
    return completion(body["messages"][-1]["content"].upper())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.respond(lambda: (200, {"data": [{"id": name} for name in self.server.models]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        self.respond(lambda: self.server.answer(body))

    def respond(self, make):
        self.server.headers.append(str(self.headers))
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
        self.models, self.headers = [], []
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
def _serving(command, log, health):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            for _ in range(2400):
                assert server.poll() is None, log.read_text(errors="replace")[-2000:]
                with suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}{health}").close()
                    break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def llama_server(file, *options):
    """Serve a GGUF file within a block, which gets the url."""
    return _serving([need("llama-server"), "-m", file, *options], file.with_suffix(".log"), "/health")


def llama_cpp_python(file):
    """The same with llama-cpp-python's server, from the environment that `make llama-python` creates."""
    python = need(str(Path(__file__).parents[1] / ".tools/llama-python/bin/python"))
    options = "--logits_all true --type_k 0 --type_v 0 --interrupt_requests false --n_threads 1 --n_threads_batch 1"
    command = [python, "-m", "llama_cpp.server", "--model", file, *options.split()]
    return _serving(command, file.with_suffix(".log"), "/v1/models")


def scoring(model, dialect="prompt_logprobs"):
    """What a server that runs `model` answers, for a `Mock`. `dialect` is `prompt_logprobs`, `echo` or `text`."""
    import torch

    def answer(body):
        if "messages" in body:
            return completion(model.ask(body["messages"], max_tokens=body["max_tokens"]))
        if isinstance(prompt := body["prompt"], str) != (dialect == "text"):
            return 422, {"error": "wrong kind of prompt"}
        ids = model.tokenizer.encode(prompt) if dialect == "text" else prompt
        with torch.no_grad():
            logp = model.network(torch.tensor([ids])).logits[0].log_softmax(-1)
        ids, best, name = [*ids, int(logp[-1].argmax())], logp.argmax(-1).tolist(), model.tokenizer.decode
        tops = [{n: logp[at, n].item() for n in (best[at], token)} for at, token in enumerate(ids[1:])]
        choice = {"text": "", "logprobs": None}
        if dialect == "prompt_logprobs" and "prompt_logprobs" in body:
            entries = [{n: {"logprob": value, "decoded_token": name([n])} for n, value in top.items()} for top in tops]
            choice["prompt_logprobs"] = [None, *entries[:-1]]
        elif dialect != "prompt_logprobs" and body.get("echo"):
            choice["logprobs"] = {
                "tokens": [name([token]) for token in ids],
                "token_logprobs": [None, *(top[token] for top, token in zip(tops, ids[1:], strict=True))],
                "top_logprobs": [None, *({name([n]): value for n, value in top.items()} for top in tops)],
            }
        return 200, {"choices": [choice], "usage": {"prompt_tokens": len(ids) - 1, "completion_tokens": 1}}

    return answer
