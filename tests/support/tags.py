"""The real scheduler, connector and store at thousands of steps a second, over a model of tags.

A token's tag follows from its key and all tokens up to it. Each step writes its tags into the
real pages, and checks every tag that its requests would read.
"""

import time
from collections import Counter, deque
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from keyturn.engine.sharing.items import items_of
from keyturn.engine.ticket import SHARED, Ticket
from tests.support.caches import names


class WrongBlock(AssertionError):
    pass


class Stuck(AssertionError):
    pass


class Tagged:
    def __init__(self, engine):
        self.scheduler = engine.scheduler
        self._hasher = engine.local.llm.llm_engine.engine_core.engine_core.request_block_hasher
        self._pages = self.scheduler.connector.pages._layers[0].numpy()
        self._running, self._in_flight = {}, deque()
        self.cached, self.shared, self.counts = {}, {}, Counter()

    def send(self, ticket, prompt, eligible=0, max_tokens=1, **more):
        from vllm import SamplingParams
        from vllm.v1.request import Request

        ticket = replace(ticket, eligible=items_of(prompt[:eligible]))
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=ticket.arguments() | more)
        hashing = {"cache_salt": ticket.fields()["cache_salt"], "block_hasher": self._hasher}
        self.scheduler.add_request(Request(name := next(names), prompt, sampling, None, **hashing))
        return name

    def abort(self, name):
        from vllm.v1.request import RequestStatus

        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def step(self, steps=1):
        for _ in range(steps):
            planned = self.scheduler.schedule()
            output, is_right = self._execute(planned)
            self._in_flight.append((planned, output))
            if not is_right:
                raise WrongBlock
            # As in vLLM, a step's result comes after the next step has been planned.
            while len(self._in_flight) > bool(planned.num_scheduled_tokens):
                self.scheduler.update_from_output(*self._in_flight.popleft())
            if not planned.num_scheduled_tokens:
                time.sleep(0.0002)

    def drain(self, patience=3000):
        idle = 0
        while self.scheduler.has_requests() or self._in_flight:
            self.step()
            idle = 0 if self._in_flight else idle + 1
            if idle > patience:
                raise Stuck

    def abandon(self):
        self.abort(list(self.scheduler.requests))
        while self._in_flight:
            self.scheduler.update_from_output(*self._in_flight.popleft())

    def _execute(self, planned):
        from vllm.v1.outputs import ModelRunnerOutput

        orders, older = planned.kv_connector_metadata, planned.scheduled_cached_reqs
        self.counts.update(preempted=len(planned.preempted_req_ids), revived=len(orders.loads))
        for new in planned.scheduled_new_reqs:
            state = self._running[new.req_id] = SimpleNamespace(
                handle=Ticket.of(new.sampling_params.extra_args).handle,
                shared=orders.shared_tokens[new.req_id],
                tokens=list(new.prefill_token_ids),
                blocks=list(new.block_ids[0]),
                computed=new.num_computed_tokens,
            )
            self.cached.setdefault(new.req_id, state.computed)
            self.shared.setdefault(new.req_id, state.shared)
            self.counts.update(filled=state.handle == SHARED, shared=state.shared > 0)
        for name, more in zip(older.req_ids, older.new_block_ids, strict=True):
            self._running[name].blocks += more[0] if more else []
        for load in orders.loads:
            load()

        reads, sampled = [], []
        for name, count in planned.num_scheduled_tokens.items():
            state = self._running[name]
            positions = np.arange(state.computed + count)
            keys = np.where(positions < state.shared, hash(SHARED) >> 8, hash(state.handle) >> 8)
            tags = keys + np.cumsum(state.tokens[: len(positions)] * (positions**2 + 1))
            slots = np.array([np.array(state.blocks)[positions // 16], positions % 16])
            self._pages[tuple(slots[:, state.computed :])] = tags[state.computed :]
            reads.append((tuple(slots), tags))
            state.computed += count
            sampled.append([7] * (state.computed == len(state.tokens)))
            state.tokens += sampled[-1]
        output = ModelRunnerOutput(list(planned.num_scheduled_tokens), sampled_token_ids=sampled)
        return output, all(np.array_equal(self._pages[slots], tags) for slots, tags in reads)
