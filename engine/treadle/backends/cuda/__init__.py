"""The executor for NVIDIA GPUs. Only `detection` may be imported where there is none."""
