"""A server on loopback, and the means to call it and to watch it."""

import http.client
import json
import time
from contextlib import contextmanager

import openai

from treadle.events import Failed, Finished
from treadle.network.server.server import Server
from treadle.network.server.settings import Settings
from treadle.options import Options
from treadle.worker import Worker

OPTIONS = Options(threads=1)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value


def strict_json(data):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(data, parse_constant=refuse)


class Served:
    def __init__(self, server, source, key):
        self.server, self.source, self.url = server, source, server.url
        self.events = []
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0)
        server.start(source, self.events.extend)

    def send(self, path, body=None, headers=(), method=None):
        """The connection, on which the call has been made."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=30)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, dict(headers))
        return connection

    def call(self, *arguments, **keywords):
        connection = self.send(*arguments, **keywords)
        try:
            response = connection.getresponse()
            data = response.read()
        finally:
            connection.close()
        is_json = response.headers["content-type"] == "application/json"
        return response.status, strict_json(data) if is_json else data.decode()

    def seen(self, kind):
        return [event for event in self.events[:] if isinstance(event, kind)]


@contextmanager
def serving(model, source=None, options=OPTIONS, **settings):
    server = Server(Settings(model=model, options=options, name="tiny", port=0, **settings))
    source = source or Worker(model, options)
    try:
        served = Served(server, source, settings.get("api_key"))
        with served.client:
            yield served
    finally:
        server.close()
        source.close()


def follow(source, jobs, on_event=lambda _: None, seconds=60):
    """Every event, until that many jobs have finished or the source has failed."""
    events = []

    def over():
        for event in source.poll(0.02):
            events.append(event)
            on_event(event)
        return sum(type(each) is Finished for each in events) >= jobs or Failed in map(type, events)

    wait_until(over, seconds)
    return events


def results_of(events):
    finished = sorted((event for event in events if type(event) is Finished), key=lambda event: event.job)
    return [event.result for event in finished]
