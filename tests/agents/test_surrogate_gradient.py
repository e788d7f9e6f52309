"""`surrogate_gradient`, on tiny victims and surrogate models."""

import numpy as np
import pytest
import torch
from tiny import SIDE, create_dark_image
from torch import nn

from patch_env import InputError, Victim, attack, attack_batch, run_benchmark

CLASS_NAMES = ["cat", "dog", "eel"]


class BlueDetector(nn.Module):
    """Predicts class 0 until blue exceeds red by `threshold` on average, and then class 1.

    The test textures are gray, so only a change of their pixels succeeds. `width` changes the
    architecture, and not the outputs.
    """

    def __init__(self, width, threshold=0.04, sign=1, class_count=3, blue_class=1):
        super().__init__()
        self.convolution = nn.Conv2d(3, width, 1, bias=False)
        self.convolution.weight.data[:] = sign * torch.tensor([-1.0, 0, 1])[:, None, None]
        self.head = nn.Linear(width, class_count)
        self.head.weight.data[:] = 100 / width * (torch.arange(class_count) == blue_class)[:, None]
        self.head.bias.data.fill_(-20)
        self.head.bias.data[[0, blue_class]] = torch.tensor([100.0 * threshold, 0])

    def forward(self, images):
        return self.head(self.convolution(images).mean((2, 3)))


def create_victim(model, **arguments):
    return Victim(model, size=SIDE, crop=1, backend="eager", **arguments)


ALIGNED = create_victim(BlueDetector(2))
REVERSED = create_victim(BlueDetector(3, sign=-1))
CONSTANT = create_victim(BlueDetector(4, sign=0))
SAME_ARCHITECTURE = create_victim(BlueDetector(1))
IMAGENET_MODEL = create_victim(BlueDetector(5, class_count=1000, blue_class=207))


def format_agent(*surrogates, effort=2):
    names = "+".join(f"{__name__}:{name}" for name in surrogates)
    return f"surrogate_gradient,effort={effort},surrogates={names}"


@pytest.fixture
def settings(textures):
    victim = create_victim(BlueDetector(1))
    return {"victim": victim, "preset": "Pixel_20", "dictionary": textures, "budget": 40}


@pytest.mark.parametrize("target", [None, 1])
def test_gradients_reach_a_success_that_no_texture_gives(settings, target):
    image = create_dark_image()
    assert not attack(image, target=target, agent="refine", **settings).success
    result = attack(image, target=target, agent=format_agent("ALIGNED"), **settings)
    assert result.success
    assert result.gradient_calls == 0
    assert not result.white_box
    assert result.record()["surrogates"] == [f"{__name__}:ALIGNED"]


def test_a_step_that_the_victim_rejects_is_reversed(settings):
    aligned, reversed_ = (
        attack(create_dark_image(), target=1, agent=format_agent(name), **settings)
        for name in ("ALIGNED", "REVERSED")
    )
    assert reversed_.success
    assert reversed_.queries - 2 == 2 * (aligned.queries - 2)


def test_queries_go_to_the_model_whose_gradients_gain(settings):
    alone = attack(create_dark_image(), target=1, agent=format_agent("ALIGNED"), **settings)
    agent = format_agent("CONSTANT", "ALIGNED")
    extra_queries = [
        attack(create_dark_image(), target=1, agent=agent, seed=seed, **settings).queries
        - alone.queries
        for seed in range(4)
    ]
    # Drawn uniformly, the constant model would double the queries.
    assert np.mean(extra_queries) < alone.queries / 2


def test_with_labels_alone_it_follows_the_surrogate_model(settings):
    agent = format_agent("ALIGNED")
    assert attack(create_dark_image(), target=1, agent=agent, feedback="label", **settings).success


def test_the_victim_gets_no_image_that_needs_a_gradient(settings):
    model = BlueDetector(1)

    def compute_scores(images):
        assert not images.requires_grad
        return model(images).detach()

    settings["victim"] = compute_scores
    assert attack(create_dark_image(), target=1, agent=format_agent("ALIGNED"), **settings).success


def test_a_batch_gives_each_image_its_own_result(settings):
    images = torch.stack([torch.from_numpy(create_dark_image(seed)) for seed in range(2)])
    settings["agent"] = format_agent("CONSTANT", "ALIGNED")
    with torch.inference_mode():
        batch = attack_batch(images.permute(0, 3, 1, 2), targets=1, **settings)
    for image, result in zip(images, batch.results, strict=True):
        expected = attack(image.numpy(), target=1, **settings)
        assert result.queries == expected.queries
        assert result.patches == expected.patches


def test_a_run_records_its_surrogate_models_without_the_victims_architecture(settings, task_list):
    agent = format_agent("SAME_ARCHITECTURE", "ALIGNED")
    arguments = {"agent": agent, "limit": 1, **settings}
    (run,) = run_benchmark(task_list, task_list.parent / "run", **arguments)
    assert list(run.settings.surrogates) == [f"{__name__}:ALIGNED"]
    assert run.records[0].surrogates == [f"{__name__}:ALIGNED"]
    assert run_benchmark(task_list, run.directory, **arguments)[0].records == run.records
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(globals(), "ALIGNED", create_victim(BlueDetector(2, threshold=0.5)))
        with pytest.raises(InputError, match=r"stored surrogates\..*weights_sha256"):
            run_benchmark(task_list, run.directory, **arguments)


def test_a_victim_with_other_classes_needs_a_class_map_only_for_a_target():
    image = create_dark_image()
    settings = {"preset": "Pixel_20", "agent": format_agent("IMAGENET_MODEL"), "budget": 60}
    settings["victim"] = create_victim(BlueDetector(1, threshold=0.07), classes=CLASS_NAMES)
    with pytest.raises(InputError, match=r"surrogate models have other classes .* class_map"):
        attack(image, target="dog", **settings)
    targeted = attack(image, target="dog", class_map={"dog": 207}, **settings)
    untargeted = attack(image, **settings)
    for result in (targeted, untargeted):
        assert result.success
        assert result.queries > 2


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (format_agent("SAME_ARCHITECTURE"), "must include a model of another architecture"),
        (format_agent("ALIGNED", "IMAGENET_MODEL"), "must all have the same classes"),
        ("surrogate_gradient,surrogates=3", "surrogates must be names of models"),
        ("surrogate_gradient,surrogates=torch:flatten", "must be a torch module"),
    ],
)
def test_invalid_surrogate_models_raise(settings, agent, message):
    with pytest.raises(InputError, match=message):
        attack(create_dark_image(), agent=agent, **settings)
