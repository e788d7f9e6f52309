"""The incremental engine gives the eager model's scores and gradients."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import torchvision
from networks import (
    MixedLayerNetwork,
    assert_matches_eager,
    create_victim,
    get_backends,
    initialise_batch_norms,
    sample_candidates,
    sample_canvas,
)
from torch import nn

from patch_env.patches import Patches, paint_canvases, to_unit
from patch_env.scoring.policy import POLICIES
from patch_env.scoring.selection import create_scorer


@pytest.fixture
def rng():
    torch.manual_seed(0)
    return np.random.default_rng(0)


@pytest.fixture
def candidates(rng):
    """Six candidates on one image."""
    return sample_candidates(rng, [sample_canvas(rng)])


class Branching(MixedLayerNetwork):
    def forward(self, x):
        return super().forward(x if x.mean() > 0 else -x)


class DiffersWhenTraced(MixedLayerNetwork):
    def forward(self, x):
        return super().forward(x if isinstance(x, torch.Tensor) else 2 * x)


def create_vgg_stem():
    features = torchvision.models.vgg.make_layers([64, "M", 128, "M", 256, 256, "M"])
    for convolution in features:
        if isinstance(convolution, nn.Conv2d):
            nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
    return features.extend([nn.AdaptiveAvgPool2d(2), nn.Flatten()])


MODELS = {
    "assorted": MixedLayerNetwork,
    "resnet18": torchvision.models.resnet18,
    "mobilenet_v2": torchvision.models.mobilenet_v2,
    "squeezenet": torchvision.models.squeezenet1_1,
    "torchvision_densenet": lambda: torchvision.models.DenseNet(8, (3, 2, 2), 128),
    "timm_densenet": lambda: timm.create_model("densenet121", block_config=(2, 3), growth_rate=16),
    "vgg": create_vgg_stem,
    "resnext": lambda: timm.create_model("resnext50_32x4d", layers=(1, 1, 1, 1)),
    "resnet10t": lambda: timm.create_model("resnet10t"),
    "untraceable_tail": lambda: nn.Sequential(nn.Conv2d(3, 3, 3), nn.ReLU(), Branching()),
    "vit": lambda: timm.create_model("vit_tiny_patch16_224", img_size=(97, 120), depth=2),
    "efficientnet": lambda: timm.create_model("efficientnet_b0"),
}


@pytest.mark.filterwarnings("ignore:ONNX Runtime failed its check")
@pytest.mark.filterwarnings("error:the incremental engine")
@pytest.mark.parametrize("name", MODELS)
def test_incremental_scores_and_gradients_equal_eager_ones(rng, name):
    policy = replace(POLICIES["incremental"], max_cached_images=2)  # So that images are evicted.
    model = initialise_batch_norms(MODELS[name]())
    victim = create_victim(model, "incremental", mean=0.4, std=0.25)
    images = [sample_canvas(rng)]
    for _ in range(5):
        canvases, patches = sample_candidates(rng, images)
        assert_matches_eager(victim, canvases, patches, policy)
        images = [*images[-2:], canvases[0].apply_patches(patches[[0]])]
    assert get_backends(victim, images[0], policy).get_activation_cache("float32")._slots

    fills = to_unit(patches.fills[[0, 0, 1]]).requires_grad_()
    patches = Patches(patches.boxes[[0, 0, 1]], fills)
    canvases = [canvases[0]] * 3
    engine_logits = create_scorer(victim, policy=policy).score(canvases, patches).logits
    eager_logits = victim.logits(paint_canvases(canvases, patches))
    (actual,) = torch.autograd.grad(engine_logits[:, 3].sum(), fills)
    (expected,) = torch.autograd.grad(eager_logits[:, 3].sum(), fills)
    # A ReLU input near 0 may round to either side.
    assert (actual - expected).norm() <= 0.02 * expected.norm()


def test_a_repeated_candidate_takes_no_forward_pass(candidates):
    canvases, patches = candidates
    victim = create_victim(MixedLayerNetwork(), "incremental")
    create_scorer(victim).score(canvases[2:], patches[2:])
    assert create_scorer(victim).score(canvases, patches[[0, 1, 0, 4, 1, 5]]).passes.sum() == 2
    assert_matches_eager(victim, canvases, patches[[0, 1, 0, 0, 1, 1]])


def test_new_weights_invalidate_the_backends(candidates):
    model = MixedLayerNetwork()
    victim = create_victim(model, "incremental")
    create_scorer(victim).score(*candidates)
    model.load_state_dict(MixedLayerNetwork().state_dict())
    assert_matches_eager(victim, *candidates)


def test_a_hook_that_is_added_later_sees_every_image(candidates):
    model = MixedLayerNetwork()
    victim = create_victim(model, "incremental")
    create_scorer(victim).score(*candidates)
    batch_sizes = []
    model.stem.register_forward_hook(lambda module, inputs, output: batch_sizes.append(len(output)))
    create_scorer(victim).score(*candidates)
    assert sum(batch_sizes) == 6


def test_a_victim_that_has_been_scored_can_be_pickled(candidates):
    victim = create_victim(MixedLayerNetwork(), "incremental")
    create_scorer(victim).score(*candidates)
    assert_matches_eager(pickle.loads(pickle.dumps(victim)), *candidates)


@pytest.mark.filterwarnings("ignore::patch_env.scoring.backends.BackendWarning")
@pytest.mark.parametrize("model_type", [Branching, DiffersWhenTraced])
def test_a_model_whose_trace_fails_or_differs_gets_no_engine(candidates, model_type):
    policy = replace(POLICIES["incremental"], min_local_fraction=0.5)
    canvases, patches = candidates
    victim = create_victim(model_type(), "incremental")
    assert_matches_eager(victim, canvases, patches, policy)
    assert get_backends(victim, canvases[0], policy).get_activation_cache("float32").engine is None


def test_an_engine_with_other_scores_is_reported(candidates):
    with pytest.warns(RuntimeWarning, match="the incremental engine .* scores differ"):
        assert_matches_eager(create_victim(DiffersWhenTraced(), "incremental"), *candidates)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_scoring_changes_neither_the_users_model_nor_the_seed(candidates, dtype):
    model = initialise_batch_norms(MixedLayerNetwork()).to(dtype).train()
    weights_before = {name: value.clone() for name, value in model.state_dict().items()}
    rng_state_before = torch.get_rng_state()
    assert_matches_eager(create_victim(model, "incremental"), *candidates)
    torch.testing.assert_close(model.state_dict(), weights_before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert all(weight.requires_grad for weight in model.parameters())
    assert torch.equal(torch.get_rng_state(), rng_state_before)
