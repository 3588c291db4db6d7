"""The key, the limits, clients that leave, failures, and the command."""

import json
import re
import signal
import subprocess
import sys

import openai
import pytest

import tico
from tests.generation import tiny
from tests.serving.running import HEADERS, KEY, client_for, held, hosting, running, wait_until
from tests.support import ROOT
from tests.tasks.stored import stored
from tico.errors import DeviceError

pytestmark = pytest.mark.filterwarnings("ignore:^deprecated$")  # the client says so of /v1/completions

PAGED = ROOT / "tests/stored/v2/generation/paged.circle"
STORED = json.loads(PAGED.with_suffix(".json").read_text())
ASKED = dict(model="paged", prompt=STORED["prompt_tokens"], max_tokens=20, temperature=0)
ANSWER = tiny.tokenizer().decode(STORED["tokens"], skip_special_tokens=True)


@pytest.fixture(scope="module")
def server():
    with running({"paged": PAGED}, max_requests=2, max_body_bytes=10_000) as server:
        yield server


def runner_of(server):
    return server.models["paged"].worker.scheduler.runner


def test_the_application_serves_under_another_host_and_closes_with_it(monkeypatch):
    closed, close = [], tico.Engine.close
    monkeypatch.setattr(tico.Engine, "close", lambda engine: closed.append(close(engine)))
    with hosting(tico.asgi_app(PAGED, device="cpu", api_key=KEY, max_sequences=2)) as server:
        assert server.client.completions.create(**ASKED).choices[0].text == ANSWER
        assert server.raw("/v1/models", None, {})[0] == 401 and not closed
    assert closed


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [((), {}, "path of each file"), (([PAGED],), {}, "path of each file"), ((PAGED,), {"api_key": ""}, "key is empty")],
)
def test_the_application_refuses_bad_arguments(files, options, message):
    with pytest.raises(tico.InputError, match=message):
        tico.asgi_app(*files, device="cpu", **options)


def test_models_and_metrics(server):
    (model,) = server.client.models.list().data
    assert (model.id, model.task) == ("paged", "generate") and server.client.models.retrieve("paged") == model
    with pytest.raises(openai.NotFoundError, match="This server has: paged") as missing:
        server.client.completions.create(**ASKED | {"model": "gpt-4"})
    assert missing.value.code == "model_not_found"
    before = server.metric("tico_new_tokens_total", model="paged")
    server.client.completions.create(**ASKED)
    assert server.metric("tico_new_tokens_total", model="paged") == before + 20
    assert server.metric("tico_requests_total", route="/v1/completions", status="404") == 1
    assert server.metric("tico_first_token_seconds_count") >= 1
    assert "/v1/rerank" in json.loads(server.raw("/openapi.json")[1])["paths"]


def test_all_but_health_needs_the_key(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key=KEY[:-1]).models.list()
    for headers in ({}, {"Authorization": "Bearer é"}, {"Authorization": KEY}):
        assert [server.raw(path, None, headers)[0] for path in ("/v1/models", "/metrics", "/health")] == [401, 401, 200]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/completions", '{"prompt": "a",}', 400, "not valid JSON"),
        ("/v1/completions", "", 400, "a JSON object"),
        ("/v1/completions", "[1]", 400, "a JSON object"),
        ("/v1/completions", "[" * 9000, 400, ""),
        ("/v1/completions", b'{"prompt": "\xff"}', 400, ""),
        ("/v1/completions", r'{"prompt": "\ud800"}', 400, "Unicode"),
        ("/v1/completions", r'{"prompt": "a", "\ud800": 1}', 400, "no such parameter"),
        ("/v1/completions", '{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        ("/v1/completions", " " * 3_000_000, 413, "10,000 bytes"),
        ("/v1/completions", [b" " * 6000] * 2, 413, "10,000 bytes"),
        ("/v1/completions", None, 405, "Not Allowed"),
        ("/v1/responses", "{}", 404, "Not Found"),
    ],
    ids=lambda item: ascii(item)[:20],
)
def test_bad_requests_get_errors_in_openai_s_form(server, path, body, status, message):
    code, text = server.raw(path, body)
    error = json.loads(text)["error"]
    assert code == status and message in error["message"] and error.keys() == {"message", "type", "param", "code"}


def test_a_body_that_is_announced_as_too_large_is_not_waited_for(server):
    assert server.raw("/v1/completions", b"", HEADERS | {"Content-Length": str(1 << 40)})[0] == 413


def test_a_full_queue_refuses_and_clients_that_leave_free_their_pages(server):
    model, made = server.models["paged"], server.metric("tico_new_tokens_total")
    with held(runner_of(server), "decode") as calls:
        bodies = (ASKED | {"max_tokens": 500, "ignore_eos": True, "stream": stream} for stream in (False, True))
        connections = [server.send("/v1/completions", json.dumps(body)) for body in bodies]
        wait_until(lambda: calls and model.open_requests == 2)
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(**ASKED)
        assert server.metric("tico_free_pages") < server.metric("tico_pages")
        for connection in connections:
            connection.close()
        wait_until(lambda: not model.open_requests)
    wait_until(lambda: server.metric("tico_free_pages") == server.metric("tico_pages"))
    assert server.metric("tico_new_tokens_total") <= made + 4
    assert server.client.completions.create(**ASKED).choices[0].text == ANSWER


def test_a_device_error_fails_its_requests_and_shows_in_health(server, monkeypatch):
    def fail(rows):
        raise DeviceError("The chip is on fire.")

    with monkeypatch.context() as patch:
        patch.setattr(runner_of(server), "decode", fail)
        with pytest.raises(openai.InternalServerError, match="on fire"):
            server.client.completions.create(**ASKED)
        with pytest.raises(openai.APIError, match="on fire"):
            list(server.client.completions.create(**ASKED, stream=True))
    assert server.raw("/health") == (503, '{"status":"failing","errors":{"paged":"The chip is on fire."}}')
    assert server.raw("/health", None, {}) == (503, '{"status":"failing"}')
    assert server.client.completions.create(**ASKED).choices[0].text == ANSWER
    assert server.raw("/health")[0] == 200


def test_the_command_s_refusals(server, tt_export, monkeypatch):
    for words, message in [
        ((PAGED, "--port", server.port), "Give another --host or --port"),
        ((PAGED, PAGED, "--port", 0), "one --name for each"),
        ((stored("embed")[0], ROOT / "tests/stored/v1/state.circle", "--port", 0), "Cannot serve state. .* --task"),
        ((PAGED, "--api-key", ""), "key is empty"),
    ]:
        assert re.search(message, tt_export("serve", *words, status=2).output)
    monkeypatch.setattr("tico.serving.asgi.find_spec", lambda name: None)
    assert 'pip install ".[serve]"' in tt_export("serve", PAGED, status=2).output


def test_sigterm_lets_a_running_answer_finish(monkeypatch):
    monkeypatch.setenv("TT_EXPORT_API_KEY", KEY)
    command = [sys.executable, "-m", "tico_cli", "serve", PAGED, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = re.search(r"at http://127\.0\.0\.1:(\d+)/v1", process.stderr.readline())[1]
            with client_for(port) as client:
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(api_key="other").models.list()
                more = dict(stream=True, stream_options={"include_usage": True}, extra_body={"ignore_eos": True})
                stream = client.completions.create(**ASKED | {"max_tokens": 100}, **more)
                process.send_signal(signal.SIGTERM)
                assert list(stream)[-1].usage.completion_tokens == 100
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()
