"""An HTTP client for the test's own review server."""

import json
import time
from http.client import HTTPConnection
from urllib.parse import urlsplit
from uuid import uuid4


def wait_until(get_value, timeout=60):
    """Return the first true result of `get_value()`."""
    deadline = time.monotonic() + timeout
    while not (value := get_value()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


class Client:
    """Sends requests to `url`. A path without a leading slash is under the result `name`."""

    def __init__(self, url, name=None):
        self.url = urlsplit(url)
        results = self.get_json("/api/results")["results"]
        self.key = next(each["key"] for each in results if name in (None, each["name"]))

    def send_request(self, path, body=None, query=None, **headers):
        path = path if path.startswith("/") else f"/api/results/{self.key}/{path}"
        connection = HTTPConnection(self.url.hostname, self.url.port)
        target = f"{path}?{self.url.query if query is None else query}"
        connection.request("POST" if body else "GET", target, body and json.dumps(body), headers)
        response = connection.getresponse()
        response.body = response.read()
        connection.close()
        return response

    def get_json(self, path, body=None):
        response = self.send_request(path, body)
        assert response.status == 200, response.body
        return json.loads(response.body)

    def send_command(self, type, request_id=None, **fields):
        body = {"id": request_id or uuid4().hex, "command": {"type": type, **fields}}
        return self.get_json("commands", body)

    def get_job(self, id):
        return next(job for job in self.get_json("status")["jobs"] if job["id"] == id)

    def wait_for_job(self, id):
        wait_until(lambda: self.get_job(id)["status"] not in ("queued", "running"))
        return self.get_job(id)

    def run_job(self, type, **fields):
        return self.wait_for_job(self.send_command(type, **fields)["job"])

    def list_undo_labels(self):
        return [step["label"] for step in self.get_json("history")["undo"]]
