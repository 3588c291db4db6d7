"""A server on a free port of the loopback, in a thread."""

import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from typing import NamedTuple

import openai
from prometheus_client.parser import text_string_to_metric_families

from tico.serving.app import application
from tico.serving.server import listening, opened, server_for

KEY = "open-sesame"
HEADERS = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}


def client_for(port, key=KEY):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, timeout=60)


class Running(NamedTuple):
    port: int
    client: openai.OpenAI
    models: dict

    def send(self, path, body=None, headers=HEADERS):
        """Returns the connection, without waiting for an answer."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def raw(self, *request):
        connection = self.send(*request)
        response = connection.getresponse()
        answer = response.status, response.read().decode()
        connection.close()
        return answer

    def metric(self, name, **labels):
        samples = (one for family in text_string_to_metric_families(self.raw("/metrics")[1]) for one in family.samples)
        return sum(one.value for one in samples if one.name == name and one.labels.items() >= labels.items())


@contextmanager
def running(files, device="cpu", key=KEY, max_body_bytes=None, **options):
    """`files` are by the models' names."""
    with (
        opened(list(files.values()), list(files), device, **options) as served,
        hosting(application(served, key, max_body_bytes), served) as server,
    ):
        yield server


@contextmanager
def hosting(app, served=()):
    with listening("127.0.0.1", 0) as listener:
        server, port = server_for(app), listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with client_for(port) as client:
                yield Running(port, client, {model.name: model for model in served})
        finally:
            server.should_exit = True
            thread.join()


def wait_until(holds):
    for _ in range(3000):
        if holds():
            return
        time.sleep(0.01)
    raise AssertionError("It never happened.")


@contextmanager
def held(owner, method):
    """Calls of the method wait until the block ends. Gives the list of their arguments."""
    calls, released, original = [], threading.Event(), getattr(owner, method)
    setattr(owner, method, lambda *args: (calls.append(args), released.wait(), original(*args))[2])
    try:
        yield calls
    finally:
        released.set()
        delattr(owner, method)
