"""How far an engine's next-token distributions are from those of transformers in float32."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


def reference_logits(checkpoint: Path, token_ids: list[int]) -> torch.Tensor:
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.inference_mode():
        return model(torch.tensor([token_ids]), use_cache=False).logits[0]


def mean_kl(reference: torch.Tensor, raw_logits: bytes) -> float:
    """KL(reference || engine) in nats, averaged over positions."""
    logits = torch.frombuffer(bytearray(raw_logits), dtype=torch.float32).view_as(reference)
    total = 0.0
    # In float64, since the smallest divergences are near float32's rounding error.
    for expected, actual in zip(reference, logits, strict=True):
        log_p, log_q = expected.double().log_softmax(0), actual.double().log_softmax(0)
        total += float(log_p.exp() @ (log_p - log_q))
    return total / len(reference)
