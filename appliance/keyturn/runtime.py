"""The private folder in which the appliance's processes meet, and HTTP over its sockets."""

import http.client
import json
import socket
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from keyturn.errors import ApiError, engine_unavailable
from keyturn.files import read_toml
from keyturn.settings import Settings

# Generous, since the attester hashes the whole model before its first answer for each engine.
CALL_SECONDS = 300


@dataclass(frozen=True)
class Runtime:
    folder: Path

    @property
    def settings_file(self) -> Path:
        return self.folder / "appliance.toml"

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def attester(self) -> Path:
        return self.folder / "attester.sock"

    @property
    def engine(self) -> Path:
        return self.folder / "engine.sock"

    def settings(self) -> Settings:
        return read_toml(self.settings_file, Settings)


class UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: Path, timeout: float | None) -> None:
        super().__init__("localhost")
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(timeout)
        try:
            self.sock.connect(str(path))
        except OSError:
            self.close()
            raise engine_unavailable() from None

    def ask(
        self, route: str, body: bytes | None, headers: Mapping[str, str]
    ) -> http.client.HTTPResponse:
        """Send a request. Anything but success is raised as the error to pass on."""
        try:
            method = "GET" if body is None else "POST"
            self.request(method, route, body, {"content-type": "application/json", **headers})
            response = self.getresponse()
            if response.status == 200:
                return response
            error = json.loads(response.read())["error"]
        except (OSError, http.client.HTTPException, ValueError, KeyError):
            raise engine_unavailable() from None
        # keyturn's own codes are words, and vLLM's are numbers.
        if isinstance(error["code"], str):
            raise ApiError(
                response.status, error["code"], error["message"], record=error.get("record")
            )
        if response.status < 500:
            raise ApiError(400, "invalid_request", error["message"], error["param"])
        raise engine_unavailable()  # its text may quote another tenant's request

    def fetch(self, route: str, body: bytes | None, headers: Mapping[str, str]) -> bytes:
        response = self.ask(route, body, headers)
        try:
            return response.read()
        except (OSError, http.client.HTTPException):
            raise engine_unavailable() from None


def call(
    path: Path, route: str, body: bytes | None = None, headers: Mapping[str, str] = {}
) -> bytes:
    with closing(UnixConnection(path, CALL_SECONDS)) as connection:
        return connection.fetch(route, body, headers)
