"""Quantised checkpoints, written from the formats' descriptions with none of Treadle's code."""

import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tiny_models import edit_json


def bit_stream(values, bits):
    """Down each column, as 32-bit words."""
    stream = np.unpackbits(np.uint8(values).T[..., None], axis=2, count=bits, bitorder="little")
    return np.packbits(stream.reshape(len(stream), -1), axis=1, bitorder="little").view(np.int32).T.copy()


def awq_words(values):
    return bit_stream(
        values.reshape(len(values), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(values.shape).T, 4
    ).T


def rounded(weight, bits, owners, symmetric):
    """Codes [inputs, outputs], scales and zero points [groups, outputs], and what they stand for."""
    groups = [weight.T[owners == group] for group in range(owners.max() + 1)]
    high, low = (np.stack([pick(group, axis=0, initial=0) for group in groups]) for pick in (np.max, np.min))
    if symmetric:
        low = -(high := np.maximum(high, -low))
    scales = np.maximum((high - low) / (2**bits - 1), 1e-6).astype(np.float16)
    zeros = (
        np.full(scales.shape, 2 ** (bits - 1)) if symmetric else np.rint(-low / scales).clip(0, 2**bits - 1)
    )
    codes = np.rint(weight.T / scales[owners] + zeros[owners]).clip(0, 2**bits - 1)
    return codes, scales, zeros, ((codes - zeros[owners]) * scales[owners]).T


def shuffled(inputs):
    """Layers that read the same input have the same order, as in real files."""
    return np.random.default_rng(inputs).permutation(inputs)


def gptq(bits=4, group=32, act_order=False, symmetric=False, version=1, order=shuffled):
    def pack(weight):
        inputs = weight.shape[1]
        owners = (order(inputs) if act_order else np.arange(inputs)) // (group if group > 0 else inputs)
        codes, scales, zeros, meant = rounded(weight, bits, owners, symmetric)
        stored_zeros = (zeros - (version == 1)) % 2**bits
        tensors = {"qweight": bit_stream(codes, bits), "qzeros": bit_stream(stored_zeros.T, bits).T}
        return tensors | {"scales": scales, "g_idx": np.int32(owners)}, meant

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": act_order}
    return pack, settings | {"checkpoint_format": "gptq" if version == 1 else "gptq_v2"}


def awq(group=32):
    def pack(weight):
        codes, scales, zeros, meant = rounded(weight, 4, np.arange(weight.shape[1]) // group, False)
        return {"qweight": awq_words(codes), "qzeros": awq_words(zeros), "scales": scales}, meant

    return pack, {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}


def exl2(*recipes):
    """A recipe has the (bits, inputs) of each group, the last repeating. Layers take recipes in turn."""
    layers = 0

    def pack(weight):
        nonlocal layers
        recipe, layers = recipes[layers % len(recipes)], layers + 1
        outputs, order = len(weight), shuffled(weight.shape[1])
        rest = np.pad(weight, ((0, -outputs % 32), (0, 0))).T[order]
        words, table, scale_codes, peaks, meant = [], [], [], [], []
        while len(rest):
            bits, size = recipe[min(len(words), len(recipe) - 1)]
            group, rest, middle = rest[:size], rest[size:], 2 ** (bits - 1)
            wanted = np.abs(group).max(0) / (middle - 0.5)
            peaks.append(np.float16(wanted.max()))
            scale_codes.append(np.rint(16 * np.sqrt(wanted / wanted.max())).clip(1, 16) - 1)
            step = float(np.float16(float(peaks[-1]) / 256))
            scales = np.float16((scale_codes[-1].astype(float) + 1) ** 2 * step).astype(float).clip(1e-30)
            codes = np.rint(group / scales + middle).clip(0, 2 * middle - 1)
            table += [bits, sum(map(len, words))]
            words.append(bit_stream(codes, bits))
            meant.append((codes - middle) * scales)
        return {
            "q_weight": np.concatenate(words),
            "q_groups": np.int16(table),
            "q_scale": bit_stream(np.stack(scale_codes).T, 4).T,
            "q_scale_max": np.float16(peaks),
            "q_invperm": np.int32(np.argsort(order)),
        }, np.concatenate(meant)[np.argsort(order)].T[:outputs]

    return pack, {"quant_method": "exl2", "version": "0.3.2", "bits": 4.0}


def write_quantised(source, folder, packer, *, head=False, transposed=False, file="model.safetensors"):
    """A quantised copy of a checkpoint, and a float32 one with the weights that it stands for."""
    pack, settings = packer
    packed, plain = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        in_layer = tensor.ndim == 2 and (".layers." in name or ".h." in name) and ".gate." not in name
        if in_layer or (head and name == "lm_head.weight"):
            parts, meant = pack((tensor.T if transposed else tensor).float().numpy())
            packed |= {
                name.replace("weight", part): torch.as_tensor(parts[part]).contiguous() for part in parts
            }
            plain[name] = torch.tensor(meant.T if transposed else meant).float().contiguous()
        else:
            packed[name], plain[name] = tensor, tensor.float()
    for name, tensors, filename in ("quantised", packed, file), ("plain", plain, "model.safetensors"):
        shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("*.safetensors"))
        save_file(tensors, folder / name / filename, {"format": "pt"})
    edit_json(folder / "quantised" / "config.json", quantization_config=settings)
    return folder / "quantised", folder / "plain"


def edit_tensors(folder, change):
    """`change` edits a dictionary of numpy arrays or tensors in place."""
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(
        {name: each.clone().contiguous() for name, each in tensors.items()}, folder / "model.safetensors"
    )
