"""vLLM's worker and model runner, taught which key each request uses."""

from dataclasses import replace
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import RequestStatus
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from keyturn import logs
from keyturn.engine.adapters.library import Piece
from keyturn.engine.adapters.slots import Slots
from keyturn.engine.architectures import BACKENDS
from keyturn.engine.backend import protected_layers
from keyturn.engine.request_keys import RequestKeys
from keyturn.engine.scheduler import Scheduler, schedulers
from keyturn.engine.ticket import Ticket
from keyturn.errors import KeyturnError
from keyturn_kernels.interface import Kernels
from keyturn_kernels.keys import KeyTable

LARGEST_LOGIT = 1e4


class ModelRunner(GPUModelRunner):
    def __init__(self, kernels: Kernels, *args: Any) -> None:
        super().__init__(*args)
        self.kernels = kernels

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        if self.model_config.architectures[0] not in BACKENDS or self.speculative_config:
            raise RuntimeError("vLLM has configured another model than the one that was checked")
        super().load_model(*args, **kwargs)
        self.layers = protected_layers(self.vllm_config)
        check_windows(self.layers, self.model_config.hf_text_config)
        (width,) = {layer.impl.layout.width for layer in self.layers.values()}
        table = KeyTable(len(self.layers), self.max_num_reqs + 1, width, self.device)
        self.keys = RequestKeys(table)
        for index, layer in enumerate(self.layers.values()):
            layer.impl.attach(layer, index, self.keys, self.kernels)

    def load_lora_model(self, model: Any, vllm_config: Any, device: Any) -> Any:
        self.lora_manager = Slots(vllm_config, device, model.embedding_modules)
        model.logits_processor.register_forward_hook(self._keep_finite)
        return self.lora_manager.create_lora_manager(model, vllm_config)

    def _keep_finite(self, processor: Any, inputs: Any, logits: Any) -> None:
        """Finite weights can still overflow, and samplers promise no valid token for NaN."""
        if self.lora_state.lora_requests:
            logits.nan_to_num_(0, LARGEST_LOGIT, -LARGEST_LOGIT)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        """With room for the nonces inside the pages, where block copies take them along.

        Layers with a window keep all their blocks too, so that any prefix can be parked or shared.
        """
        configs = super().get_kv_cache_layer_configs()
        sizes = {name: self.layers[name].impl.layout.token_bytes for name in configs}
        return {
            name: FullAttentionManager.layer_config(
                replace(config.spec, state_content_bytes=sizes[name])
            )
            for name, config in configs.items()
        }

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        orders = scheduler_output.kv_connector_metadata
        # Preempted requests pass through here again.
        for request in scheduler_output.scheduled_new_reqs:
            handle = Ticket.of(request.sampling_params.extra_args).handle
            shared = orders.shared_tokens[request.req_id] if handle else 0
            self.keys.assign(self.req_states.req_id_to_index[request.req_id], handle, shared)

    def _remove_request(self, req_id: str) -> bool:
        if (row := self.req_states.req_id_to_index.get(req_id)) is not None:
            self.keys.wipe(row)
        return bool(super()._remove_request(req_id))


def check_windows(layers: dict[str, Any], config: Any) -> None:
    """Some of vLLM's models drop a window that only some layers have, and answer wrongly."""
    kinds = getattr(config, "layer_types", None) or []
    for (name, layer), kind in zip(layers.items(), kinds, strict=False):
        if (kind == "sliding_attention") != bool(layer.impl.window):
            raise RuntimeError(f"vLLM has not given layer {name} the window in config.json")


class Worker(gpu_worker.Worker):
    def kernels(self) -> Kernels:
        from keyturn_kernels.gpu import Gpu

        return Gpu()

    def _make_model_runner(self) -> ModelRunner:
        return ModelRunner(self.kernels(), self.vllm_config, self.device)

    @property
    def scheduler(self) -> Scheduler:
        return schedulers[self.vllm_config.kv_transfer_config.engine_id]

    def load_key(self, handle: str, key: bytes) -> None:
        self.model_runner.keys.load(handle, key)

    def drop_key(self, handle: str) -> None:
        self.model_runner.keys.drop(handle)
        self.scheduler.forget(handle)

    def adaptable_modules(self) -> dict[str, tuple[int, int]]:
        return self.model_runner.lora_manager.modules() if self.lora_config else {}

    def load_adapter(self, number: int, pieces: list[Piece]) -> None:
        self.model_runner.lora_manager.load(number, pieces)

    def drop_adapter(self, number: int) -> None:
        """Requests whose clients have left may linger, and must cache nothing without it."""
        lingering = [
            name
            for name, request in self.scheduler.requests.items()
            if request.lora_request and request.lora_request.lora_int_id == number
        ]
        self.scheduler.finish_requests(lingering, RequestStatus.FINISHED_ABORTED)
        self.model_runner.lora_manager.drop(number)

    def open_sharing(self, catalogue: list[list[int]]) -> str | None:
        """A refusal is returned, since vLLM would bury an exception's message."""
        try:
            self.scheduler.open_sharing(catalogue)
        except KeyturnError as error:
            return str(error)
        return None

    def set_pooling(self, pooling: bool) -> None:
        self.scheduler.set_pooling(pooling)

    def expire(self) -> None:
        self.scheduler.expire()

    def withhold_logs(self) -> None:
        logs.withhold_content("engine core")
