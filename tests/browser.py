"""Headless Chromium, driven by the DevTools protocol over its standard input and output."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess

import pytest

PROGRAM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
needs_browser = pytest.mark.skipif(not PROGRAM, reason="needs chromium or google-chrome on the PATH")

_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--remote-debugging-pipe"),
    *("--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"),
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
)


class Tab:
    def __init__(self, process, page):
        self.events, self._process, self._numbers, self._session = [], process, itertools.count(1), {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        self.call("Page.enable")
        self.call("Network.enable")
        self.call("Page.navigate", url=page.as_uri())
        while not self.evaluate("location.protocol == 'file:' && document.readyState == 'complete'"):
            pass

    @property
    def requests(self):
        return [
            each["params"]["request"]["url"] for each in self.events if each["method"] == "Network.requestWillBeSent"
        ]

    def evaluate(self, script):
        return self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)["result"][
            "value"
        ]

    def call(self, method, **parameters):
        request = {"id": next(self._numbers), "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while "id" not in (message := self._receive()):
            self.events.append(message)
        return message["result"]

    def _receive(self):
        return json.loads(b"".join(itertools.takewhile(b"\0".__ne__, iter(lambda: self._process.stdout.read(1), b""))))


@contextlib.contextmanager
def opened(page, profile):
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 1>&2', "sh", PROGRAM, *_FLAGS, f"--user-data-dir={profile}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield Tab(process, page)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
