from typing import Any

from vllm.platforms.interface import Platform, PlatformEnum


class CpuPlatform(Platform):
    """Not vLLM's own CPU platform, which needs operators that the CUDA wheel lacks."""

    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"  # the default needs a C++ compiler at run time

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        unsupported = selected_backend.get_class().validate_configuration(
            device_capability=None, **attn_selector_config._asdict()
        )
        if unsupported:
            raise ValueError(f"the protected cache cannot serve this model: {unsupported}")
        return str(selected_backend.get_path())

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from triton.runtime.interpreter import InterpreterOptions, interpreter_builder
        from vllm.triton_utils.dispatcher import register_kernels
        from vllm.v1.worker.gpu import model_runner

        from keyturn.engine.cpu import bookkeeping, products, sampling

        register_kernels(bookkeeping.OVERRIDES | products.OVERRIDES | sampling.OVERRIDES)
        model_runner.BlockTables = bookkeeping.CpuBlockTables
        # The rest are interpreted, which would spend a third of its time on checks that it ignores.
        interpreter_builder.options = InterpreterOptions(sanitize_overflow=False)

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "keyturn.engine.cpu.punica.Punica"

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        pass

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return 0
