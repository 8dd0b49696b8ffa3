import vllm.v1.worker.cpu.shm  # noqa: F401  (must come first: it stubs CUDA's streams and events)

# isort: split
from contextlib import AbstractContextManager, nullcontext

import torch
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from keyturn.engine.cpu import experts, weights  # noqa: F401  (they register themselves)
from keyturn.engine.worker import Worker
from keyturn_kernels.cpu import Cpu
from keyturn_kernels.interface import Kernels


class CpuWorker(Worker):
    """The same worker, less CUDA's allocator, memory profiling and graph capture."""

    def kernels(self) -> Kernels:
        return Cpu()

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()

    def determine_available_memory(self) -> int:
        return int(self.cache_config.kv_cache_memory_bytes)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        self.model_runner._dummy_run(1)  # numba compiles now, and not under the first request
        return CompilationTimes(language_model=0.0, encoder=0.0)
