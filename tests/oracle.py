"""What transformers computes, in float32."""

import json
from importlib.resources import files

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def load(model):
    # In some versions only eager attention has soft caps, and only the default has Falcon's ALiBi right.
    capped = getattr(AutoConfig.from_pretrained(model), "attn_logit_softcapping", None)
    return AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager" if capped else None
    )


@torch.no_grad()
def logits(model, ids):
    return load(model)(torch.tensor([ids])).logits[0].numpy()


def divergence(truth, other):
    """The KL divergence at each position."""
    p, q = (torch.from_numpy(part).double().log_softmax(-1) for part in (truth, other))
    return (p.exp() * (p - q)).sum(-1).numpy()


def prompt_set(name):
    return [json.loads(line) for line in (files("treadle") / "prompts" / f"{name}.jsonl").open()]
