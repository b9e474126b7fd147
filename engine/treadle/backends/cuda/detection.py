"""Whether a GPU can be used. Where there is none, this is quick and imports no torch."""

import importlib


def obstacle() -> str | None:
    """The first thing that stands in the way, as a clause."""
    try:
        module = importlib.import_module("treadle._cuda")
    except ImportError:
        return (
            "Treadle was installed without its CUDA module, as it is where there is no NVIDIA driver or no "
            "nvcc; install it again with nvcc 12.4 or later on the PATH and TREADLE_CUDA=ON"
        )
    try:
        count = module.device_count()
    except RuntimeError as error:
        return f"no NVIDIA GPU with a recent enough driver was found ({error})"
    # It stops at the first that works, since asking about a GPU takes some of its memory.
    if not any(map(runs_kernels, range(count))):
        return (
            "no GPU here runs the kernels as they were built; they need sm_80 or later and some free memory"
        )
    return _torch_obstacle()


def runs_kernels(device: int) -> bool:
    try:
        importlib.import_module("treadle._cuda").compiled_architecture(device)
    except RuntimeError:
        return False
    return True


def _torch_obstacle() -> str | None:
    import torch

    if torch.cuda.is_available():
        return None
    return f"PyTorch {torch.__version__} cannot use the GPU; install a build of it for this driver's CUDA"
