"""vLLM's worker and model runner, taught which key each request uses."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from keyturn import logs
from keyturn.engine.backend import Attention
from keyturn.engine.key_table import KeyTable
from keyturn.engine.keyring import KEY_ARGUMENT


class ModelRunner(GPUModelRunner):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        layers = protected_layers(self.compilation_config.static_forward_context)
        self.key_table = KeyTable(len(layers), self.max_num_reqs, layers[0].head_size, self.device)
        for index, layer in enumerate(layers):
            layer.key_table, layer.layer_index = self.key_table, index

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        # Preempted requests pass through here again.
        for request in scheduler_output.scheduled_new_reqs:
            handle = (request.sampling_params.extra_args or {}).get(KEY_ARGUMENT, "")
            self.key_table.assign(self.req_states.req_id_to_index[request.req_id], handle)

    def _remove_request(self, req_id: str) -> bool:
        if (row := self.req_states.req_id_to_index.get(req_id)) is not None:
            self.key_table.wipe(row)
        return bool(super()._remove_request(req_id))


def protected_layers(stateful_layers: dict[str, Any]) -> list[Attention]:
    """The allow-list of architectures is a promise. This checks the model that was really built."""
    for name, layer in stateful_layers.items():
        if not isinstance(getattr(layer, "impl", None), Attention):
            raise RuntimeError(f"layer {name} would bypass the protected cache")
    return [layer.impl for layer in stateful_layers.values()]


class Worker(gpu_worker.Worker):
    def _make_model_runner(self) -> ModelRunner:
        return ModelRunner(self.vllm_config, self.device)

    def load_key(self, handle: str, key: bytes) -> None:
        self.model_runner.key_table.load(handle, key)

    def withhold_logs(self) -> None:
        logs.withhold_content("engine core")
