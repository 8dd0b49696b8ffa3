"""The engine's keyring and adapters in this process, over a worker that keeps what it is sent."""

import asyncio

import numpy as np

from keyturn.client.keyfile import KeyFile
from keyturn.client.verification import Attested
from keyturn.client.visitor import make_visit
from keyturn.engine.adapters.base import Base
from keyturn.engine.adapters.library import Library
from keyturn.engine.adapters.shelf import Shelf
from keyturn.engine.adapters.uploads import Uploads
from keyturn.engine.keyring import Keyring
from keyturn.errors import ApiError
from keyturn.protocol.adapters import Manifest, name_id
from keyturn.settings import AdapterSettings
from keyturn_attestation.claims import Sharing, Statement
from tests.support.adapters import MODULES, upload
from tests.support.impostor import MODEL, statement

BASE = "meta-llama/Llama-3.1-8B-Instruct"


class Worker:
    def __init__(self):
        self.adapters, self.loads, self.parts = {}, 0, 0

    async def load_adapter(self, number, pieces):
        self.parts += 1
        self.loads += number not in self.adapters
        self.adapters.setdefault(number, {}).update(
            (
                f"base_model.model.{module}.lora_{side}.weight",
                np.frombuffer(data, "f4").reshape(shape),
            )
            for module, side, shape, data in pieces
        )

    async def drop_adapter(self, number):
        self.adapters.pop(number, None)

    async def _nothing(self, *arguments):
        pass

    load_key = drop_key = abort = _nothing


class Engine:
    """One boot. Another over the same folder is a reboot."""

    def __init__(self, folder, model=MODEL, modules=MODULES, dtype="float32", **limits):
        self.folder, self.worker, self._runner = folder, Worker(), asyncio.Runner()
        self.run, self.close = self._runner.run, self._runner.close
        self.keyring = Keyring(self.worker, Sharing())
        base = Base([BASE, "alias"], modules, dtype, AdapterSettings(**limits))
        self.library = Library(base, Shelf(folder), self.keyring, self.worker)
        self.uploads = Uploads(self.library)
        text = statement(release_key=self.keyring.release_key.public, model=model)
        self.attested = Attested(Statement.model_validate_json(text), text, policy=None, time=0)


class Owner:
    """A tenant that has released to an engine."""

    def __init__(self, engine, key_file=None):
        self.engine, self.most = engine, 8
        self.take(key_file or KeyFile.generate("https://localhost", "policy"))

    def take(self, key_file):
        """Takes over a changed key file, and brings it to the engine."""
        self.key_file, self.id = key_file, key_file.tenant_id
        self.engine.run(self.visit())

    def visit(self):
        release = not self.key_file.current_record.erased
        visit = make_visit(self.key_file, self.engine.attested, release, None, 0.0)
        return self.engine.keyring.receive(visit)

    def hold(self, holdings):
        self.take(self.key_file.with_record(self.key_file.current_record.holding(holdings)))

    @property
    def holdings(self):
        return self.key_file.current_record.adapters

    @property
    def files(self):
        return sorted((self.engine.folder / self.id).glob("*"))

    def name_id(self, name):
        return name_id(self.key_file.keys.storage_key, name)

    def body(self, name, what, **manifest):
        keys = self.key_file.keys
        check = name_id([keys.storage_key, *keys.later_storage_keys][-1], name)
        fields = {"name": name, "key_check": check, "config": what.config} | manifest
        with what.open() as file:
            return Manifest(**fields).framed() + file.read()

    def send(self, body, size=None):
        """Gives the stored file's version, which no record names yet."""
        size = len(body) if size is None else size
        return self.engine.run(self.engine.uploads.receive(self.id, pieces(body), size, self.most))

    def add(self, name, what=None, **manifest):
        stored = self.send(self.body(name, what or upload(), **manifest))
        self.hold(self.holdings.adding(self.name_id(name), stored))

    def remove(self, name):
        self.hold(self.holdings.removing(self.name_id(name)))

    def lending(self, name):
        return self.engine.library.lending(self.id, name, self.most)

    def weights(self, name):
        """As the worker has them for a request."""

        async def borrow():
            async with self.lending(name) as loaded:
                return self.engine.worker.adapters[loaded.number]

        return self.engine.run(borrow())

    def outcome(self, name):
        """`ok`, or the error's code."""
        try:
            self.weights(name)
        except ApiError as error:
            return error.code
        return "ok"

    def states(self):
        listed = self.engine.run(self.engine.library.listed(self.id, self.most))
        return {each.name: each.state for each in listed}


async def pieces(body, size=3001):
    for start in range(0, len(body), size):
        yield body[start : start + size]


def are_scaled(found, tensors, scale=2):
    """Whether the worker has exactly these tensors, with each B scaled."""
    return found.keys() == tensors.keys() and all(
        np.array_equal(found[name], tensor * (scale if "lora_B" in name else 1))
        for name, tensor in tensors.items()
    )
