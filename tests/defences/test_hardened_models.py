"""The hardened models, loaded from files with random weights in the released layouts."""

import shutil

import numpy as np
import pytest
import torch
import torchvision
from networks import initialise_batch_norms
from PIL import Image

from patch_env import InputError, Victim
from patch_env.defences.denoising import DenoisingBlock, DenoisingResNet, _pad_same
from patch_env.victims import hardened_models
from patch_env.victims.lookup import as_victim, load_named_victim

DEPTHS = (3, 8, 36, 3)
WIDTH = 2


def test_the_denoising_block_follows_its_formula():
    torch.manual_seed(0)
    block = initialise_batch_norms(DenoisingBlock(6)).eval().requires_grad_(False)
    maps = torch.randn(1, 6, 3, 4)
    theta, phi, projection = (
        convolution.weight[..., 0, 0].numpy()
        for convolution in (block.embedding_theta, block.embedding_phi, block.conv)
    )
    norm = block.conv.bn
    scale = (norm.weight / (norm.running_var + 1e-5).sqrt()).numpy()
    features = maps[0].flatten(1).T.numpy()
    for query, actual in zip(features, block(maps)[0].flatten(1).T, strict=True):
        weights = np.exp([(theta @ query) @ (phi @ key) / np.sqrt(3) for key in features])
        projected = projection @ (weights @ features / weights.sum())
        expected = query + (projected - norm.running_mean.numpy()) * scale + norm.bias.numpy()
        assert np.allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(("kernel", "stride", "before", "after"), [(7, 2, 2, 3), (3, 2, 0, 1)])
def test_padding_is_tensorflows(kernel, stride, before, after):
    column = _pad_same(torch.ones(1, 1, 8, 8), kernel, stride)[0, 0, :, 4]
    assert column.tolist() == [0] * before + [1] * 8 + [0] * after


@pytest.fixture
def tensorpack_arrays(monkeypatch):
    """Random weights under the released names, for a narrow model that replaces the real one."""
    monkeypatch.setattr(hardened_models, "DenoisingResNet", lambda: DenoisingResNet(width=WIDTH))
    rng = np.random.default_rng(0)
    arrays = {}

    def add_convolution(scope, kernel, inputs, outputs, has_batch_norm=True):
        arrays[f"{scope}/W:0"] = rng.normal(0, 0.1, (kernel, kernel, inputs, outputs))
        for leaf in ("gamma", "beta", "mean/EMA", "variance/EMA") if has_batch_norm else ():
            arrays[f"{scope}/bn/{leaf}:0"] = rng.uniform(0.5, 1, outputs)

    add_convolution("conv0", 7, 3, WIDTH)
    channels = WIDTH
    for group, depth in enumerate(DEPTHS):
        inner = WIDTH * 2**group
        add_convolution(f"group{group}/block0/convshortcut", 1, channels, 4 * inner)
        for block in range(depth):
            add_convolution(f"group{group}/block{block}/conv1", 1, channels, inner)
            add_convolution(f"group{group}/block{block}/conv2", 3, inner, inner)
            add_convolution(f"group{group}/block{block}/conv3", 1, inner, 4 * inner)
            channels = 4 * inner
        for name in ("theta", "phi"):
            scope = f"group{group}_denoise/embedding_{name}"
            add_convolution(scope, 1, channels, channels // 2, has_batch_norm=False)
        add_convolution(f"group{group}_denoise/conv", 1, channels, channels)
    arrays["linear/W:0"] = rng.normal(size=(channels, 1000))
    arrays["linear/b:0"] = np.zeros(1000)
    return {name: values.astype(np.float32) for name, values in arrays.items()}


@pytest.fixture
def released_file(tmp_path, monkeypatch):
    """The path of the file that every download copies."""
    path = tmp_path / "released.npz"
    monkeypatch.setattr(hardened_models, "user_cache_path", lambda *names, **options: tmp_path)
    monkeypatch.setattr(
        torch.hub, "download_url_to_file", lambda url, target, progress: shutil.copy(path, target)
    )
    yield path
    load_named_victim.cache_clear()


def test_the_denoising_model_loads_the_released_layout(released_file, tensorpack_arrays):
    np.savez(released_file, **tensorpack_arrays)
    victim = as_victim("resnet50", device="cpu", defence="lgs+denoise")
    assert victim.name == "lgs+denoise"
    model = victim.network.model
    released_weight = tensorpack_arrays["group2/block35/conv2/W:0"]
    assert model.group2.block35.conv2.weight[1, 0, 2, 1] == released_weight[2, 1, 0, 1]

    stem_inputs = []
    model.conv0.register_forward_pre_hook(lambda module, inputs: stem_inputs.append(inputs[0]))
    assert victim.predict(victim.prepare(Image.new("RGB", (300, 260), "red"))).shape == (1000,)
    assert stem_inputs[-1][0, :, 9, 9].tolist() == [-1, -1, 1]  # Red, as BGR in [-1, 1].


def test_the_denoising_model_rejects_a_missing_weight(released_file, tensorpack_arrays):
    del tensorpack_arrays["linear/b:0"]
    np.savez(released_file, **tensorpack_arrays)
    with pytest.raises(InputError, match=r"Missing.*linear\.bias"):
        Victim("denoise", checkpoint=released_file)


def test_the_denoising_model_rejects_an_extra_weight(released_file, tensorpack_arrays):
    np.savez(released_file, **tensorpack_arrays, extra=0)
    with pytest.raises(InputError, match=r"Unexpected.*extra"):
        Victim("denoise", checkpoint=released_file)


def test_the_shape_model_loads_the_released_layout_and_rejects_a_missing_weight(released_file):
    trained = torchvision.models.resnet50()
    weights = {
        f"module.{name}": weight
        for name, weight in trained.state_dict().items()
        if "num_batches" not in name
    }
    optimiser = torch.optim.SGD(trained.parameters(), 0.1).state_dict()
    content = {"epoch": 45, "arch": "resnet50", "state_dict": weights, "optimizer": optimiser}
    torch.save(content, released_file, _use_new_zipfile_serialization=False)
    victim = as_victim("resnet50", device="cpu", defence="shape")
    assert torch.equal(victim.network.model.fc.weight, trained.fc.weight)

    del weights["module.fc.bias"]
    incomplete_file = released_file.with_name("incomplete.pth.tar")
    torch.save(content, incomplete_file)
    with pytest.raises(InputError, match=r"Missing.*fc\.bias"):
        Victim("shape", checkpoint=incomplete_file)
