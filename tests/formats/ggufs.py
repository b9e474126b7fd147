"""GGUF files from the `gguf` package's writer, names and quantisers."""

import json
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file
from transformers import AutoConfig

ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "phi": "phi2",
    "gpt_neox": "gptneox",
    "gpt_bigcode": "starcoder",
}


def write_gguf(folder, path, kind="F32", metadata=None, tensors=None, **splitting):
    """`metadata` and `tensors` are put over what the checkpoint gives. None removes an entry."""
    config = AutoConfig.from_pretrained(folder)
    name = ARCHITECTURES.get(config.model_type, config.model_type)
    settings = {f"{name}.{key}": value for key, value in _settings(config).items()}
    writer = gguf.GGUFWriter(path, name, **splitting)
    for key, value in (settings | _vocabulary(folder, config) | (metadata or {})).items():
        if value is not None:
            value_type = (
                gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            )
            writer.add_key_value(key, value, value_type)
    for key, tensor in (_tensors(folder, config, name) | (tensors or {})).items():
        if isinstance(tensor, tuple):  # blocks, and their type
            writer.add_tensor(key, tensor[0], raw_dtype=tensor[1])
        elif tensor is not None:
            own = Type[kind] if tensor.ndim > 1 and "gate_inp" not in key else Type.F32
            writer.add_tensor(key, gguf.quantize(np.ascontiguousarray(tensor), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_dequantised(path, target):
    """The same file in float32, by the package's own reader and arithmetic."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def _shape(config):
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", heads)
    if config.model_type == "falcon":
        kv_heads = config.num_kv_heads if config.new_decoder_architecture else 1
    return heads, kv_heads, getattr(config, "head_dim", None) or config.hidden_size // heads


def _settings(config):
    def get(*names):
        return next((value for name in names if (value := getattr(config, name, None)) is not None), None)

    heads, kv_heads, width = _shape(config)
    rope = get("rope_parameters") or {}
    local, rope = rope.get("sliding_attention", {}), rope.get("full_attention", rope)
    is_rms = hasattr(config, "rms_norm_eps")
    return {
        "context_length": get("max_position_embeddings", "max_seq_len") or 256,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": get("intermediate_size") or 4 * config.hidden_size,
        "expert_feed_forward_length": get("moe_intermediate_size"),
        "expert_count": get("num_local_experts", "num_experts"),
        "expert_used_count": get("num_local_experts", "num_experts") and config.num_experts_per_tok,
        "use_parallel_residual": get("use_parallel_residual"),
        "attn_logit_softcapping": get("attn_logit_softcapping"),
        "final_logit_softcapping": get("final_logit_softcapping"),
        "embedding_scale": get("embedding_multiplier"),
        "residual_scale": get("residual_multiplier"),
        "logit_scale": get("logits_scaling"),
        "attention.scale": get("attention_multiplier"),
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": width,
        f"attention.layer_norm{'_rms' * is_rms}_epsilon": get(
            "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon"
        ),
        "attention.sliding_window": get("sliding_window"),
        "attention.max_alibi_bias": 8.0 if config.model_type == "mpt" else None,
        "rope.dimension_count": int(width * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": float(rope.get("rope_theta", 1e4)),
        "rope.freq_base_swa": local.get("rope_theta"),
        "rope.scaling.type": rope.get("rope_type") if rope.get("rope_type") in {"linear", "yarn"} else None,
        "rope.scaling.factor": rope.get("factor") if rope.get("rope_type") in {"linear", "yarn"} else None,
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
    }


def _vocabulary(folder, config):
    content = json.loads((folder / "tokenizer.json").read_text())
    ids, special = content["model"]["vocab"], {token["content"] for token in content["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    merges = [
        each if isinstance(each, str) else " ".join(each) for each in content["model"].get("merges", [])
    ]
    settings = folder / "tokenizer_config.json"
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in special else 1 for token in tokens],
        "tokenizer.ggml.merges": merges or None,
        "tokenizer.ggml.bos_token_id": config.bos_token_id,
        "tokenizer.ggml.eos_token_id": config.eos_token_id,
        "tokenizer.chat_template": json.loads(settings.read_text())["chat_template"]
        if settings.exists()
        else None,
    }


def _tensors(folder, config, architecture):
    [number] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    heads, kv_heads, width = _shape(config)
    stored, tensors = load_file(folder / "model.safetensors"), {}
    for name in sorted(stored, key=lambda name: [int(number) for number in re.findall(r"\d+", name)]):
        tensor = stored[name].float().numpy()
        if architecture in {"llama", "granite", "granitemoe"} and re.search("[qk]_proj", name):
            tensor = tensor.reshape(-1, 2, width // 2, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)
        elif architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensor = tensor + 1
        elif architecture == "gpt2" and ".c_" in name:
            tensor = tensor.T
        elif "query_key_value" in name:
            groups = tensor.reshape(kv_heads, heads // kv_heads + 2, -1)
            parts = groups[:, :-2], groups[:, -2], groups[:, -1]
            tensor = np.concatenate([part.ravel() for part in parts]).reshape(tensor.shape)
        elif "input_linear" in name:
            for part, half in zip(("gate", "up"), np.split(tensor, 2, axis=1), strict=True):
                tensors[f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight"] = half
            continue
        whole = re.sub(r"experts\.\d+", "experts", name)
        whole = whole.removeprefix("transformer.") if architecture == "bloom" else whole
        parts = tensor if tensor.ndim == 3 else [tensor]
        tensors.setdefault(names.get_name(whole, (".weight", ".bias")), []).extend(parts)
    return {name: np.stack(parts) if "_exps" in name else parts[0] for name, parts in tensors.items()}
