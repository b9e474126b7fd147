"""A tiny random checkpoint of each family, saved by transformers. Each token is its own word."""

import json

from tokenizers import Tokenizer, models

from formats.packers import edit_tensors
from tiny_models import edit_json, randomise

VOCABULARY, CONTEXT = 203, 256
# No width is a multiple of a tile, and no window a multiple of a page.
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 72, "num_hidden_layers": 2, "num_attention_heads": 3}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
OLD = {"max_position_embeddings": CONTEXT}
NEW = OLD | {"intermediate_size": 100, "num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 96}
WIDE = NEW | {"head_dim": 24}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}
QWEN_EXPERTS = WIDE | {"num_experts": 37, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
GEMMA2 = WIDE | {"sliding_window": 37, "query_pre_attn_scalar": 18}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
GEMMA3 = GEMMA2 | {"layer_types": ["sliding_attention", "full_attention"], "rope_parameters": GEMMA3_ROPE}
GRANITE = NEW | {"embedding_multiplier": 3, "attention_multiplier": 0.1, "residual_multiplier": 0.4}
GRANITE |= {"logits_scaling": 1.7, "rms_norm_eps": 0.1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e3}
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.5, 2.0, 3.0, 4.0, 5.0, 6.0],
}
PHI3_LONG = NEW | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 160}

# By model type, and then after a comma what sets the variant apart.
FAMILIES = {
    "llama": NEW | {"rope_parameters": YARN},
    "llama, dynamic": NEW
    | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "hidden_act": "gelu"},
    "mistral": NEW | {"sliding_window": 5},
    "mistral, no window": NEW | {"sliding_window": None},
    "mixtral": NEW | {"num_local_experts": 4, "sliding_window": 70},
    "mixtral, every expert": NEW | {"num_local_experts": 2},
    "qwen2": NEW | QWEN_WINDOW,
    "qwen3": WIDE,
    "qwen3_moe": QWEN_EXPERTS | {"norm_topk_prob": True},
    "qwen3_moe, part dense": QWEN_EXPERTS | {"mlp_only_layers": [0], "attention_bias": True},
    "gemma": WIDE,
    "gemma2": GEMMA2 | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma2, no caps": GEMMA2 | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    "gemma3_text": GEMMA3,
    "phi": NEW,
    "phi, head norms": NEW | {"qk_layernorm": True},
    "phi3": NEW | {"sliding_window": 37},
    "phi3, longrope": PHI3_LONG,
    "stablelm": NEW | {"use_qkv_bias": True},
    "stablelm, parallel": NEW | {"qk_layernorm": True, "use_parallel_residual": True},
    "glm": WIDE,
    "glm4": WIDE,
    "granite": GRANITE | {"attention_bias": True, "tie_word_embeddings": True},
    "granitemoe": GRANITE | {"num_local_experts": 5},
    "gpt2": OLD,
    "gpt2, scaled by layer": OLD | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 100},
    "gptj": OLD | {"rotary_dim": 8},
    "gpt_neox": OLD | {"intermediate_size": 100},
    "gpt_neox, serial": OLD
    | {"intermediate_size": 100, "use_parallel_residual": False, "attention_bias": False},
    "falcon": OLD,
    "falcon, grouped": OLD | {"new_decoder_architecture": True, "num_attention_heads": 6, "num_kv_heads": 2},
    "falcon, alibi": OLD | {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False},
    "opt": OLD | {"ffn_dim": 100},
    "opt, norms after": OLD | {"ffn_dim": 100, "do_layer_norm_before": False, "word_embed_proj_dim": 40},
    "bloom": {"num_attention_heads": 6},
    "mpt": {"max_seq_len": CONTEXT, "attn_config": {"clip_qkv": 2.0, "softmax_scale": 0.3}},
    "gpt_bigcode": OLD,
    "gpt_bigcode, all heads": OLD | {"multi_query": False},
    "starcoder2": NEW | {"sliding_window": 37},
}


def make_family(folder, family, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = json.loads(json.dumps(SIZES | TOKENS | FAMILIES[family] | changes))  # transformers edits them
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family.split(",")[0], **settings))
    randomise(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    write_words(folder, settings["vocab_size"])
    return folder


def write_words(folder, count=VOCABULARY):
    words = {f"w{token}": token for token in range(count)}
    Tokenizer(models.WordLevel(words, "w0")).save(str(folder / "tokenizer.json"))


def edit_config(folder, **changes):
    edit_json(folder / "config.json", **changes)


def make_qwen2_with_huge_key_biases(folder):
    """They are in the pair that turns most slowly. Qwen2.5's are hundreds long."""
    edit_config(make_family(folder, "qwen2"), rope_parameters={"rope_type": "default", "rope_theta": 1e6})

    def swell(tensors):
        for name, bias in tensors.items():
            if name.endswith("k_proj.bias"):
                bias.view(2, 2, -1)[..., -1] = bias.new_tensor([[400, -200], [-300, 300]])

    edit_tensors(folder, swell)
