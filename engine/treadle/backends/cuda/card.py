"""One GPU's memory and stream, which PyTorch owns."""

import torch
from torch import Tensor

from treadle import _cuda

# For what is not counted: graphs, adapters, cuBLAS, and the allocator's rounding.
RESERVED_SHARE, LEAST_RESERVED_BYTES = 0.05, 600_000_000


class Card:
    def __init__(self, index: int):
        self.index = index
        self.device = torch.device("cuda", index)
        self.name = torch.cuda.get_device_name(index)

    @property
    def instruction_set(self) -> str:
        major, minor = torch.cuda.get_device_capability(self.index)
        return f"sm_{major}{minor}"

    def stream(self) -> int:
        return torch.cuda.current_stream(self.index).cuda_stream

    def memory(self) -> tuple[int, int]:
        """Bytes that are free, and bytes in all."""
        return torch.cuda.mem_get_info(self.index)

    def room(self, limit_bytes: float) -> int:
        """What may still be taken, if this process is to hold no more than the limit."""
        torch.cuda.empty_cache()  # or memory that PyTorch has freed would look used
        free, total = self.memory()
        spare = free - max(total * RESERVED_SHARE, LEAST_RESERVED_BYTES)
        return int(max(0, min(spare, limit_bytes - self.held_bytes())))

    def held_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.index)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def upload(self, tensor: Tensor) -> Tensor:
        return self.empty(tuple(tensor.shape), tensor.dtype).copy_(tensor)

    def synchronise(self) -> None:
        torch.cuda.synchronize(self.index)


def cards() -> list[Card]:
    return [Card(index) for index in range(_cuda.device_count())]
