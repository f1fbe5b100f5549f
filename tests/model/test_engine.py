"""The optimized CPU operators, compared with PyTorch's standard ones."""

import copy

import pytest
import torch
from torch import nn

from carq_cli.model import heads
from carq_cli.model.layers import Attention
from carq_cli.model.runtime import int8, onednn

requires_x86 = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="oneDNN is for x86")


def test_channels_last_cropping_matches_grid_sample():
    torch.manual_seed(0)
    feature_map = torch.randn(9, 13, 5).permute(2, 0, 1)
    windows = torch.tensor([[0.1, 0.2, 0.4, 0.9], [-0.3, -0.1, 1.2, 0.5], [1.5, 1.5, 2, 2]])
    with torch.inference_mode():
        actual = heads.crop_feature_map(feature_map, windows, 7)
    assert actual.stride(1) == 1
    torch.testing.assert_close(actual, heads.crop_feature_map(feature_map.contiguous(), windows, 7))


@requires_x86
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
@torch.no_grad()
def test_onednn_layers_match_pytorch_layers(dtype, tolerance):
    if dtype == torch.bfloat16 and not onednn.has_bfloat16():
        pytest.skip("this CPU has no bfloat16")
    assert onednn.is_available()
    torch.manual_seed(0)
    block = nn.Sequential(
        heads.build_conv_block(3, 8, dilation=2), nn.Linear(6, 4, bias=False)
    ).eval()
    block[0][1].running_mean += 1
    block[0][1].running_var /= 9
    x, rows = 3 * torch.randn(2, 3, 5, 6), torch.randn(2, 7, 16)
    for layer, inputs in (block, [x]), (Attention(16, 4), [rows, rows.flip(1), 3 * rows, rows]):
        actual = onednn.convert_module(copy.deepcopy(layer), dtype)(*inputs).float()
        torch.testing.assert_close(actual, layer(*inputs), atol=tolerance, rtol=0)


@requires_x86
def test_onednn_is_unavailable_if_a_private_operator_fails(monkeypatch):
    def raise_signature_error(*arguments):
        raise RuntimeError("expected 7 arguments")

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", raise_signature_error)
    assert not onednn.is_available.__wrapped__()


def test_weights_have_eight_bits_unless_the_kernel_overflows():
    assert int8.is_convolution_exact(63, 1) and int8.is_convolution_exact(63, 3)
    # An independent oracle: x86 CPUs need VNNI.
    capabilities = torch.cpu.get_capabilities()
    has_vnni = capabilities.get("avx512_vnni") or capabilities.get("avx_vnni")
    overflows = capabilities["architecture"] == "x86_64" and not has_vnni
    assert int8.find_max_quantized_weight() == (63 if overflows else 127)
