"""A running `torsion web`, and requests to it."""

import json
import re
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

from tests.support.shell import PATIENCE_S


class Web:
    def __init__(self, shell, *words, context=None):
        self.process = shell.spawn("torsion", "web", "--port", "0", *words)
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        self.link = re.search(r"http\S+", line)[0]
        self.url, _, self.token = self.link.partition("/#token=")
        self._opener = build_opener(ProxyHandler({}), HTTPSHandler(context=context))

    def open(self, path, method="GET", body=None, token=None, **headers):
        """Sends a request. A relative path is below /api/v1, and an empty token sends none."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        if token is None:
            token = self.token
        if token:
            headers["Authorization"] = f"Bearer {token}"
        data = None if body is None else json.dumps(body).encode()
        url = self.url + (path if path.startswith("/") else f"/api/v1/{path}")
        request = Request(url, data, headers | {"Content-Type": "application/json"}, method=method)
        try:
            return self._opener.open(request, timeout=PATIENCE_S)
        except HTTPError as refusal:
            return refusal

    def ask(self, *words, **options):
        with self.open(*words, **options) as response:
            content = response.read()
        is_json = "json" in response.headers.get("Content-Type", "") and content
        return response.status, json.loads(content) if is_json else content.decode()

    def stop(self):
        self.process.terminate()
        _, errors = self.process.communicate()
        assert (errors, self.process.returncode) == ("", 0), errors
