"""A real engine that parks and shares, and ways to look into it."""

import os
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

from keyturn.engine.sharing.items import items_of
from keyturn.engine.ticket import Ticket
from keyturn.settings import ParkingSettings, SharingSettings
from keyturn_policies.sharing import PRIVATE, WEEK, Member, PoolRules
from tests.support.device import TOLERANCE
from tests.support.engines import Engine, engine_environment, running
from tests.support.models import DEEPSEEK, tiny_model

MODELS = {"grouped-query": {}, "latent": DEEPSEEK}
DAY = WEEK / 7
names = (f"tenant {number}" for number in count())


@contextmanager
def serving(folder, attention):
    model = tiny_model(folder / "model", **MODELS[attention])
    parking = ParkingSettings(ram_mib=16, disk_mib=64, folder=folder)
    settings = {"max_context": 768, "max_batch_tokens": 200, "cache_mib": 1, "max_sequences": 4}
    with (
        engine_environment(),
        running(model, "sealed", parking, SharingSettings(), **settings) as local,
    ):
        yield Served(local, model, TOLERANCE)


class NoCipher:
    """Parked files with protection off."""

    def encrypt_into(self, nonce, data, associated, into):
        into[: len(data)] = data

    def decrypt_into(self, nonce, data, associated, into):
        into[:] = memoryview(data)[: len(into)]


def settle(local):
    """Until no copy, write or step is under way."""
    local.scheduler.connector.store.settle()
    core = local.llm.llm_engine.engine_core.engine_core
    while local.scheduler.has_requests() or core.batch_queue:
        core.step_fn()


def clear_device(local):
    """As other tenants' traffic would, which also overwrites the blocks."""
    settle(local)
    pool = local.scheduler.block_pool
    blocks = pool.get_new_blocks(pool.get_num_free_blocks())
    for layer in local.runner.layers.values():
        layer.impl.cache(layer.kv_cache).pages[[block.block_id for block in blocks]] = 255
    pool.free_blocks(blocks)


class Served(Engine):
    """Its clock stands still until a test moves it."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.now, self.store = 0, self.scheduler.connector.store
        self.scheduler.connector.clock = lambda: self.now

    def tenant(self, member=PRIVATE, sponsor=False):
        self.local.worker.load_key(name := next(names), os.urandom(32))
        return Ticket(name, Member(pool=True, sponsor=name) if sponsor else member)

    def send(self, ticket, prompt, eligible=0, **options):
        ticket = replace(ticket, eligible=items_of(prompt[:eligible]))
        return self.generate((ticket, prompt), **options)[0]

    def hits(self, ticket, prompt, eligible=0):
        return self.send(ticket, prompt, eligible, max_tokens=1).num_cached_tokens

    def pool(self, prompt):
        for _ in range(2):
            self.hits(self.tenant(sponsor=True), [*prompt, 1], len(prompt))

    def settle(self):
        settle(self.local)

    def clear_device(self):
        clear_device(self.local)

    def parked_tokens(self, ticket):
        return 16 * self.store.ledger.held_by(ticket.handle) // self.store.block_bytes

    def pinned_tokens(self):
        self.settle()
        pool = self.scheduler.block_pool
        return 16 * (pool.num_gpu_blocks - 1 - pool.get_num_free_blocks())

    def files(self, ticket):
        runs = self.store.ledger.keys_of(ticket.handle)
        return [self.store.files.folder / run.file.hex() for run in reversed(runs)]

    def open(self, budget=4, catalogue=(), room=8):
        prefixes = self.scheduler.prefixes
        self.settle()
        prefixes.retire(prefixes.policy.stop())
        published, prefixes.policy.catalogue = prefixes.policy.catalogue, ()
        prefixes.retire(published)
        prefixes.open(PoolRules(budget, per_sponsor=3), catalogue, room)


class Traffic:
    """Requests that overlap, stepped by hand. Leaving lets them all finish."""

    def __init__(self, engine):
        self.engine, self.llm = engine, engine.local.llm.llm_engine
        self.cached, self.results = {}, {}

    def send(self, ticket, prompt, eligible=0, max_tokens=1):
        ticket = replace(ticket, eligible=items_of(prompt[:eligible]))
        options = {"max_tokens": max_tokens, "temperature": 0, "logprobs": 5}
        self.llm.add_request(
            name := next(names), *self.engine.local.prepare(ticket, prompt, **options)
        )
        return name

    def step(self, steps=1):
        for _ in range(steps):
            for result in self.llm.step():
                self.cached[result.request_id] = result.num_cached_tokens
                self.results[result.request_id] = result

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for _ in range(5000):
            if error[0] or not self.llm.has_unfinished_requests():
                return
            self.step()
        raise AssertionError("the queue is stuck")
