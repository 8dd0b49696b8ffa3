"""Whole blocks, all layers of each together, to and from the device. They stay sealed."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from keyturn.engine.parking.runs import Blocks


class Pages:
    def __init__(self, layers: Iterable[Tensor]) -> None:
        # As wide integers, which copy quickest and have no NaN to canonicalise.
        self._layers = [pages.flatten(1).view(torch.int64) for pages in layers]
        self._device = self._layers[0].device
        self._aside = None
        if self._device.type == "cuda":
            self._aside = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        self.block_bytes = sum(layer[0].nbytes for layer in self._layers)

    @torch.inference_mode()
    def to_host(self, block_ids: Sequence[int]) -> Blocks:
        """From any thread, for blocks that no step in flight writes."""
        with torch.cuda.stream(self._aside):
            ids = torch.tensor(block_ids, device=self._device)
            gathered = torch.cat([layer.index_select(0, ids) for layer in self._layers], 1)
            return gathered.view(torch.uint8).cpu().numpy()

    def to_device(self, blocks: Blocks) -> Tensor:
        """From any thread. One copy, since each has its price on a confidential GPU."""
        with torch.cuda.stream(self._aside):
            return torch.from_numpy(blocks).to(self._device)

    @torch.inference_mode()
    def place(self, block_ids: Sequence[int], staged: Tensor) -> None:
        """Within the device, in order with the steps."""
        if staged.is_cuda:
            staged.record_stream(torch.cuda.current_stream())
        ids = torch.tensor(block_ids).to(self._device, non_blocking=True)
        parts = staged.view(torch.int64).chunk(len(self._layers), 1)
        for layer, part in zip(self._layers, parts, strict=True):
            layer.index_copy_(0, ids, part)
