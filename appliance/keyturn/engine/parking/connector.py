"""vLLM's KV connector for parking.

A request waits in the queue until its parked blocks have been checked and staged on the device,
and only those count as hits. So no load can fail. Scheduler and worker share a process.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
)

from keyturn.engine.backend import protected_layers
from keyturn.engine.launch import BLOCK_SIZE
from keyturn.engine.parking.files import Files
from keyturn.engine.parking.pages import Pages
from keyturn.engine.parking.store import Store, blocks_in
from keyturn.engine.ticket import SHARED, Ticket
from keyturn.settings import ParkingSettings

STAGING_BYTES = 256 << 20  # of device memory beside the cache, or else one request's blocks
FETCH_SECONDS = 10  # a disk that takes longer is a miss


@dataclass
class Orders(KVConnectorMetadata):
    """For the worker, before a step."""

    loads: list[Callable[[], None]] = field(default_factory=list)
    shared_tokens: dict[str, int] = field(default_factory=dict)  # of each request that starts


@dataclass(frozen=True)
class _Fetch:
    start: int
    first_hash: bytes
    size: int
    deadline: float
    staged: Future[Tensor]


class Connector(KVConnectorBase_V1):
    requires_kv_delivery = has_unordered_loads = False

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self.store: Store | None = None
        self.clock = time.monotonic
        if role == KVConnectorRole.WORKER:
            return
        layers = list(protected_layers(vllm_config).values())
        self.pages = Pages(layer.impl.cache(layer.kv_cache).pages for layer in layers)
        self._key_of = layers[0].impl.keys.key_of
        settings = ParkingSettings.model_validate(vllm_config.additional_config["parking"])
        if settings.folder and settings.ram_mib + settings.disk_mib:
            files = Files(Path(settings.folder), self._key_of)
            self.store = Store(settings, self.pages.block_bytes, files)

        self.shared_blocks: dict[str, int] = {}  # the scheduler's word on each request
        self._hit_tokens: dict[str, int] = {}
        self._fetches: dict[str, _Fetch] = {}
        self._copying: list[tuple[Future[None], list[Any]]] = []
        self._orders = Orders()

    # In the scheduler.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._block_pool = gpu_block_pool

    def get_num_new_matched_tokens(
        self, request: Any, local_tokens: int
    ) -> tuple[int | None, bool]:
        blocks = self._parked_blocks(request, local_tokens // BLOCK_SIZE)
        if blocks is None:
            return None, False
        self._hit_tokens[request.request_id] = local_tokens + blocks * BLOCK_SIZE
        return blocks * BLOCK_SIZE, False

    def update_state_after_alloc(self, request: Any, blocks: Any, parked_tokens: int) -> None:
        name = request.request_id
        self._orders.shared_tokens[name] = self.shared_blocks[name] * BLOCK_SIZE
        fetch = self._fetches.pop(name, None)
        if fetch and parked_tokens:
            end, count = self._hit_tokens[name] // BLOCK_SIZE, parked_tokens // BLOCK_SIZE
            ids, staged = blocks.get_block_ids()[0][end - count : end], fetch.staged.result()
            self._orders.loads.append(partial(self.pages.place, ids, staged[-count:]))

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        while self._copying and self._copying[0][0].done():
            self._block_pool.free_blocks(reversed(self._copying.pop(0)[1]))
        orders, self._orders = self._orders, Orders()
        return orders

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        name, handle = request.request_id, Ticket.of(request.sampling_params.extra_args).handle
        self._fetches.pop(name, None)
        hit, shared = self._hit_tokens.pop(name, 0), self.shared_blocks.pop(name, 0)
        # Until one of its own steps has ended, even the blocks that it hit may be unwritten.
        written = request.num_computed_tokens - request.num_in_flight_tokens
        if self.store and written > hit and handle != SHARED and self._key_of(handle):

            def copy(places: range) -> Any:
                return self.pages.to_host(block_ids[places.start : places.stop])

            hashes = request.block_hashes[: written // BLOCK_SIZE]
            if copied := self.store.park(handle, hashes, shared, copy, self.clock()):
                pinned = [self._block_pool.blocks[i] for i in block_ids[shared : len(hashes)]]
                self._block_pool.touch(pinned)
                self._copying.append((copied, pinned))
        return False, None

    def has_pending_block_frees(self) -> bool:
        return bool(self._copying)

    has_pending_push_work = has_pending_block_frees

    def shutdown(self) -> None:
        if self.store:
            self.store.close()

    def _parked_blocks(self, request: Any, start: int) -> int | None:
        """How many are staged from `start` on, or None if the request should be asked again."""
        if not self.store or request.skip_reading_external_kv:
            return 0
        fetch = self._fetches.get(request.request_id)
        if fetch is None or start < fetch.start:  # the device has lost blocks meanwhile
            self._fetches.pop(request.request_id, None)
            return self._start_fetch(self.store, request, start)
        if not fetch.staged.done():
            return None if self.clock() < fetch.deadline else 0
        if fetch.staged.exception():
            return 0
        return max(0, fetch.start + len(fetch.staged.result()) - start)

    def _start_fetch(self, store: Store, request: Any, start: int) -> int | None:
        hashes = request.block_hashes[: request.get_max_cache_hit_length() // BLOCK_SIZE]
        if not (pieces := store.find(hashes, start)):
            return 0
        size, others = blocks_in(pieces) * store.block_bytes, self._fetches.values()
        has_room = not others or size + sum(other.size for other in others) <= STAGING_BYTES
        # Choices of one prompt would each fetch what the first brings for all.
        if has_room and all(other.first_hash != hashes[start] for other in others):
            staged = store.fetch(pieces, self.pages.to_device)
            deadline = self.clock() + FETCH_SECONDS
            self._fetches[request.request_id] = _Fetch(start, hashes[start], size, deadline, staged)
        return None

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
