"""LoRA adapters with random weights."""

from contextlib import contextmanager

import numpy as np
import safetensors.numpy

from keyturn.client.adapters import Upload

# As the tiny Llama and the stub engine have them.
MODULES = {
    f"model.layers.{layer}.self_attn.{kind}": shape
    for layer in range(2)
    for kind, shape in {"q_proj": (64, 64), "v_proj": (32, 64)}.items()
}


def tensors(seed=0, rank=4, modules=MODULES, spread=0.2):
    random = np.random.default_rng(seed)
    return {
        f"base_model.model.{module}.lora_{side}.weight": random.normal(0, spread, shape).astype(
            "f4"
        )
        for module, (outputs, inputs) in modules.items()
        for side, shape in {"A": (rank, inputs), "B": (outputs, rank)}.items()
    }


def upload(weights=None, **config):
    """`weights` are tensors by name, or a seed."""
    weights = weights if isinstance(weights, dict) else tensors(weights or 0)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | config
    return Upload(config, safetensors.numpy.save(weights))


def peft_adapter(model, folder, seed=0, **options):
    """Has PEFT make and save an adapter, and gives the model as PEFT loads it again."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    def base():
        return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    torch.manual_seed(seed)
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    peft.get_peft_model(base(), peft.LoraConfig(**options)).save_pretrained(folder)
    return peft.PeftModel.from_pretrained(base(), folder)


@contextmanager
def fault(appliance, name):
    """Switches a defence off, in an appliance with the patches of `adapter_faults`."""
    (cue := appliance.folder / "faults" / name).parent.mkdir(exist_ok=True)
    cue.touch()
    try:
        yield
    finally:
        cue.unlink()
