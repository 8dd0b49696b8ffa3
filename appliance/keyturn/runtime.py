"""The private folder in which the appliance's processes meet, and HTTP over its sockets."""

import http.client
import json
import os
import shutil
import socket
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keyturn.catalogue import Catalogue
from keyturn.errors import ApiError, engine_unavailable
from keyturn.files import read_toml
from keyturn.settings import Settings
from keyturn_attestation.claims import Sharing

CALL_SECONDS = 60
PARKED_PREFIX = "keyturn-parked-"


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
    def catalogue_file(self) -> Path:
        return self.folder / "catalogue.json"

    @property
    def release_file(self) -> Path:
        return self.folder / "release.json"

    @property
    def simulator_file(self) -> Path:
        return self.folder / "simulator.json"

    @property
    def parked(self) -> Path:
        """Stands for the folder for parked files."""
        return self.folder / "parked"

    @property
    def adapters(self) -> Path:
        """Stands for the folder of adapters: `TENANT_ID/FILE`, encrypted and never changed."""
        return self.folder / "adapters"

    # Each part has a folder of its own, since in the image each is another user.

    @property
    def attester(self) -> Path:
        return self.folder / "attester/socket"

    @property
    def engine(self) -> Path:
        return self.folder / "engine/socket"

    @property
    def gateway_ready(self) -> Path:
        return self.folder / "gateway/ready"

    def settings(self) -> Settings:
        return read_toml(self.settings_file, Settings)

    def catalogue(self) -> Catalogue:
        return Catalogue.model_validate_json(self.catalogue_file.read_bytes())

    def sharing(self) -> Sharing:
        return Sharing(catalogue=self.catalogue().digest, pool_q=self.settings().sharing.pool_q)


def announce_ready() -> None:
    """To systemd, in the image."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1", address)


def delete_parked(parent: Path, sparing: Path | None = None) -> None:
    """Each engine parks in a folder of its own, which nobody can read once that engine is gone."""
    for folder in set(parent.glob(f"{PARKED_PREFIX}*")) - {sparing}:
        shutil.rmtree(folder, ignore_errors=True)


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
        self, route: str, body: bytes | Iterable[bytes] | None, headers: Mapping[str, str]
    ) -> http.client.HTTPResponse:
        """Send a request. Anything but success is raised as the error to pass on."""
        try:
            method = "GET" if body is None else "POST"
            self.request(method, route, body, {"content-type": "application/json", **headers})
            response = self.getresponse()
            if response.status == 200:
                return response
            error = json.loads(response.read())["error"]
        except OSError, http.client.HTTPException, ValueError, KeyError:
            raise engine_unavailable() from None
        raise passed_on(error, response.status)

    def fetch(
        self, route: str, body: bytes | Iterable[bytes] | None, headers: Mapping[str, str]
    ) -> bytes:
        response = self.ask(route, body, headers)
        try:
            return response.read()
        except OSError, http.client.HTTPException:
            raise engine_unavailable() from None


def passed_on(error: dict[str, Any], status: int) -> ApiError:
    """An inner error, as far as a tenant may see it. keyturn's codes are words, vLLM's numbers."""
    if isinstance(error["code"], str):
        return ApiError(
            status, error["code"], error["message"], error.get("param"), error.get("record")
        )
    if error["code"] < 500:
        return ApiError(400, "invalid_request", error["message"], error["param"])
    return engine_unavailable()  # its text may quote another tenant's request


def call(
    path: Path,
    route: str,
    body: bytes | None = None,
    headers: Mapping[str, str] = {},
    timeout: float = CALL_SECONDS,
) -> bytes:
    with closing(UnixConnection(path, timeout)) as connection:
        return connection.fetch(route, body, headers)
