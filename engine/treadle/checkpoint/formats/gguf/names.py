"""What transformers calls each GGUF tensor. `{}` is the layer."""

Names = dict[str, str]


def _named(layer: str, outer: Names, **inner: str) -> Names:
    return {"output": "lm_head", **outer} | {
        f"blk.{{}}.{ours}": f"{layer}.{{}}.{inner[ours]}" for ours in inner
    }


def _like_llama(final_norm: str = "norm", **changes: str) -> Names:
    inner = {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
    }
    outer = {"token_embd": "model.embed_tokens", "output_norm": f"model.{final_norm}"}
    return _named("model.layers", outer, **inner | changes)


def _experts(module: str, gate: str, up: str, down: str, router: str = "gate") -> Names:
    """`{{}}` is the expert."""
    parts = {"ffn_gate_exps": gate, "ffn_up_exps": up, "ffn_down_exps": down}
    named = {ours: f"{module}.experts.{{{{}}}}.{theirs}" for ours, theirs in parts.items()}
    return _like_llama(ffn_gate_inp=f"{module}.{router}", **named)


def _like_neox(layer: str, outer: Names, attention: str, **changes: str) -> Names:
    inner = {
        "attn_norm": "input_layernorm",
        "attn_qkv": f"{attention}.query_key_value",
        "attn_output": f"{attention}.dense",
        "ffn_norm": "post_attention_layernorm",
        "ffn_up": "mlp.dense_h_to_4h",
        "ffn_down": "mlp.dense_4h_to_h",
    }
    return _named(layer, outer, **inner | changes)


_GEMMA2 = _like_llama(
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
_GPT2 = _named(
    "transformer.h",
    {"token_embd": "transformer.wte", "position_embd": "transformer.wpe", "output_norm": "transformer.ln_f"},
    attn_norm="ln_1",
    attn_qkv="attn.c_attn",
    attn_output="attn.c_proj",
    ffn_norm="ln_2",
    ffn_up="mlp.c_fc",
    ffn_down="mlp.c_proj",
)
_BLOOM_OUTER = {
    "token_embd": "transformer.word_embeddings",
    "token_embd_norm": "transformer.word_embeddings_layernorm",
    "output_norm": "transformer.ln_f",
}
FALCON_WITH_TWO_NORMS = _like_neox(
    "transformer.h", _BLOOM_OUTER, "self_attention", attn_norm="ln_mlp", attn_norm_2="ln_attn"
)

# By transformers' model_type.
NAMES: dict[str, Names] = {
    "llama": _like_llama(),
    "mistral": _like_llama(),
    "qwen2": _like_llama(),
    "qwen3": _like_llama(),
    "stablelm": _like_llama(),
    "granite": _like_llama(),
    "gemma": _like_llama(),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA2,
    "mixtral": _experts("block_sparse_moe", "w1", "w3", "w2"),
    "qwen3_moe": _experts("mlp", "gate_proj", "up_proj", "down_proj"),
    "granitemoe": _experts("block_sparse_moe", "gate_proj", "up_proj", "down_proj", "router"),
    "phi": _like_llama(
        "final_layernorm", attn_output="self_attn.dense", ffn_up="mlp.fc1", ffn_down="mlp.fc2"
    ),
    "phi3": _like_llama(attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj"),
    "glm": _like_llama(ffn_up="mlp.gate_up_proj"),
    "glm4": _like_llama(
        ffn_up="mlp.gate_up_proj",
        post_attention_norm="post_self_attn_layernorm",
        post_ffw_norm="post_mlp_layernorm",
    ),
    "starcoder2": _like_llama(ffn_up="mlp.c_fc", ffn_down="mlp.c_proj"),
    "gpt2": _GPT2,
    "gpt_bigcode": _GPT2,
    "gpt_neox": _like_neox(
        "gpt_neox.layers",
        {
            "token_embd": "gpt_neox.embed_in",
            "output_norm": "gpt_neox.final_layer_norm",
            "output": "embed_out",
        },
        "attention",
    ),
    "bloom": _like_neox("transformer.h", _BLOOM_OUTER, "self_attention"),
    "falcon": _like_neox("transformer.h", _BLOOM_OUTER, "self_attention"),
    "mpt": _named(
        "transformer.blocks",
        {"token_embd": "transformer.wte", "output_norm": "transformer.norm_f"},
        attn_norm="norm_1",
        attn_qkv="attn.Wqkv",
        attn_output="attn.out_proj",
        ffn_norm="norm_2",
        ffn_up="ffn.up_proj",
        ffn_down="ffn.down_proj",
    ),
}
