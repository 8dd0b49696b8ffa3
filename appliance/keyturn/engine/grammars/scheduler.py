"""The scheduler's part in grammars. vLLM's own compiler, its cache and its threads stay unused."""

import logging
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from vllm.outputs import RequestError
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output.request import StructuredOutputRequest

from keyturn.engine import scheduler
from keyturn.engine.chat.formats import MARKERS
from keyturn.engine.grammars.matcher import TOO_COSTLY, Matcher, Nursery
from keyturn.engine.grammars.patience import Patience
from keyturn.engine.grammars.spec import ARGUMENT, REFUSAL, Setup
from keyturn.engine.ticket import Ticket

AHEAD = 4  # of a tenant's requests that are not running, how many may have a matcher
ALL_AHEAD = 64  # the same, of all tenants. The second half is for those that have none.
WAIT_SECONDS = 5  # for all of one tenant's matchers in one step


class Scheduler(scheduler.Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.structured_output_manager = self  # which is asked only to `accept_tokens`
        self._nursery, self._patience = Nursery(self._setup), Patience()
        self._unmatched: dict[str, OrderedDict[str, Request]] = {}  # by tenant
        self._matchers: dict[str, tuple[str, Matcher]] = {}  # by request, with its tenant

    def add_request(self, request: Request) -> None:
        sampling = request.sampling_params
        if ARGUMENT in (sampling.extra_args or {}):
            if not sampling.all_stop_token_ids:  # a model with no end token could never finish
                sampling.update_from_generation_config({}, eos_token_id=0)
            request.structured_output_request = StructuredOutputRequest(params=None)
            request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
            tenant = Ticket.of(sampling.extra_args).sender
            self._unmatched.setdefault(tenant, OrderedDict())[request.request_id] = request
        super().add_request(request)

    def schedule(self, *args: Any) -> Any:
        self._patience.forget_repaid()
        ahead = Counter[str]()
        for request_id, (tenant, matcher) in self._matchers.items():
            request = self.requests[request_id]
            if request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR:
                ahead[tenant] += 1
                if matcher.has_answered():
                    refusal = matcher.refusal and ValueError(matcher.refusal)
                    request.structured_output_request.grammar = refusal or matcher
            elif request.status != RequestStatus.RUNNING:
                ahead[tenant] += 1
            elif not self._patience.will_wait_for(tenant) and (
                request.num_output_placeholders or not matcher.has_answered()
            ):
                request.next_decode_eligible_step = self.current_step + 2  # sits this one out
        self._match_next(ahead)
        return super().schedule(*args)

    def get_grammar_bitmask(self, step: SchedulerOutput) -> GrammarOutput | None:
        masks, waited = {}, defaultdict[str, float](float)
        for request_id in step.num_scheduled_tokens.keys() & self._matchers.keys():
            if self.requests[request_id].is_prefill_chunk:
                continue
            tenant, matcher = self._matchers[request_id]
            if not matcher.has_answered():
                began = time.monotonic()
                if not matcher.has_answered(max(WAIT_SECONDS - waited[tenant], 0)):
                    matcher.refusal = TOO_COSTLY
                waited[tenant] += (seconds := time.monotonic() - began)
                self._patience.has_waited(tenant, seconds)
            if matcher.mask:
                masks[request_id] = np.frombuffer(matcher.mask, np.int32)
        return GrammarOutput(list(masks), np.stack(list(masks.values()))) if masks else None

    def accept_tokens(self, request: Request, tokens: Sequence[int]) -> bool:
        if request.request_id not in self._matchers:
            return True
        (token,), (_, matcher) = tokens, self._matchers[request.request_id]
        if not (matcher.mask and matcher.mask[token // 8] >> token % 8 & 1):
            matcher.refusal = matcher.refusal or "the model gave no token that it allows"
            return False
        if not request.is_finished():
            matcher.advance(token)
        return True

    def update_from_output(self, *args: Any) -> Any:
        matchers = dict(self._matchers)
        clients = super().update_from_output(*args)
        if refusals := {name: _error(m) for name, (_, m) in matchers.items() if m.refusal}:
            for output in (each for client in clients.values() for each in client.outputs):
                if output.finished and (refusal := refusals.get(output.request_id)):
                    # This takes the place of the token that was drawn without a mask.
                    output.error = refusal
        return clients

    def shutdown(self) -> None:
        super().shutdown()
        self._nursery.close()

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        if request.request_id in self._matchers:
            self._matchers.pop(request.request_id)[1].close()
        elif request.use_structured_output:
            tenant = Ticket.of(request.sampling_params.extra_args).sender
            self._unmatched.get(tenant, OrderedDict()).pop(request.request_id, None)
        return super()._free_request(request, *args, **kwargs)

    def _match_next(self, ahead: Counter[str]) -> None:
        """Oldest first: it may hold shared blocks for whose room the later ones wait."""
        self._unmatched = {tenant: queue for tenant, queue in self._unmatched.items() if queue}
        total = ahead.total()
        for tenant, queue in sorted(self._unmatched.items(), key=lambda each: _since(each[1])):
            for held in range(ahead[tenant], min(AHEAD, ahead[tenant] + len(queue))):
                if total < (ALL_AHEAD // 2 if held else ALL_AHEAD):
                    self._match(tenant, queue.popitem(last=False)[1])
                    total += 1

    def _match(self, tenant: str, request: Request) -> None:
        spec = request.sampling_params.extra_args.pop(ARGUMENT)
        try:
            matcher = self._nursery.match(spec, request.sampling_params.all_stop_token_ids)
        except Exception:  # out of files or processes, which must not end the engine
            logging.getLogger("keyturn").exception("cannot start a grammar's matcher")
            matcher = Matcher.unstarted()
        self._matchers[request.request_id] = tenant, matcher

    def _setup(self) -> Setup:
        model = self.vllm_config.model_config
        tokenizer = cached_tokenizer_from_config(model).backend_tokenizer
        return Setup(tokenizer.to_str(), model.get_vocab_size(), MARKERS)


def _since(queue: OrderedDict[str, Request]) -> float:
    return float(next(iter(queue.values())).arrival_time)


def _error(matcher: Matcher) -> RequestError:
    if matcher.started:
        return RequestError(code="validation_error", message=f"{REFUSAL}{matcher.refusal}")
    return RequestError(code="no_matcher", message="No matcher could be started.", retryable=True)
