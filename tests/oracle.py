"""What transformers computes, in float32."""

import json
from importlib.resources import files

import torch
from transformers import AutoModelForCausalLM


def load(model):
    # Some versions' default attention leaves out soft caps.
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def logits(model, ids):
    return load(model)(torch.tensor([ids])).logits[0].numpy()


def divergence(truth, other):
    """The KL divergence at each position."""
    p, q = (torch.from_numpy(part).double().log_softmax(-1) for part in (truth, other))
    return (p.exp() * (p - q)).sum(-1).numpy()


def prompt_set(name):
    return [json.loads(line) for line in (files("treadle") / "prompts" / f"{name}.jsonl").open()]
