"""Checkpoints as their makers wrote them, and the settings that are refused."""

import json
import re
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import oracle
from cuda.random_models import random_tokens
from tiny_adapters import make_adapter
from tiny_families import (
    FAMILIES,
    GEMMA3,
    SIZES,
    edit_config,
    make_family,
    make_qwen2_with_huge_key_biases,
    write_words,
)
from tiny_models import randomise
from treadle import CheckpointError, Engine, Request
from treadle.checkpoint import Checkpoint
from treadle.errors import OptionError
from treadle.models import check_supported

IDS = random_tokens(150)


def assert_gives(folder, truth, ids=IDS, **options):
    assert oracle.divergence(truth, Engine(folder, cache_tokens=256, **options).logits(ids)).max() < 5e-5


def rewrite_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in change(load_file(path)).items()}, path)


def as_baichuan(tensors):
    for query in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(query.replace("q_proj", name)) for name in ("q_proj", "k_proj", "v_proj")]
        tensors[query.replace("q_proj", "W_pack")] = torch.cat(parts)
    return tensors


@pytest.mark.parametrize("vocabulary", [203, 125696])
def test_baichuan_is_llama_with_fused_heads_and_from_the_second_a_normalised_head(tmp_path, vocabulary):
    make_family(tmp_path, "llama", vocab_size=vocabulary, num_key_value_heads=6, rope_parameters=None)
    model, ids = oracle.load(tmp_path), IDS[:70]
    if vocabulary == 125696:
        model.lm_head.weight.data = torch.nn.functional.normalize(model.lm_head.weight)
    truth = model(torch.tensor([ids])).logits[0].detach().numpy()
    rewrite_tensors(tmp_path, as_baichuan)
    edit_config(tmp_path, model_type="baichuan")
    assert_gives(tmp_path, truth, ids)


def test_baichuan_13b_is_llama_with_blooms_slopes_for_its_rotation(tmp_path):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    make_family(tmp_path, "llama", num_hidden_layers=40, num_key_value_heads=6, rope_parameters=None)
    model = oracle.load(tmp_path)
    model.model.rotary_emb.inv_freq.zero_()
    mask = build_alibi_tensor(torch.ones(1, 150), 6, torch.float32) + torch.full((150, 150), -torch.inf).triu(
        1
    )
    truth = model(torch.tensor([IDS]), attention_mask=mask[None]).logits[0].detach().numpy()
    rewrite_tensors(tmp_path, as_baichuan)
    edit_config(tmp_path, model_type="baichuan", max_position_embeddings=None, model_max_length=200)
    assert_gives(tmp_path, truth, backend="reference")  # forty random layers magnify the kernels' rounding


def test_gemma3_with_a_vision_tower_and_a_config_from_before_transformers_5(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = json.loads(json.dumps(SIZES | GEMMA3))
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    )
    randomise(model)
    model.save_pretrained(tmp_path)
    write_words(tmp_path)
    truth = oracle.logits(tmp_path, IDS)
    assert_gives(tmp_path, truth)
    older = {
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 100,
        "rope_scaling": {"rope_type": "linear", "factor": 4},
    }
    edit_config(tmp_path, text_config=SIZES | GEMMA3 | older | {"layer_types": None, "rope_parameters": None})
    assert_gives(tmp_path, truth)


@pytest.mark.parametrize(
    ("family", "root", "changes"),
    [
        ("gpt2", "transformer.", {}),
        ("opt", "model.", {}),
        ("bloom", "transformer.", {"hidden_size": None, "n_embed": 72}),
        ("gpt_neox", "", {"rope_parameters": None, "rotary_pct": 0.5, "rotary_emb_base": 500}),
        ("gemma", "", {"hidden_act": "gelu"}),
        ("gemma2", "", {"layer_types": None}),
        ("qwen2", "", {"layer_types": None}),
    ],
)
def test_older_names_mean_what_they_do_to_transformers(tmp_path, family, root, changes):
    edit_config(make_family(tmp_path, family), **changes)
    rewrite_tensors(
        tmp_path, lambda tensors: {name.removeprefix(root): each for name, each in tensors.items()}
    )
    assert_gives(tmp_path, oracle.logits(tmp_path, IDS))


@pytest.mark.parametrize(
    ("save", "file"), [(save_file, "model.safetensors"), (torch.save, "pytorch_model.bin")]
)
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe, part dense", "granitemoe"])
def test_experts_may_be_stacked_as_in_a_trainers_state_dict(tmp_path, family, save, file):
    expected = Engine(make_family(tmp_path, family)).logits(IDS)
    tensors = oracle.load(tmp_path).bfloat16().state_dict()
    assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    (tmp_path / "model.safetensors").unlink()
    save(tensors, tmp_path / file)
    np.testing.assert_array_equal(Engine(tmp_path).logits(IDS), expected)


@pytest.mark.parametrize(
    ("part", "named"),
    [(np.s_[:-1], r"experts\.4\.gate_proj"), (np.s_[:, :-2], r"experts\.0\.gate_proj")]
    + [(part, "input_linear") for part in (np.s_[:, :-1], np.s_[:, :0], np.s_[0], np.s_[[0] * 1025, :2])],
)
def test_a_misshapen_stack_of_experts_is_refused(tmp_path, part, named):
    name = "model.layers.1.block_sparse_moe.input_linear.weight"
    rewrite_tensors(
        make_family(tmp_path, "granitemoe"), lambda each: each | {name: each[name][part].contiguous()}
    )
    with pytest.raises(CheckpointError, match=rf"layers\.1\.block_sparse_moe\.{named}"):
        Engine(tmp_path)


def test_longrope_has_its_long_factors_only_when_a_long_context_is_asked_for(tmp_path):
    make_family(tmp_path, "phi3, longrope")
    usual, long = Engine(tmp_path).ready, Engine(tmp_path, max_seq_len=256).ready
    assert [(each.context_tokens, each.engine.long_rope) for each in (usual, long)] == [
        (160, False),
        (256, True),
    ]
    ids = random_tokens(220)
    assert_gives(tmp_path, oracle.logits(tmp_path, ids), ids, max_seq_len=256)


@pytest.mark.parametrize("chosen", [1, 4])
def test_experts_per_token_replaces_the_configs_and_is_recorded(tmp_path, chosen):
    edit_config(make_family(tmp_path, "mixtral"), num_experts_per_tok=chosen)
    truth = oracle.logits(tmp_path, IDS)
    edit_config(tmp_path, num_experts_per_tok=2)
    assert_gives(tmp_path, truth, experts_per_token=chosen)
    assert Engine(tmp_path, experts_per_token=chosen).ready.engine.experts_per_token == chosen


def write_config(folder, family, **changes):
    config = SIZES | FAMILIES[family] | {"model_type": family.split(",")[0]} | changes
    (folder / "config.json").write_text(json.dumps(config))
    write_words(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bloom", {"apply_residual_connection_post_layernorm": True}),
        ("falcon, grouped", {"parallel_attn": False}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma2", {"layer_types": ["full_attention"]}),
        ("gemma2", {"hidden_activation": "mish"}),
        ("gpt2", {"add_cross_attention": True}),
        ("gpt2", {"activation_function": "mish"}),
        ("gpt2", {"hidden_size": 1}),
        ("gptj", {"rotary_dim": 64}),
        ("granite", {"mlp_bias": True}),
        ("granitemoe", {"residual_multiplier": 0}),
        ("mixtral", {"num_experts_per_tok": 5}),
        ("mixtral", {"hidden_act": "gelu"}),
        ("mpt", {"logit_scale": 0.5}),
        ("mpt", {"attn_config": {"qk_ln": True}}),
        ("mpt", {"attn_config": {"alibi": False}}),
        ("opt", {"layer_norm_elementwise_affine": False}),
        ("phi3", {"rope_scaling": {"short_factor": [1], "long_factor": [1], "type": "su"}}),
        ("qwen2", {"layer_types": ["linear_attention"] * 2}),
        ("qwen3", {"rope_scaling": {"llama_4_scaling_beta": 0.1, "type": "yarn", "factor": 2}}),
    ],
)
def test_an_unsupported_setting_is_refused_by_name_without_the_weights(tmp_path, family, changes):
    [(name, value)] = changes.items()
    with pytest.raises(CheckpointError, match=next(iter(value)) if isinstance(value, dict) else name):
        check_supported(Checkpoint.open(str(write_config(tmp_path, family, **changes))))


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("mixtral", {"experts_per_token": 5}, "has 4 experts"),
        ("llama", {"experts_per_token": 1}, "has no experts"),
        ("gpt2", {"rope_scale": 2}, "has no RoPE"),
        ("bloom", {"rope_alpha": 2}, "has no RoPE"),
        ("llama, dynamic", {"rope_scale": 2}, "'dynamic' is not supported past 256"),
    ],
)
def test_an_option_that_does_not_suit_the_model_is_refused(tmp_path, family, options, message):
    with pytest.raises((OptionError, CheckpointError), match=message):
        Engine(write_config(tmp_path, family), **options)


def test_a_router_takes_an_adapter_under_either_of_its_names(tmp_path):
    model = make_family(tmp_path / "model", "mixtral")
    adapter = make_adapter(tmp_path / "adapter", model, target_modules=["o_proj"])
    path, engine, results = adapter / "adapter_model.safetensors", Engine(model), []
    factors = {name: each[:4].clone() if "lora_B" in name else each for name, each in load_file(path).items()}
    for routers in (["block_sparse_moe.gate"], ["mlp.gate"], ["block_sparse_moe.gate", "mlp.gate"]):
        pairs = product(routers, factors)
        save_file({name.replace("self_attn.o_proj", to): factors[name].clone() for to, name in pairs}, path)
        request = Request(token_ids=IDS[:30], max_new_tokens=5, seed=1, lora=str(adapter))
        results += Engine(model).generate([request])
    [plain] = engine.generate([Request(token_ids=IDS[:30], max_new_tokens=5, seed=1)])
    assert results[0].error is None and results[0].token_ids == results[1].token_ids != plain.token_ids
    assert "mlp.gate under another name too" in results[2].error


def test_an_adapter_of_experts_is_refused_by_name(tmp_path):
    model = make_family(tmp_path / "model", "mixtral")
    adapter = make_adapter(tmp_path / "adapter", model, target_modules=["o_proj"])
    path, expert = adapter / "adapter_model.safetensors", "block_sparse_moe.experts.0.w1"
    save_file(
        {name.replace("self_attn.o_proj", expert): each for name, each in load_file(path).items()}, path
    )
    [result] = Engine(model).generate([Request(token_ids=IDS[:5], lora=str(adapter))])
    assert re.search(f"{expert}; experts", result.error)


@pytest.mark.parametrize("family", ["gemma2", "opt", "mpt", "qwen3_moe"])
def test_no_cap_activation_or_routing_hides_a_nan(tmp_path, family):
    def poison(tensors):
        table = next(name for name in tensors if re.search("embed_tokens|wte", name))
        tensors["lm_head.weight"] = tensors[table].clone()
        tensors[table][200, 3] = np.nan
        return tensors

    edit_config(make_family(tmp_path, family), tie_word_embeddings=False)
    rewrite_tensors(tmp_path, poison)
    requests = [Request(token_ids=ids, max_new_tokens=3, ignore_eos=True) for ids in ([5, 200, 6], [5, 7, 6])]
    bad, good = Engine(tmp_path).generate(requests)
    assert (bad.error, good.finish_reason) == ("the model's logits are not finite", "length")


@pytest.mark.parametrize("family", ["gpt_neox", "gpt2", "phi", "glm"])
def test_a_huge_key_bias_that_attention_cancels_costs_the_cache_nothing(tmp_path, family):
    """Pythia's is a hundred times what its keys vary by."""

    def swell(tensors):
        for name, bias in tensors.items():
            if name.endswith("query_key_value.bias"):
                bias.view(3, 3, 24)[:, 1, 6:] *= 1000
            elif name.endswith("c_attn.bias"):
                bias[72:144] *= 1000
            elif name.endswith("k_proj.bias"):
                bias.view(2, 2, -1)[:, 1] *= 1000
        return tensors

    truth = oracle.logits(make_family(tmp_path, family), IDS)
    rewrite_tensors(tmp_path, swell)
    assert_gives(tmp_path, truth)
    assert oracle.divergence(truth, Engine(tmp_path, kv="q8").logits(IDS)).mean() < 1e-3


@pytest.mark.parametrize(("kv", "limit"), [("f16", 1e-6), ("q8", 1e-3)])
def test_a_huge_key_bias_that_turns_slowly_costs_the_cache_little(tmp_path, kv, limit):
    make_qwen2_with_huge_key_biases(tmp_path)
    ours = Engine(tmp_path, kv=kv).logits(IDS)
    assert oracle.divergence(oracle.logits(tmp_path, IDS), ours).mean() < limit


def test_activations_beyond_float16_are_kept(tmp_path):
    def swell(tensors):
        return {
            name: tensor * (1e6 if re.search(r"0\.(mlp\.up|self_attn\.v)_proj", name) else 1)
            for name, tensor in tensors.items()
        }

    rewrite_tensors(make_family(tmp_path, "gemma3_text"), swell)
    assert_gives(tmp_path, oracle.logits(tmp_path, IDS))


def test_rows_that_pad_the_head_are_never_chosen_and_need_not_be_in_a_draft_model(tmp_path):
    model, draft = (
        make_family(tmp_path / "model", "phi", vocab_size=331),
        make_family(tmp_path / "draft", "phi"),
    )
    write_words(model)
    rewrite_tensors(model, lambda tensors: tensors | {"lm_head.bias": 50.0 * (torch.arange(331) >= 203)})
    engine = Engine(model, draft=str(draft))
    [result] = engine.generate([Request(token_ids=IDS[:5], max_new_tokens=20, ignore_eos=True)])
    assert engine.logits(IDS[:5]).argmax(1).min() >= 203 > max(result.token_ids) and result.new_tokens == 20
