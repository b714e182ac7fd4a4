"""Where keys go, and what becomes of a server's bad minute."""

import asyncio
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

import pytest
from servers import Mock, completion, shout
from small_runs import train

import odistill as od
from odistill.teachers.client import read_usage

pytestmark = pytest.mark.filterwarnings("ignore::odistill.errors.OdistillWarning")
SECRETS = {"OPENAI_API_KEY": "sk-made-up", "OPENAI_ORG_ID": "org-made-up", "OPENAI_PROJECT_ID": "proj-made-up"}
SECRETS |= {"OPENAI_CUSTOM_HEADERS": "X-Gateway: pass-made-up"}


def taught(server, **given):
    run = train("off_policy", teacher=od.connect("m", url=server.url), **{"max_answer_tokens": "auto"} | given)
    return [row["answer"] for row in run.teacher_answers if not row.get("dropped")]


def test_openais_variables_go_to_their_own_server_alone(server, monkeypatch):
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    od.connect("m", url=server.url).ask("a")
    with Mock() as home:
        monkeypatch.setenv("OPENAI_BASE_URL", home.url)
        od.connect("m", url=home.url).ask("a")
        od.connect("default", url=server.url, api_key="its-own").ask("a")
    assert (
        home.headers[0].count("made-up") == 4
        and "made-up" not in str(server.headers)
        and "its-own" in server.headers[-1]
    )


def test_key_env_gives_each_host_its_own_key(server, odistill, monkeypatch, tmp_path):
    monkeypatch.setenv("MINE", "key-made-up")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.csv").write_text("prompt,answer\na,A\n")
    with Mock() as other:
        other.answer = lambda body: completion("yes")
        key = f"--key-env 127.0.0.1:{other.server_port}=MINE"
        odistill(f"evaluate p.csv --models m={server.url}#m --judge {other.url}#j {key}")
    assert all("key-made-up" in each for each in other.headers) and "made-up" not in str(server.headers)
    server.key = "key-made-up"
    assert "--key-env HOST=NAME" in odistill(f"chat {server.url} a --key-env localhost=MINE", 1).err
    assert odistill(f"chat {server.url} a --key-env localhost=X --key-env 127.0.0.1=MINE").out == "A\n"
    assert "is not set" in odistill(f"chat {server.url} a --key-env 127.0.0.1=NO_SUCH", 1).err
    assert "sk-1" not in odistill(f"chat {server.url} a --key-env 127.0.0.1=sk-1", 1).err


def test_a_servers_only_model_needs_no_name(server):
    server.models = ["one"]
    assert od.connect("default", url=server.url).ask("a") == "A" and server.requests[0]["model"] == "one"
    server.models += ["two"]
    with pytest.raises(od.OdistillError, match="several models.*'one', 'two'"):
        od.connect("default", url=server.url).ask("a")


@pytest.mark.parametrize(
    "fault",
    [
        (400, {"error": "flagged"}),
        (403, {"error": "moderation"}),
        (500, {}),
        (200, {"error": {"code": 403}}),
        completion(""),
    ]
    + [(200, {"choices": []}), (400, {"error": "The temperature of this prompt is flagged."})]
    + [completion("Half", end) for end in ("abort", "RECITATION", None)],
    ids=str,
)
@pytest.mark.parametrize("prompt", ["a", "ccc"])
def test_one_bad_prompt_is_left_out_and_a_server_that_fails_all_is_an_error(server, fault, prompt):
    server.answer = lambda body: fault if body["messages"][-1]["content"] == prompt else shout(body)
    assert taught(server) == [text for text in ["A", "BB", "CCC", "DDDD", "E"] if text != prompt.upper()]
    server.answer = lambda body: fault
    with pytest.raises(od.OdistillError):
        taught(server)


def test_an_aborted_reply_is_asked_for_again_and_both_are_counted(server):
    server.answer = lambda body: (
        completion("Hal", "abort") if len(server.requests) == 1 else completion("Half", "end_turn")
    )
    assert (teacher := od.connect("m", url=server.url)).ask("a") == "Half" and teacher.usage["output"] == 20


def test_a_prompt_that_the_server_cut_is_left_out_until_it_is_mended(server, tmp_path):
    def answer(body):
        status, reply = shout(body)
        return status, reply | {"usage": {"prompt_tokens": context, "completion_tokens": 1}}

    server.answer, context = answer, 512
    given = {"teacher": od.connect("m", url=server.url).with_note("word " * 999), "out": tmp_path}
    with pytest.raises(od.OdistillError, match="read only 512 tokens"):
        train("off_policy", **given)
    context = 1010
    assert train("off_policy", **given, resume=True).finished


def test_an_answer_sent_as_reasoning_is_the_answer(server):
    server.answer = lambda body: completion(None, reasoning_content="13")
    assert od.connect("m", url=server.url).ask("6+7?") == "13"


def test_the_calls_limit_beats_the_connections_and_with_neither_none_is_sent(server):
    for options, limit in [({"max_tokens": 5}, 9), ({"max_tokens": 5}, None), ({}, None)]:
        od.connect("m", url=server.url, **options).ask("a", max_tokens=limit)
    taught(server, prompts=["a"])
    assert [body.get("max_tokens") for body in server.requests] == [9, 5, None, None]


def test_a_rate_limit_is_waited_out_for_over_a_minute(server, monkeypatch):
    waited, sleep = [], asyncio.sleep
    monkeypatch.setattr(
        "servers.Handler.send_header",
        lambda self, *pair: "retry" in pair[0] or BaseHTTPRequestHandler.send_header(self, *pair),
    )
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: waited.append(seconds) or sleep(0))
    server.answer = lambda body: (429, {}) if sum(waited) < 90 else shout(body)
    assert od.connect("m", url=server.url).ask("a") == "A"


def test_timeout_bounds_a_reply_that_drips():
    def drip():
        with suppress(OSError), listener.accept()[0] as line:
            line.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            for _ in range(500):
                line.sendall(b"\n")
                time.sleep(0.02)

    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(od.OdistillError, match="timed out"):
        threading.Thread(target=drip, daemon=True).start()
        od.connect("m", url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1", timeout=0.3, max_retries=0).ask("a")


@pytest.mark.parametrize(
    "given, counted",
    [
        ({"input_tokens": 3, "output_tokens": "4"}, True),
        ({"prompt_tokens": 3, "completion_tokens": 1, "total_tokens": 7}, True),
    ]
    + [(odd, False) for odd in (None, [], "n/a", {"prompt_tokens": float("nan"), "completion_tokens": -1})],
)
def test_odd_usage_is_counted_or_said_to_be_missing(given, counted):
    expected = {"input": 3, "output": 4, "cost": 8} if counted else {"unpriced": 1}
    assert read_usage(given, {"teacher_output": 2e6}) == expected


def test_another_model_behind_the_same_address_is_another_teacher(server, tmp_path):
    server.models = ["one"]
    train("off_policy", teacher=od.connect("default", url=server.url), out=tmp_path)
    server.models = ["two"]
    with pytest.raises(od.OdistillError, match="was 'one', now 'two'"):
        train("off_policy", teacher=od.connect("default", url=server.url), out=tmp_path)
