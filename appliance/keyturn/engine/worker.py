"""vLLM's worker and model runner, taught which key each request uses."""

from dataclasses import replace
from typing import Any

from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from keyturn import logs
from keyturn.engine.architectures import BACKENDS
from keyturn.engine.backend import Layer
from keyturn.engine.keyring import KEY_ARGUMENT
from keyturn.engine.request_keys import RequestKeys
from keyturn_kernels.interface import Kernels
from keyturn_kernels.keys import KeyTable


class ModelRunner(GPUModelRunner):
    def __init__(self, kernels: Kernels, *args: Any) -> None:
        super().__init__(*args)
        self.kernels = kernels

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        if self.model_config.architectures[0] not in BACKENDS or self.speculative_config:
            raise RuntimeError("vLLM has configured another model than the one that was checked")
        super().load_model(*args, **kwargs)
        self.layers = protected_layers(self.compilation_config.static_forward_context)
        check_windows(self.layers, self.model_config.hf_text_config)
        (width,) = {layer.impl.layout.width for layer in self.layers.values()}
        self.keys = RequestKeys(KeyTable(len(self.layers), self.max_num_reqs, width, self.device))
        for index, layer in enumerate(self.layers.values()):
            layer.impl.attach(layer, index, self.keys, self.kernels)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        """With room for the nonces inside the pages, where block copies take them along."""
        configs = super().get_kv_cache_layer_configs()
        sizes = {name: self.layers[name].impl.layout.token_bytes for name in configs}
        return {
            name: replace(config, spec=replace(config.spec, state_content_bytes=sizes[name]))
            for name, config in configs.items()
        }

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        # Preempted requests pass through here again.
        for request in scheduler_output.scheduled_new_reqs:
            handle = (request.sampling_params.extra_args or {}).get(KEY_ARGUMENT, "")
            self.keys.assign(self.req_states.req_id_to_index[request.req_id], handle)

    def _remove_request(self, req_id: str) -> bool:
        if (row := self.req_states.req_id_to_index.get(req_id)) is not None:
            self.keys.wipe(row)
        return bool(super()._remove_request(req_id))


def protected_layers(named_layers: dict[str, Any]) -> dict[str, Any]:
    """The allow-list of architectures is a promise. This checks the model that was really built."""
    layers = {name: x for name, x in named_layers.items() if isinstance(x, AttentionLayerBase)}
    for name, layer in layers.items():
        if not isinstance(getattr(layer, "impl", None), Layer):
            raise RuntimeError(f"layer {name} would bypass the protected cache")
    return layers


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

    def load_key(self, handle: str, key: bytes) -> None:
        self.model_runner.keys.load(handle, key)

    def drop_key(self, handle: str) -> None:
        self.model_runner.keys.drop(handle)

    def withhold_logs(self) -> None:
        logs.withhold_content("engine core")
