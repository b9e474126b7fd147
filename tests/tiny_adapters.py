"""Random LoRA adapters, saved and run by peft."""

from pathlib import Path


def _base(model):
    # Imported here so that tests which need no adapter do not wait for them.
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def make_adapter(folder, model, *, seed=0, **options):
    """Saves an adapter for the model that is strong enough to change tokens. `options` are LoraConfig's."""
    import torch
    from peft import LoraConfig, get_peft_model

    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    adapted = get_peft_model(_base(model), LoraConfig(**defaults | options))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if ".lora_A." in name or ".lora_B." in name:
            parameter.data = (
                torch.randn(parameter.shape, generator=generator) * 0.5 * parameter.shape[1] ** -0.5
            )
    adapted.save_pretrained(folder)
    return Path(folder)


def peft_model(model, adapter, scale=1.0):
    from peft import PeftModel
    from peft.tuners.lora import LoraLayer

    adapted = PeftModel.from_pretrained(_base(model), adapter).eval()
    for module in adapted.modules():
        if isinstance(module, LoraLayer):
            module.scale_layer(scale)
    return adapted


def peft_logits(model, adapter, ids, scale=1.0):
    """In float32, at every position."""
    import torch

    with torch.no_grad():
        return peft_model(model, adapter, scale)(torch.tensor([ids])).logits[0].numpy()
