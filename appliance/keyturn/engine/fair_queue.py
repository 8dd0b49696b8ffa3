"""vLLM's scheduler, with its order and each request's part of a step chosen by the fair queue."""

import time
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.request_queue import FCFSRequestQueue
from vllm.v1.request import Request, RequestStatus

from keyturn.engine.ticket import Ticket
from keyturn_policies.fairness import Capacity, FairQueue, Turn

# On a CPU every sequence and token lengthens a step. A GPU's step takes about as long for a
# hundred as for one, since it is spent on reading the weights.
DEFAULTS = {
    "cpu": {"burst_sequences": 0, "prefill_tokens": 128},
    "cuda": {"burst_sequences": 128, "prefill_tokens": 512},
}


@dataclass(slots=True, eq=False)
class _Job:
    scheduler: FairScheduler
    request: Request
    tenant: str
    adapter: int | None
    charged: int = 0  # tokens. What is computed again after a preemption is not charged again.

    @property
    def unread(self) -> int:
        request = self.request
        if request.status == RequestStatus.RUNNING and not request.is_prefill_chunk:
            return 0
        return int(request.num_tokens - request.num_computed_tokens)

    def can_start(self) -> bool:
        ready = self.scheduler._handle_blocked_waiting_request(self.request)
        return ready and not self.request.num_stale_output_tokens


class FairScheduler(AsyncScheduler):
    waiting: FCFSRequestQueue

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        given = self.vllm_config.additional_config
        shares = {
            name: default if given.get(name) is None else given[name]
            for name, default in DEFAULTS[self.vllm_config.device_config.device_type].items()
        }
        adapters = self.lora_config.max_loras if self.lora_config else 0
        capacity = Capacity(
            self.max_num_active_reqs, self.max_num_scheduled_tokens, adapters=adapters, **shares
        )
        self.queue = FairQueue[_Job](capacity)
        self._jobs: dict[str, _Job] = {}
        self._turn: Turn[_Job] | None = None  # while vLLM carries it out
        self._cache_is_full = False

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        ticket = Ticket.of(request.sampling_params.extra_args)
        adapter = request.lora_request.lora_int_id if request.lora_request else None
        job = self._jobs[request.request_id] = _Job(self, request, ticket.sender, adapter)
        self.queue.add(job, ticket.weight)

    def schedule(self, *args: Any) -> Any:
        turn = self.queue.plan(self._cache_is_full)
        for job in turn.preempted:
            self.running.remove(job.request)
            super()._preempt_request(job.request, time.monotonic())
        # When the cache runs out, vLLM preempts the last.
        self.running.sort(key=lambda request: self.queue.crowding(self._jobs[request.request_id]))

        self._backlog, self._turn = self.waiting, turn
        self.waiting = FCFSRequestQueue(job.request for job in turn.starting)
        step = super().schedule(*args)
        self.waiting, self._turn = self._backlog, None
        self._cache_is_full = self.prefill_kv_stopped

        for new in step.scheduled_new_reqs:
            self.queue.start(job := self._jobs[new.req_id])
            self.waiting.remove(job.request)
        for name in step.num_scheduled_tokens:
            self._charge(self._jobs[name])
        return step

    def _charge(self, job: _Job) -> None:
        """For tokens that hit the cache too, or the order of the queue would show hits."""
        computed, prompt = job.request.num_computed_tokens, job.request.num_prompt_tokens
        if computed > job.charged:
            inputs = min(computed, prompt) - min(job.charged, prompt)
            self.queue.charge(job, inputs, computed - job.charged - inputs)
            job.charged = computed

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        if self._turn and not self._turn.prefill_tokens[self._jobs[request.request_id].tenant]:
            return False
        return bool(super()._handle_blocked_waiting_request(request))

    def _clip_prefill_chunk_end(self, request: Request, computed: int, wanted: int) -> int:
        """vLLM asks this of every request in a step, and passes over one that gets 0."""
        turn, job = self._turn, self._jobs[request.request_id]
        assert turn
        if request.status == RequestStatus.RUNNING and job not in turn.going_on:
            return 0
        if job.unread:
            wanted = min(wanted, turn.prefill_tokens[job.tenant])
            turn.prefill_tokens[job.tenant] -= wanted
        return int(super()._clip_prefill_chunk_end(request, computed, wanted))

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super()._preempt_request(request, *args, **kwargs)
        self.queue.preempt(self._jobs[request.request_id])
        if self._turn:
            self._backlog.prepend_request(request)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self.queue.remove(self._jobs.pop(request.request_id))
        return super()._free_request(request, *args, **kwargs)
