"""Starting vLLM: its environment and options follow from the settings alone."""

import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

from keyturn.engine import quantisation, word_cache
from keyturn.engine.architectures import backend_for
from keyturn.runtime import Runtime
from keyturn.settings import EngineSettings, ParkingSettings, SharingSettings

BLOCK_SIZE = 16
# With a KV connector, vLLM refuses some of the settings of torch's allocator.
UNWANTED = ("VLLM_", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
DEVICE_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"worker_cls": "keyturn.engine.cpu.worker.CpuWorker", "enforce_eager": True},
    "cuda": {
        "worker_cls": "keyturn.engine.worker.Worker",
        # The cache's size is given. All this decides is how much vLLM insists on finding free.
        "gpu_memory_utilization": 0.01,
        # FlashInfer would fetch or build kernels as the engine starts, if it found a compiler.
        "moe_backend": "triton",
        "enable_flashinfer_autotune": False,
    },
}


def prepare_environment(private_folder: Path, device: str) -> None:
    """Call before vLLM is imported."""
    for name in [name for name in os.environ if name.startswith(UNWANTED)]:
        del os.environ[name]
    os.environ.setdefault("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))
    os.environ.update(
        VLLM_PLUGINS="keyturn_cpu,keyturn_backend,keyturn_routes",
        VLLM_LOGGING_LEVEL="ERROR",
        TORCH_LOGS="-torch.utils.cpp_extension",  # it warns that there is no CUDA
        # vLLM's own sockets carry prompts and working keys.
        VLLM_RPC_BASE_PATH=str(private_folder),
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        KEYTURN_ENGINE_DEVICE=device,
    )
    if device == "cpu":
        os.environ.update(
            VLLM_WORKER_MULTIPROC_METHOD="fork",  # saves importing vLLM a second time
            # vLLM prepares each step's inputs with Triton kernels, which a CPU has to interpret.
            TRITON_INTERPRET="1",
            CUDA_VISIBLE_DEVICES="",
        )
    else:
        os.environ.update(
            VLLM_WORKER_MULTIPROC_METHOD="spawn",
            VLLM_USE_FLASHINFER_SAMPLER="0",
            NCCL_SOCKET_IFNAME="lo",
            TRITON_INTERPRET="0",
        )


def engine_options(
    model: Path,
    settings: EngineSettings,
    mode: str,
    parking: ParkingSettings,
    sharing: SharingSettings,
) -> dict[str, Any]:
    """`mode` is a cache mode, or for audits and benchmarks `off`. Parking needs its folder."""
    from vllm.config import KVTransferConfig

    options = DEVICE_OPTIONS[settings.device] | {
        "model": str(model),
        "model_impl": "vllm",
        "config_format": "hf",  # config.json, which the allow-list has read, and no other
        "load_format": "safetensors",
        "trust_remote_code": False,
        "attention_backend": backend_for(model),
        "attention_config": {"mla_prefill_backend": "CUSTOM"},
        "additional_config": {
            "cache_mode": mode,
            "cache_dtype": settings.cache_dtype,
            "burst_sequences": settings.burst_sequences,
            "prefill_tokens": settings.prefill_tokens,
            "parking": parking.model_dump(mode="json"),
            "sharing": sharing.model_dump(mode="json"),
        },
        "scheduler_cls": "keyturn.engine.grammars.scheduler.Scheduler",
        "async_scheduling": True,
        "distributed_executor_backend": "uni",
        "kv_transfer_config": KVTransferConfig(
            kv_connector="Connector",
            kv_connector_module_path="keyturn.engine.parking.connector",
            kv_role="kv_both",
        ),
        "disable_hybrid_kv_cache_manager": True,
        # No torch.compile: some of its fusions write the cache themselves, past the backend.
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        "enable_prefix_caching": True,
        "prefix_caching_hash_algo": "sha256",
        "block_size": BLOCK_SIZE,
        "dtype": settings.dtype,
        "kv_cache_dtype": settings.cache_dtype,
        "max_model_len": settings.max_context or -1,
        "max_num_seqs": min(settings.max_sequences, settings.max_batch_tokens),
        "max_num_batched_tokens": settings.max_batch_tokens,
        "kv_cache_memory_bytes": settings.cache_mib << 20,
        # Requests without a seed draw theirs from this one, and the default is a constant.
        "seed": int.from_bytes(os.urandom(4)),
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        "mm_processor_cache_gb": 0,  # all tenants would share it, if a model ever took images
    }
    return options | quantisation.options(model, settings.quantization, settings.device)


def serve(runtime: Runtime) -> None:
    settings = runtime.settings()
    prepare_environment(Path(tempfile.gettempdir()), settings.engine.device)
    warnings.simplefilter("ignore", FutureWarning)  # vLLM's, and nothing that an operator can mend

    import uvloop
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.entrypoints.launchers.api_server.entry import run_server
    from vllm.logger import configure_logging_from_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from keyturn.engine.adapters import serving as adapters

    word_cache.switch_off()
    arguments = make_arg_parser(FlexibleArgumentParser()).parse_args([])
    parking = settings.parking.model_copy(update={"folder": runtime.parked})
    caches = settings.cache_mode, parking, settings.sharing
    options = engine_options(runtime.model, settings.engine, *caches) | {
        "uds": str(runtime.engine),
        "served_model_name": settings.model_names,
        "enable_prompt_tokens_details": True,
        "disable_fastapi_docs": True,
        "disable_uvicorn_access_log": True,
        "uvicorn_log_level": "error",
    }
    options |= adapters.engine_options(settings.adapters)
    assert options.keys() <= vars(arguments).keys(), "this vLLM lacks an option"
    vars(arguments).update(options, keyturn_runtime=runtime)
    cli_env_setup()
    configure_logging_from_args(arguments)
    uvloop.run(run_server(arguments))
