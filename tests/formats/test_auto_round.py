"""GPTQ, AWQ and AutoRound, as auto-round's own layers pack and run them."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

import oracle

from .checks import IDS, assert_runs_packed, assert_same_weights
from .packers import rounded, shuffled, write_quantised

pytestmark = pytest.mark.slow
GROUP = 32


@pytest.fixture(scope="module", autouse=True)
def auto_round():
    if not find_spec("auto_round"):
        pytest.skip("needs `pip install --no-deps auto-round py-cpuinfo`")
    with pytest.MonkeyPatch.context() as patch:
        # It imports this large package for calibration, which packing does not use.
        patch.setitem(sys.modules, "datasets", MagicMock(__spec__=ModuleSpec("datasets", None)))
        import_module("auto_round")


def packed_by_auto_round(layout, bits):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    def pack(weight):
        outputs, inputs = weight.shape
        _, scales, zeros, _ = rounded(weight, bits, np.arange(inputs) // GROUP, False)
        # auto-round keeps clear of a zero point of 0, which version 1 cannot hold.
        scales, zeros = torch.tensor(scales).float(), torch.tensor(zeros).clamp(min=1).float()
        steps, points = (each.repeat_interleave(GROUP, 0).T for each in (scales, zeros))
        linear = torch.nn.Linear(inputs, outputs, bias=False)
        meant = ((torch.tensor(weight) / steps + points).round().clamp(0, 2**bits - 1) - points) * steps
        linear.weight.data = meant.clone()
        if layout == "awq":
            layer = WQLinear_GEMM.from_linear(linear, bits, GROUP, scales=scales, zeros=zeros, device="cpu")
        else:
            module = qlinear_torch if layout == "v2" else qlinear_torch_zp
            layer = module.QuantLinear(bits, GROUP, inputs, outputs, False)
            layer.device = "cpu"  # which its own callers set
            layer.pack(linear, scales.T, zeros.T, device="cpu")
        return layer.state_dict(), meant.numpy()

    return pack


@pytest.mark.parametrize(
    ("layout", "bits", "settings"),
    [
        *(("v1", bits, {"quant_method": "gptq"}) for bits in (2, 3, 4, 8)),
        ("v2", 4, {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}),
        ("awq", 4, {"quant_method": "awq", "version": "gemm"}),
        ("v1", 4, {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}),
        ("v2", 3, {"quant_method": "auto-round", "packing_format": "auto_round"}),
        ("awq", 4, {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}),
    ],
)
def test_files_that_auto_round_packed(source, tmp_path, layout, bits, settings):
    packer = packed_by_auto_round(layout, bits), settings | {"bits": bits, "group_size": GROUP}
    model, plain = write_quantised(source, tmp_path, packer)
    assert_same_weights(model, plain)
    assert_runs_packed(model, oracle.logits(plain, IDS))


def test_act_order_means_what_auto_round_s_layer_computes(source, tmp_path):
    pack = packed_by_auto_round("v1", 4)
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    def scatter(weight):
        (outputs, inputs), (tensors, meant) = weight.shape, pack(weight)
        if outputs > inputs:  # which its layer cannot run with a g_idx
            return tensors, meant
        layer = QuantLinear(4, GROUP, inputs, outputs, False, g_idx=True)
        layer.load_state_dict(tensors | {"g_idx": torch.tensor(shuffled(inputs) // GROUP)})
        return layer.state_dict(), layer(torch.eye(inputs)).T.numpy()

    model, plain = write_quantised(source, tmp_path, (scatter, {"quant_method": "gptq", "group_size": GROUP}))
    assert_same_weights(model, plain, 1e-3)  # it multiplies in float16
