"""The deprecated and private parts of torch that the backends use still exist.

Without one of them a backend fails its check, and scoring stays correct but becomes slower.
"""

import numpy as np
import pytest
import torch
from networks import MixedLayerNetwork
from torch import nn
from torch.nn import functional

from patch_env.scoring.chunks import ChunkRunner
from patch_env.scoring.export import export_module
from patch_env.scoring.incremental.kernels import RELU, Kernel, can_fuse
from patch_env.scoring.runtime import Runtime


def test_the_torchscript_exporter_gives_a_graph_for_any_batch_size():
    torch.manual_seed(0)
    model = MixedLayerNetwork().eval().requires_grad_(False)
    images = torch.rand(2, 3, 32, 32)
    runtime = Runtime(ChunkRunner(export_module(model, images[:1])))
    assert np.allclose(runtime.score_images(images.numpy()), model(images), atol=1e-4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs torch with oneDNN")
@pytest.mark.parametrize("has_residual", [False, True])
@torch.no_grad()
def test_onednn_fuses_a_convolution_with_packed_weights(has_residual):
    torch.manual_seed(0)
    weight = torch.randn(8, 8, 3, 3)
    bias = torch.randn(8)
    maps = torch.randn(1, 8, 6, 6).contiguous(memory_format=torch.channels_last)
    residual = maps.clone() if has_residual else None
    expected = functional.conv2d(maps, weight, bias, padding=1) + (maps if has_residual else 0)
    assert can_fuse(maps)
    actual = Kernel(weight, bias, RELU, padding=(1, 1))(maps, residual)
    torch.testing.assert_close(actual, expected.relu(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "attribute",
    [
        "_modules",
        "_parameters",
        "_buffers",
        "_forward_hooks",
        "_forward_pre_hooks",
        "_backward_hooks",
        "_check_input_dim",
    ],
)
def test_a_module_has_the_private_attribute(attribute):
    assert hasattr(nn.BatchNorm2d(1), attribute)


def test_an_inplace_operation_increments_the_tensors_version():
    tensor = torch.zeros(1)
    version = tensor._version
    tensor += 1
    assert tensor._version == version + 1
