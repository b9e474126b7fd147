"""A quantised layer's tensors, taken so that every fault names one."""

from treadle.checkpoint.stored import Stored
from treadle.errors import CheckpointError


class Layer:
    def __init__(self, model: str, name: str, tensors: dict[str, Stored]):
        self.name = name
        self.nbytes = 0
        self._model = model
        self._tensors = tensors

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self._tensors

    def take(self, suffix: str, dtypes: tuple[str, ...], *shape: int | None) -> Stored:
        """None stands for any size but 0."""
        if not self.has(suffix):
            raise self.fault(suffix, "is missing")
        tensor = self._tensors.pop(f"{self.name}.{suffix}")
        if tensor.dtype not in dtypes:
            raise self.fault(suffix, f"is {tensor.dtype}, not {' or '.join(dtypes)}")
        sizes = zip(tensor.shape, shape, strict=False)
        if len(tensor.shape) != len(shape) or not all(size and want in {size, None} for size, want in sizes):
            raise self.misshapen(suffix, tensor)
        self.nbytes += tensor.nbytes
        return tensor

    def misshapen(self, suffix: str, tensor: Stored) -> CheckpointError:
        return self.fault(suffix, f"is {list(tensor.shape)}, which does not fit the layer's other tensors")

    def fault(self, suffix: str, what: str) -> CheckpointError:
        return CheckpointError(f"{self._model}: tensor {self.name}.{suffix} {what}")
