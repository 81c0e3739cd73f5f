"""Bad requests, limits and clients that leave."""

import base64
import contextlib
import io
import json
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx2
import openai
import psutil
import pytest
from PIL import Image

from jaxmodels.inference.session import DecodeSession
from jaxmodels.serving import guard
from jaxmodels.serving.schema import ChatRequest
from tests.support import CLIP, FIXTURES, SQUARE, tiny

CHAT = "/v1/chat/completions"
HELLO = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "temperature": 0}
ENDLESS = HELLO | {"max_tokens": 400, "logit_bias": {"70": 100}}


def saying(*parts):
    return HELLO | {"messages": [{"role": "user", "content": list(parts)}]}


def picture(url):
    return {"type": "image_url", "image_url": {"url": url}}


def drawn(size, form):
    Image.new("1" if form == "PNG" else "L", size).save(file := io.BytesIO(), form)
    return picture(f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}")


def calling(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return HELLO | {"messages": [*HELLO["messages"], {"role": "assistant", "tool_calls": [call]}]}


BAD = [
    ({}, "messages"),
    ([], "The body"),
    (HELLO | {"messages": []}, "messages"),
    (HELLO | {"messages": [{"role": "wizard", "content": "Hi"}]}, "messages.0.role"),
    (HELLO | {"messages": [{"role": "user"}]}, "content"),
    (HELLO | {"messages": [{"role": "user", "content": "\ud800"}]}, "The body"),
    (HELLO | {"messages": [{"role": "user", "content": "Hi", "images": [str(SQUARE)]}]}, "images"),
    (HELLO | {"messages": [{"role": "user", "content": "word " * 600}]}, "context is"),
    (HELLO | {"messages": [{"role": "user", "content": "word " * 60_000}]}, "characters"),
    (HELLO | {"temperature": "hot"}, "temperature"),
    (HELLO | {"temperature": float("nan")}, "temperature"),
    (HELLO | {"top_p": 2}, "top-p"),
    (HELLO | {"max_tokens": 0}, "max_tokens"),
    (HELLO | {"n": 1000}, "`n`"),
    (HELLO | {"stop": [""]}, "stop string"),
    (HELLO | {"logit_bias": {"999999": 1}}, "logit_bias"),
    (HELLO | {"top_logprobs": 2}, "logprobs"),
    (HELLO | {"response_format": {"type": "json_schema"}}, "response_format"),
    (HELLO | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, "it has `not`"),
    (HELLO | {"tool_choice": "required"}, "there are no tools"),
    (HELLO | {"tool_choice": "any"}, "tool_choice"),
    (HELLO | {"continue_final_message": True}, "assistant's text as the last message"),
    (HELLO | {"add_generation_prompt": False}, "opposite"),
    (HELLO | {"tools": [{"type": "function", "function": {"name": "f"}}]}, "cannot show tools"),
    (HELLO | {"web_search_options": {}}, "does not support"),
    (HELLO | {"chat_template_kwargs": {"messages": []}}, "takes no `messages`"),
    (HELLO | {"reasoning_effort": "high"}, "thinking"),
    (calling("{not json"), "invalid JSON"),
    (saying(picture(str(SQUARE))), "opens no file"),
    (saying(picture(SQUARE.as_uri())), "opens no file"),
    (saying(picture("data:image/png;base64,%%%")), "base64"),
    (saying(picture("data:image/png;base64,AAAA")), "no picture"),
    (saying({"type": "image", "image": str(SQUARE)}), "messages.0.content"),
    (saying({"type": "input_audio", "input_audio": {"data": str(CLIP)}}), "base64"),
    (saying(drawn((8, 8), "EPS")), "no picture"),
    (saying(drawn((8000, 8000), "PNG")), "limit is 50,000,000"),
    (saying(*[drawn((8, 8), "PNG")] * 17), "limit is 16"),
    (saying(drawn((8, 8), "PNG")), "no vision"),
]


def assert_error(response, status, phrase):
    error = response.json()["error"]
    assert (response.status_code, error.keys()) == (status, {"message", "type", "param", "code"}), error
    assert phrase in error["message"]


def test_bad_requests_get_openais_errors_and_harm_no_other(serve):
    served = serve(tiny("llama"))
    alone = served.client.chat.completions.create(**ENDLESS).choices[0].message.content
    stream = served.client.chat.completions.create(**ENDLESS, stream=True)
    for body, phrase in BAD:
        assert_error(served.http.post(CHAT, content=json.dumps(body)), 400, phrase)
    for content in (b"", b"{", b"\xff\xfe", b"[" * 100_000):
        assert_error(served.http.post(CHAT, content=content), 400, "JSON")
    for prompt in ("", [], [[]], [-1], [10**6]):
        assert_error(served.http.post("/v1/completions", json={"prompt": prompt}), 400, "")
    assert_error(served.http.post("/v1/audio/transcriptions", json={}), 400, "file")
    assert_error(served.http.post("/v1/audio/transcriptions", data={"file": str(CLIP)}), 400, "file")
    assert_error(served.http.post("/v1/audio/transcriptions", files={"file": CLIP.read_bytes()}), 400, "no audio")
    assert_error(served.http.post("/v1/embeddings", json={}), 404, "POST /v1/completions")
    assert_error(served.http.get(CHAT), 405, "GET /v1/models")
    assert_error(served.http.post(CHAT, content=b" " * (guard.MAX_BODY_BYTES + 1)), 413, "32 MiB")
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == alone


def test_a_request_fetches_no_url(serve):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/cat.png"
        assert_error(serve(tiny("gemma4")).http.post(CHAT, json=saying(picture(url))), 400, "fetches no URL")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_api_key_guards_all_but_health(serve):
    served = serve(tiny("llama"), api_key="secret")
    assert served.client.models.list().data
    assert served.http.get("/health").json()["status"] == "ok"
    assert_error(served.http.post(CHAT, json=HELLO), 401, "API key")
    with pytest.raises(openai.AuthenticationError):
        served.client.with_options(api_key="secre").models.list()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://page.example", "Host": "page.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "page.example:8000"}, 403),
        ({"Origin": "http://localhost:3000", "Host": "localhost:8000"}, 200),
        ({"Host": "host.docker.internal:8000"}, 200),
    ],
)
def test_without_a_key_no_web_page_can_use_the_server(serve, headers, status):
    request = {
        "content": json.dumps(HELLO),
        "headers": {"Content-Type": "text/plain", "Authorization": "Bearer k", **headers},
    }
    assert serve(tiny("llama")).http.post(CHAT, **request).status_code == status
    assert serve(tiny("llama"), api_key="k").http.post(CHAT, **request).status_code == 200


def test_other_machines_need_a_key_unless_the_user_waives_it(run, monkeypatch):
    """The socket is a stand-in, so that nothing listens beyond loopback."""
    listener = contextlib.nullcontext(SimpleNamespace(getsockname=lambda: ("192.0.2.1", 8000)))
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: listener)
    command = ("serve", "--ckpt", "/absent", "--host", "192.0.2.1")
    run(*command).assert_refused("--api-key", "--no-api-key")
    run(*command, "--no-api-key").assert_refused("does not exist")


def test_a_body_of_too_many_values_is_refused_before_it_is_parsed(serve, monkeypatch):
    served = serve(tiny("llama"))
    assert_error(served.http.post(CHAT, json={"messages": [{}] * 5000}), 400, "messages")
    monkeypatch.setattr(ChatRequest, "model_validate_json", lambda body: pytest.fail("It was parsed."))
    for field in ("messages", "tools", "metadata"):
        assert_error(served.http.post(CHAT, json=HELLO | {field: [{}] * 20_000}), 400, "values")


def test_stalled_uploads_hold_no_place_in_the_queue(serve):
    served = serve(tiny("llama"), slots=1, max_queue=1)
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            stalled = stack.enter_context(
                socket.create_connection((served.http.base_url.host, served.http.base_url.port))
            )
            stalled.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{{".encode())
        served.wait_for(running=0)
        assert served.http.post(CHAT, json=HELLO).status_code == 200


def test_no_error_shows_a_path_of_the_server(serve):
    served = serve(tiny("llama"))
    responses = [served.http.post(CHAT, content=json.dumps(body)) for body, _ in BAD]
    responses.append(serve(tiny("gemma4")).http.post("/v1/audio/transcriptions", files={"file": b"no sound"}))
    for response in responses:
        assert response.status_code == 400
        assert not any(folder in response.text for folder in (str(FIXTURES), tempfile.gettempdir()))


def abandonable(url, body):
    """Sends a request, and returns the connection without reading from it."""
    content, connection = json.dumps(body).encode(), socket.create_connection((url.host, url.port))
    connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content)
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(serve, monkeypatch, stream):
    served, decode, steps = serve(tiny("llama"), slots=1, max_queue=1), DecodeSession.decode, []

    def slowly(self, requests, stop_ids):
        steps.append(threading.Event().wait(0.05))
        return decode(self, {row: each._replace(max_tokens=1) for row, each in requests.items()}, stop_ids)

    monkeypatch.setattr(DecodeSession, "decode", slowly)
    with abandonable(served.http.base_url, ENDLESS | {"stream": stream}):
        served.wait_for(running=1)
        with abandonable(served.http.base_url, ENDLESS | {"stream": stream}):
            served.wait_for(running=1, waiting=1)
            assert_error(served.http.post(CHAT, json=HELLO), 429, "queue")
        served.wait_for(running=1, waiting=0)
    served.wait_for(running=0, waiting=0)
    assert len(steps) < ENDLESS["max_tokens"]
    assert served.http.post(CHAT, json=HELLO).status_code == 200


def test_the_server_outlives_a_step_that_fails(serve, monkeypatch):
    client = serve(tiny("llama")).client
    with monkeypatch.context() as patch:
        patch.setattr(DecodeSession, "decode", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError):
            client.chat.completions.create(**HELLO)
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(client.chat.completions.create(**HELLO, stream=True))
    assert client.chat.completions.create(**HELLO).usage.completion_tokens == 4


def test_a_port_that_is_taken_is_reported(run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        run("serve", "--ckpt", FIXTURES / "llama", "--port", listener.getsockname()[1]).assert_refused("--port")


@pytest.mark.slow
def test_a_thousand_requests_leave_the_commands_memory_flat(tmp_path):
    command = ("-m", "jaxmodels", "serve", "--ckpt", "gemma4-nano", "--name", "tiny", "--port", "0", "--json")
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, stderr=log)
    try:
        url = httpx2.URL(json.loads(server.stdout.readline())["url"])
        assert url.host == "127.0.0.1"
        http = httpx2.Client(base_url=url.copy_with(path="/"), timeout=300, trust_env=False)
        bad = [body for body, phrase in BAD if phrase not in ("no vision", "context is")]
        good = [HELLO, HELLO | {"stream": True}, saying(drawn((300, 300), "PNG"))]

        def send(number):
            if number % 5 == 0:
                assert http.post(CHAT, content=json.dumps(bad[number // 5 % len(bad)])).status_code == 400
            elif number % 5 == 1:
                with abandonable(url, ENDLESS | {"max_tokens": 200, "stream": number % 2}):
                    threading.Event().wait(number % 7 / 100)
            else:
                assert http.post(CHAT, json=good[number % 3]).status_code == 200

        def resident_after(count, clients):
            with ThreadPoolExecutor(clients) as pool:
                list(pool.map(send, range(count)))
            return psutil.Process(server.pid).memory_info().rss

        resident_after(10, 1)
        before = resident_after(500, 12)
        after = resident_after(1000, 12)
        print(f"Resident memory went from {before / 1e6:.0f} to {after / 1e6:.0f} MB.")
        assert after - before < 0.03 * before
        server.send_signal(signal.SIGINT)
        assert server.wait(60) == 0
        assert "Traceback" not in (tmp_path / "log").read_text()
    finally:
        server.kill()
