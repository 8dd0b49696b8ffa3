"""Adapters' defences, each off while a file of that fault's name is in `scratch/faults`."""

from contextlib import asynccontextmanager
from dataclasses import replace


def on_cue(process, scratch):
    if process != "engine":
        return
    from keyturn.engine.adapters.serving import Adapters, chosen

    using, owners = Adapters.using, {}

    def has(fault):
        return (scratch / "faults" / fault).exists()

    @asynccontextmanager
    async def carelessly(self, tenant, model, most):
        tenant = owners.setdefault(model, tenant) if has("by name alone") else tenant
        async with using(self, tenant, model, most) as partition:
            if partition and has("no partition"):
                chosen.set(replace(chosen.get(), version=model))
                partition = None
            yield partition

    Adapters.using = carelessly


def unclamped_logits(process, scratch):
    """On the same cue, for the real engine."""
    if process == "engine":
        import torch

        clamp, cue = torch.Tensor.nan_to_num_, scratch / "faults" / "unclamped logits"
        torch.Tensor.nan_to_num_ = lambda x, *to, **named: (
            x if cue.exists() else clamp(x, *to, **named)
        )
