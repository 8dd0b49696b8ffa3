"""The fair scheduler, taught to begin a request with shared blocks and go on with its own."""

import secrets
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request, RequestStatus

from keyturn.engine.fair_queue import FairScheduler
from keyturn.engine.launch import BLOCK_SIZE
from keyturn.engine.parking.connector import Connector
from keyturn.engine.sharing.budget import pool_rules
from keyturn.engine.sharing.prefixes import ITEM_BLOCKS, Prefixes
from keyturn.engine.ticket import SHARED, Ticket
from keyturn.settings import SharingSettings
from keyturn_policies.ledger import Ledger
from keyturn_policies.sharing import ITEM_TOKENS

# By engine id. Calls from the server reach only the worker, which passes them on.
schedulers: WeakValueDictionary[str, Scheduler] = WeakValueDictionary()


class Scheduler(FairScheduler):
    connector: Connector

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        (_,) = self.kv_cache_config.kv_cache_groups  # a block id stands for all layers
        self.block_pool = self.kv_cache_manager.block_pool
        self.prefixes = Prefixes(self.block_pool, self._start_filler)
        self._freed = Ledger[int](seconds=self.connector.store.ledger.seconds)
        schedulers[self.vllm_config.kv_transfer_config.engine_id] = self

    def open_sharing(self, catalogue: Sequence[Sequence[int]]) -> None:
        cache = (self.block_pool.num_gpu_blocks - 1) * BLOCK_SIZE  # one block is vLLM's own
        # The longest request must always fit, or it would hold up the queue for ever.
        room = max(cache - self.max_model_len, 0) // ITEM_TOKENS
        settings = SharingSettings.model_validate(self.vllm_config.additional_config["sharing"])
        item_bytes = self.connector.pages.block_bytes * ITEM_BLOCKS
        rules = pool_rules(settings, catalogue, cache // ITEM_TOKENS, room, item_bytes)
        self.prefixes.open(rules, catalogue, room)

    def set_pooling(self, pooling: bool) -> None:
        if pooling:
            self.prefixes.policy.resume()
        else:
            self.prefixes.retire(self.prefixes.policy.stop())

    def forget(self, handle: str) -> None:
        self.connector.store.forget(handle)

    def expire(self) -> None:
        """Let go of what has been kept long enough: in the pool, parked, and on the device."""
        now, blocks = self.connector.clock(), self.block_pool.blocks
        self.prefixes.retire(self.prefixes.policy.expire(now))
        self.block_pool.evict_blocks({i for i in self._freed.expire(now) if not blocks[i].ref_cnt})
        self.connector.store.expire(now)

    def add_request(self, request: Request) -> None:
        self.expire()
        super().add_request(request)
        ticket = Ticket.of(request.sampling_params.extra_args)
        self.prefixes.arrive(
            request.request_id, ticket, request.prompt_token_ids, self.connector.clock()
        )

    def schedule(self, *args: Any) -> Any:
        self.prefixes.make_room()
        step = super().schedule(*args)
        for filler in list(self.prefixes.fillers):
            # Steps run in order, so later ones may read what this one is about to write.
            computed = self.requests[filler].num_computed_tokens // BLOCK_SIZE
            blocks = self.kv_cache_manager.get_blocks(filler).blocks[0][:computed]
            if not self.prefixes.adopt(filler, blocks):
                self.finish_requests(filler, RequestStatus.FINISHED_ABORTED)
        if not (self.running or step.num_scheduled_tokens):
            self.connector.rest()
        return step

    def _start_filler(self, tokens: Sequence[int]) -> str:
        sampling = SamplingParams(max_tokens=1, extra_args=Ticket(SHARED).arguments())
        # With no hasher, none of its blocks enters vLLM's prefix cache.
        super().add_request(Request(name := secrets.token_hex(16), list(tokens), sampling, None))
        return name

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        is_ready = self.prefixes.is_ready(request.request_id)
        return is_ready and bool(super()._handle_blocked_waiting_request(request))

    def _get_local_prefix_cache_hit(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> tuple[Any, int, int, bool]:
        """Its own blocks keep their private hashes, so they hit whatever is shared before them."""
        most = request.get_max_cache_hit_length(max_cache_hit_length) // BLOCK_SIZE
        blocks = self.prefixes.blocks(request.request_id)[:most]
        self.connector.shared_blocks[request.request_id] = len(blocks)
        for block_hash in request.block_hashes[len(blocks) : most]:
            if not (own := self.block_pool.get_cached_block(block_hash, [0])):
                break
            blocks += own
        hit = self.kv_cache_manager.create_kv_cache_blocks((blocks,))
        return hit, len(blocks) * BLOCK_SIZE, 0, False

    def _free_request_blocks(self, request: Request) -> None:
        (block_ids,) = self.kv_cache_manager.get_block_ids(request.request_id)
        self._freed.keep(None, block_ids, self.connector.clock())
        super()._free_request_blocks(request)

    def _free_blocks(self, request: Request) -> None:
        super()._free_blocks(request)
        self.prefixes.leave(request.request_id)
