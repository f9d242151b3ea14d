"""A fixture's server on a loopback port, in a thread of the test process."""

import base64
import contextlib
import http.client
import io
import json
import threading
import time
from dataclasses import dataclass

import httpx
import openai
from PIL import Image

from fastdeploy_vl import Predictor
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.protocol.callers import HostRule
from fastdeploy_vl.protocol.limits import ServerLimits
from fastdeploy_vl.protocol.names import ServedNames
from fastdeploy_vl.protocol.requests import CHAT as CHAT_PATH
from fastdeploy_vl.server import run
from fastdeploy_vl.server.app import create_app
from fastdeploy_vl.server.service import Service
from tests.support import checkpoint_of

NAME = "small"
PATIENCE = 60  # seconds; only a failing test waits that long


@dataclass
class Served:
    url: str
    model: Predictor  # on the server's engine, so it gives the expected replies
    http: httpx.Client
    client: openai.OpenAI

    def post(self, messages=None, **fields):
        return self.http.post(CHAT_PATH, json=body(messages, **fields))

    def create(self, messages=None, **fields):
        return self.client.chat.completions.create(**body(messages, **fields))

    def begin(self, messages=None, **fields):
        return begin(self.url, messages, **fields)

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"fastdeploy_vl_{name} "))

    def wait_until_idle(self):
        """No request is left, and every block is free."""

        def is_idle():
            if self.metric("requests_waiting"):
                return False
            usage = self.model.engine.usage()
            return not (usage.running or usage.waiting) and usage.free_blocks == usage.blocks

        wait_until(is_idle)


@contextlib.contextmanager
def serving(
    fixture="smolvlm",
    *,
    access=None,
    limits=None,
    api_keys=(),
    any_name=True,
    allowed_hosts=(),
    origins=(),
    **options,
):
    """`fixture` may be a checkpoint's Path. `limits` is a dict, and `options` are the predictor's."""
    checkpoint = checkpoint_of(fixture) if isinstance(fixture, str) else fixture
    options = {"device": "cpu", "num_threads": 1, "kv_cache_bytes": 16 << 20} | options
    with (
        run.bind("127.0.0.1", 0) as listener,
        Predictor(checkpoint, **options) as model,
    ):
        listener.listen(2048)
        url = run.url_of(listener)
        service = Service(model.engine, access or ImageAccess(), ServerLimits(**limits or {}))
        hosts = HostRule("127.0.0.1", allowed_hosts, has_key=bool(api_keys), origins=origins)
        app = create_app(
            service, ServedNames([NAME], model.engine.adapter_names, any_name), api_keys=api_keys, hosts=hosts
        )
        server = run.Server(app, model.engine)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False) as plain:
                transport = openai.DefaultHttpxClient(trust_env=False, verify=False)
                key = api_keys[0] if api_keys else "none"
                with openai.OpenAI(
                    base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=PATIENCE, http_client=transport
                ) as client:
                    yield Served(url, model, plain, client)
        finally:
            model.close()
            server.should_exit = True
            thread.join(PATIENCE)


def body(messages=None, **fields):
    """Greedy and short, unless the fields say otherwise."""
    usual = {"model": NAME, "messages": messages or user("Hello"), "temperature": 0, "max_tokens": 4}
    return usual | fields


def user(text, *urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def png(shade=0, size=(28, 28)):
    file = io.BytesIO()
    Image.new("RGB", size, (shade % 256, shade // 256, 99)).save(file, "PNG")
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def begin(url, messages=None, **fields):
    """Sends a request on a connection of its own, to be read or closed later."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=PATIENCE)
    connection.request("POST", CHAT_PATH, json.dumps(body(messages, **fields)).encode())
    return connection


def finish(connection):
    """The status and the text of a request that was begun."""
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, response.read().decode()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def refusal(response, status=400):
    """The error, which must have that status and OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert "Traceback" not in error["message"]
    return error


class Gate(contextlib.AbstractContextManager):
    """Holds up calls until it is opened, or left."""

    def __init__(self):
        self._reached, self._opened = threading.Event(), threading.Event()

    def hold(self):
        self._reached.set()
        self._opened.wait(2 * PATIENCE)

    def before(self, function):
        def held(*arguments, **options):
            self.hold()
            return function(*arguments, **options)

        return held

    def wait_until_reached(self):
        assert self._reached.wait(PATIENCE)

    def open(self):
        self._opened.set()

    def __exit__(self, *_exception):
        self.open()
