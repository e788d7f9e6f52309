"""Models by name, from timm and torchvision."""

from pathlib import Path

import pytest
import timm
import torch
import torchvision
from PIL import Image

from patch_env import DownloadError, InputError, Victim
from patch_env.inputs.images import get_sample_image_path
from patch_env.victims import hardened_models
from patch_env.victims.loaded_model import LoadOptions
from patch_env.victims.zoo import load_model

IMAGES = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def timm_without_weights(monkeypatch):
    """Makes timm build its models with their configuration, on the meta device."""
    create_model = timm.create_model

    def create_on_meta_device(name, pretrained, **arguments):
        with torch.device("meta"):
            return create_model(name, **arguments)

    monkeypatch.setattr(timm, "create_model", create_on_meta_device)


@pytest.mark.parametrize(
    ("name", "side", "resized_side", "interpolation"),
    [
        ("densenet121", 224, 256, "bilinear"),
        ("resnet50", 224, 256, "bilinear"),
        ("timm:resnet50.tv2_in1k", 224, 232, "bilinear"),
        ("timm:tv_resnet34", 224, 256, "bilinear"),  # A deprecated name.
        ("timm:resnet18.a3_in1k", 160, 168, "bicubic"),  # timm also lists a test size of 224.
    ],
)
def test_only_torchvision_tags_follow_torchvision(
    timm_without_weights, name, side, resized_side, interpolation
):
    framing = load_model(name).framing
    assert framing.size == (side, side)
    assert round(side / framing.crop) == resized_side
    assert framing.interpolation == interpolation


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_preprocessing_matches_timm_in_every_crop_mode(crop_mode, monkeypatch):
    overlay = {"crop_mode": crop_mode}
    model = timm.create_model("test_resnet.r160_in1k", pretrained_cfg_overlay=overlay)
    monkeypatch.setattr(timm, "create_model", lambda name, **arguments: model)
    config = timm.data.resolve_model_data_config(model)
    transform = timm.data.create_transform(**config, normalize=False)
    victim = Victim("timm:test_resnet")
    for size in ((451, 300), (201, 333), (90, 90)):
        image = Image.open(get_sample_image_path()).resize(size)
        assert torch.equal(victim.prepare(image), transform(image))


@pytest.mark.parametrize("name", ["vit_small_patch16_224.dino", "vit_base_patch32_clip_224.openai"])
def test_model_without_a_head_raises(timm_without_weights, name):
    with pytest.raises(InputError, match="no classifier head"):
        Victim(f"timm:{name}")


@pytest.mark.parametrize("name", ["timm:resnet5", "timm:resnet50.tv3", "torchvision:resnet5"])
def test_unknown_name_gets_a_suggestion(name):
    with pytest.raises(InputError, match=r"Did you mean .*resnet50"):
        Victim(name)


def test_local_directory_is_loaded_with_its_class_names(tmp_path):
    model = timm.create_model("test_resnet", num_classes=2).eval()
    config = {"label_names": ["cat", "dog"]}
    timm.models._hub.save_for_hf(model, tmp_path, config, safe_serialization=True)
    victim = Victim(f"timm:local-dir:{tmp_path}", mean=0, std=1, device="cpu")
    assert victim.classes.get_index("dog", "label") == 1
    torch.testing.assert_close(victim.logits(IMAGES), model(IMAGES))


def test_missing_local_directory_is_not_a_download_error(tmp_path):
    with pytest.raises(InputError, match="cannot be loaded"):
        Victim(f"timm:local-dir:{tmp_path / 'missing'}")


def test_size_and_channels_reach_the_timm_constructor(tmp_path):
    model = timm.create_model("test_vit", img_size=32, in_chans=1, num_classes=2).eval()
    torch.save(model.state_dict(), tmp_path / "best.pth")
    arguments = {"size": 32, "channels": 1, "classes": 2, "device": "cpu"}
    victim = Victim("timm:test_vit", checkpoint=tmp_path / "best.pth", **arguments)
    gray = IMAGES[:, :1]
    expected = model((gray - 0.5) / 0.5)
    torch.testing.assert_close(victim.logits(gray.expand_as(IMAGES)), expected)


def test_size_reaches_the_constructor_of_a_torchvision_vit():
    with torch.device("meta"):
        loaded = load_model("torchvision:vit_b_32", False, LoadOptions(size=64))
    assert loaded.module.image_size == 64


@pytest.mark.parametrize("name", ["googlenet", "inception_v3"])
def test_checkpoint_of_a_torchvision_model_keeps_transform_input(name, tmp_path):
    model = torchvision.models.get_model(name, transform_input=True, init_weights=False)
    torch.save(model.state_dict(), tmp_path / "best.pth")
    victim = Victim(f"torchvision:{name}", checkpoint=tmp_path / "best.pth")
    assert victim.network.model.transform_input


def test_torchvision_name_takes_the_v1_weights(monkeypatch):
    requested_weights = []

    def download(weights, **arguments):
        requested_weights.append(weights.name)
        return torchvision.models.mobilenet_v2().state_dict()

    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", download)
    victim = Victim("mobilenet_v2")
    assert requested_weights == ["IMAGENET1K_V1"]
    assert victim.framing.crop == 224 / 256
    assert victim.classes.get_index("lionfish", "target") == 396


def test_failed_download_names_the_victim(monkeypatch):
    def raise_connection_error(name, **arguments):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", raise_connection_error)
    with pytest.raises(DownloadError, match=r"'resnext50' could not be downloaded \(no route"):
        Victim("resnext50")


def test_truncated_download_is_fetched_again(tmp_path, monkeypatch):
    model = torch.nn.Linear(2, 2)
    torch.save(model.state_dict(), tmp_path / "complete")
    content = (tmp_path / "complete").read_bytes()
    responses = [content[:1000], content]

    def download(url, path, **arguments):
        Path(path).write_bytes(responses.pop(0))

    monkeypatch.setattr(hardened_models, "user_cache_path", lambda name, **arguments: tmp_path)
    monkeypatch.setattr(torchvision.models, "get_model", lambda name, **arguments: model)
    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    with pytest.raises(DownloadError, match="truncated"):
        load_model("shape")
    load_model("shape")
    assert responses == []
