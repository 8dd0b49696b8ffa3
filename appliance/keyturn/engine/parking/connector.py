"""vLLM's KV connector for parking.

A request waits in the queue until its parked blocks have been checked and staged on the device,
and only those count as hits. So no load can fail. Scheduler and worker share a process.
"""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
)

from keyturn.engine.backend import protected_layers
from keyturn.engine.launch import BLOCK_SIZE
from keyturn.engine.parking.files import Files
from keyturn.engine.parking.pages import Pages
from keyturn.engine.parking.revivals import Revivals
from keyturn.engine.parking.store import Store
from keyturn.engine.ticket import SHARED, Ticket
from keyturn.settings import ParkingSettings

REST_SECONDS = 0.005  # a new request may wait this long


@dataclass
class Orders(KVConnectorMetadata):
    """For the worker, before a step."""

    loads: list[Callable[[], None]] = field(default_factory=list)
    shared_tokens: dict[str, int] = field(default_factory=dict)  # of each request that starts


class Connector(KVConnectorBase_V1):
    requires_kv_delivery = has_unordered_loads = False

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.clock = time.monotonic
        if role == KVConnectorRole.WORKER:
            return
        layers = list(protected_layers(vllm_config).values())
        self.pages = Pages(layer.impl.cache(layer.kv_cache).pages for layer in layers)
        self._key_of = layers[0].impl.keys.key_of
        settings = ParkingSettings.model_validate(vllm_config.additional_config["parking"])
        assert settings.folder
        self.store = Store(settings, self.pages.block_bytes, Files(settings.folder, self._key_of))
        self._revivals = Revivals(self.store, self.pages.to_device)

        self.shared_blocks: dict[str, int] = {}  # the scheduler's word on each request
        self._hit_tokens: dict[str, int] = {}
        self._copying: list[tuple[Future[None], list[Any]]] = []
        self._orders = Orders()

    # In the scheduler.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._block_pool = gpu_block_pool

    def get_num_new_matched_tokens(
        self, request: Any, local_tokens: int
    ) -> tuple[int | None, bool]:
        name, start = request.request_id, local_tokens // BLOCK_SIZE
        most = 0 if request.skip_reading_external_kv else request.get_max_cache_hit_length()
        hashes = request.block_hashes[: most // BLOCK_SIZE]
        if (blocks := self._revivals.staged(name, hashes, start, self.clock())) is None:
            return None, False
        self._hit_tokens[name] = local_tokens + blocks * BLOCK_SIZE
        return blocks * BLOCK_SIZE, False

    def update_state_after_alloc(self, request: Any, blocks: Any, parked_tokens: int) -> None:
        name = request.request_id
        self._orders.shared_tokens[name] = self.shared_blocks[name] * BLOCK_SIZE
        if count := parked_tokens // BLOCK_SIZE:
            end, staged = self._hit_tokens[name] // BLOCK_SIZE, self._revivals.take(name, count)
            ids = blocks.get_block_ids()[0][end - count : end]
            self._orders.loads.append(partial(self.pages.place, ids, staged))
        self._revivals.end(name)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        while self._copying and self._copying[0][0].done():
            self._block_pool.free_blocks(reversed(self._copying.pop(0)[1]))
        self._revivals.next_step()
        orders, self._orders = self._orders, Orders()
        return orders

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        ticket = Ticket.of(request.sampling_params.extra_args)
        name, handle = request.request_id, ticket.handle
        self._revivals.end(name)
        hit, shared = self._hit_tokens.pop(name, 0), self.shared_blocks.pop(name, 0)
        # Until one of its own steps has ended, even the blocks that it hit may be unwritten.
        written = request.num_computed_tokens - request.num_in_flight_tokens
        if written > hit and handle != SHARED and self._key_of(handle):

            def copy(places: range) -> Any:
                return self.pages.to_host(block_ids[places.start : places.stop])

            hashes = request.block_hashes[: written // BLOCK_SIZE]
            cap = inf if ticket.parked_mib is None else ticket.parked_mib << 20
            if copied := self.store.park(handle, hashes, shared, copy, self.clock(), cap):
                pinned = [self._block_pool.blocks[i] for i in block_ids[shared : len(hashes)]]
                self._block_pool.touch(pinned)
                self._copying.append((copied, pinned))
        return False, None

    def has_pending_block_frees(self) -> bool:
        return bool(self._copying)

    has_pending_push_work = has_pending_block_frees

    def rest(self) -> None:
        """For when nothing runs: asking again at once would slow the threads that it waits for."""
        moving: list[Future[Any]] = [copied for copied, _ in self._copying[:1]]
        wait(moving + self._revivals.under_way(), REST_SECONDS, FIRST_COMPLETED)

    def shutdown(self) -> None:
        if self.role == KVConnectorRole.SCHEDULER:
            self.store.close()

    # In the worker.

    def start_load_kv(self, forward_context: Any, **step: Any) -> None:
        for load in self._get_connector_metadata().loads:
            load()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Loads are queued before the step."""

    def save_kv_layer(self, *arguments: Any, **options: Any) -> None:
        """Blocks are copied when their request ends."""

    def wait_for_save(self) -> None:
        """No step waits for that."""
