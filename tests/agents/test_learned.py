"""The `learned` strategy: its layouts, its posterior, its phases and its shipped priors."""

import itertools

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from skimage import data
from stored_victims import THOUSAND
from tiny import SIDE, RedRegionClassifier, create_dark_image

from patch_env import Victim, attack, attack_batch
from patch_env.agents.strategies.learned import prior_requests
from patch_env.agents.strategies.learned.encoding import EncodedLayouts, encode_layouts
from patch_env.agents.strategies.learned.layouts import (
    compute_image_key,
    compute_visible_fractions,
    concatenate_layouts,
    mutate_layouts,
)
from patch_env.agents.strategies.learned.learned import Learned
from patch_env.agents.strategies.learned.loading import SHIPPED_PRIORS, load_prior, open_prior
from patch_env.agents.strategies.learned.prior import Prior
from patch_env.agents.strategies.learned.prior_requests import EncodingRequest, PredictionRequest
from patch_env.agents.strategies.learned.process import Hyperparameters
from patch_env.agents.strategies.learned.surrogate import create_surrogate_model
from patch_env.boxes import compute_coverage
from patch_env.episodes.requests import Request, run_steps
from patch_env.objective import Goal
from patch_env.patches import Canvas, paint_canvases
from patch_env.victims.network import hash_architecture
from patch_env.victims.zoo import load_model


def capture_search(victim, target, **arguments):
    """Return the search that `learned` gets in an attack of one query."""
    searches = []

    class Capturing(Learned):
        def propose(self, search):
            searches.append(search)
            yield search.random(1)

    attack(create_dark_image(), victim, target, agent=Capturing, budget=1, **arguments)
    return searches[0]


@pytest.fixture(scope="module")
def space(textures):
    return capture_search(
        RedRegionClassifier(), 1, dictionary=textures, preset="TPA_N4_10%"
    ).texture_space


def sample_layouts(space, seed, max_patches=4):
    """Return 12 layouts after five rounds of edits, and the same after a sixth."""
    rng = np.random.default_rng(seed)
    children = rng.integers(space.sizes, size=(12, 1, 5))
    for _ in range(6):
        parents = children
        children = mutate_layouts(parents, parents[:, -1], space, max_patches, rng)
    return parents, children


@settings(derandomize=True, deadline=None, max_examples=30)
@given(seed=st.integers(0, 999), max_patches=st.integers(1, 5))
def test_an_edit_changes_one_patch_and_stays_within_the_space(space, seed, max_patches):
    parents, children = sample_layouts(space, seed, max_patches)
    assert children.shape[1] <= max_patches
    assert (children >= 0).all()
    assert (children < space.sizes).all()
    for parent, child in zip(parents.tolist(), children.tolist(), strict=True):
        parent_patches = set(map(tuple, parent))
        child_patches = set(map(tuple, child))
        assert len(parent_patches - child_patches) <= 1
        assert len(child_patches - parent_patches) <= 1


@settings(derandomize=True, deadline=None, max_examples=30)
@given(seed=st.integers(0, 999))
def test_visible_fractions_match_the_painted_pixels(space, seed):
    _, layouts = sample_layouts(space, seed)
    boxes = space.decode(layouts, np.tile(Goal(0, 1), (len(layouts), 1))).boxes
    for slot, fractions in enumerate(compute_visible_fractions(layouts, space.side).T):
        patch_mask = compute_coverage(boxes[:, [slot]], SIDE, SIDE)
        later_mask = compute_coverage(boxes[:, slot + 1 :], SIDE, SIDE)
        assert fractions == pytest.approx((patch_mask & ~later_mask).sum((1, 2)) / space.side**2)


def test_layouts_have_equal_keys_exactly_if_they_paint_the_same_image(space):
    patches = np.array([[0, 0, 0, 0, 0], [0, 0, 1, 0, 0], [3, 3, 2, 0, 0], [30, 30, 3, 0, 0]])
    layouts = patches[list(itertools.product(range(4), repeat=3))]
    decoded = space.decode(layouts, np.tile(Goal(0, 1), (len(layouts), 1)))
    canvas = Canvas(torch.zeros(3, SIDE, SIDE, dtype=torch.uint8))
    images = [image.numpy().tobytes() for image in paint_canvases([canvas] * len(layouts), decoded)]
    keys = [compute_image_key(layout, space.side) for layout in layouts]
    assert list(map(keys.index, keys)) == list(map(images.index, images))


def test_a_queried_image_is_not_selected_again_with_a_hidden_patch():
    search = capture_search(RedRegionClassifier(), None)
    model = run_steps(create_surrogate_model(search, "untargeted"))
    queried = [0, 0, 0, 0, 0]
    model.observe(np.array([queried]), -0.001)
    layouts = np.array([[[0, 0, 1, 0, 0], queried], [[9, 9, 1, 0, 0], queried]])
    prediction = run_steps(model.predict(layouts))
    candidate = model.select_candidate(layouts, prediction, np.arange(2))
    assert candidate.layout.tolist() == layouts[1].tolist()


@torch.no_grad()
def test_the_posterior_agrees_with_the_likelihood(space):
    """The last margin's conditional density is the ratio of two joint densities."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        prior = Prior(4).eval()
    _, layouts = sample_layouts(space, 0)
    feature_maps = prior.encode_images(torch.zeros(1, 3, 64, 64))
    margins = torch.linspace(-9, -2, 12)[None]
    joint = prior(feature_maps, encode_layouts(layouts, space))
    marginal = prior(feature_maps, encode_layouts(layouts[:-1], space))
    joint_log_density = -12 * joint.compute_negative_log_likelihood(margins)
    marginal_log_density = -11 * marginal.compute_negative_log_likelihood(margins[:, :-1])

    mean, scale = joint.compute_posterior(margins[:, :-1], torch.ones(1, 11, dtype=torch.bool))
    degrees_of_freedom = joint.hyperparameters.degrees_of_freedom + 11
    log_density = stats.t.logpdf(-2, degrees_of_freedom, mean[0, -1], scale[0, -1])
    assert log_density == pytest.approx((joint_log_density - marginal_log_density).item(), abs=0.03)


def create_prediction_request(space, seed, observed_count, max_patches):
    prior, _ = load_prior("targeted")
    rng = np.random.default_rng(seed)
    image = torch.from_numpy(rng.integers(256, size=(3, SIDE, SIDE), dtype=np.uint8))
    parents, candidates = sample_layouts(space, seed, max_patches)
    margins = rng.normal(-5, 2, observed_count)
    feature_maps = EncodingRequest(prior, image).execute()
    observed = parents[:observed_count]
    return PredictionRequest(prior, space, True, feature_maps, observed, margins, candidates)


@pytest.mark.parametrize("observed_count", [0, 3, 12])
@torch.no_grad()
def test_a_prediction_matches_the_posterior_from_the_full_kernel(space, observed_count):
    request = create_prediction_request(space, 0, observed_count, max_patches=4)
    encoded = encode_layouts(concatenate_layouts(request.observed, request.candidates), space)
    dense_fractions = encoded.to_dense(encoded.visible_fractions)
    full = EncodedLayouts.from_dense(
        encoded.patches.double(), dense_fractions.double(), encoded.dimensions.double()
    )
    margins = torch.from_numpy(request.margins[None])
    process = request.prior(request.feature_maps[None], full)
    mean, std = process.compute_posterior(margins, torch.ones_like(margins, dtype=torch.bool))
    prediction = request.execute()
    assert prediction.mean == pytest.approx(mean[0, observed_count:], abs=1e-5)
    assert prediction.std == pytest.approx(std[0, observed_count:], abs=1e-5)


@pytest.mark.parametrize("max_covariance_size", [2**17, 700])
def test_a_prediction_is_identical_in_any_batch(space, monkeypatch, max_covariance_size):
    monkeypatch.setattr(prior_requests, "MAX_COVARIANCE_SIZE", max_covariance_size)
    sizes = [(0, 1), (12, 4), (1, 2), (7, 1), (5, 3)]
    requests = [create_prediction_request(space, seed, *size) for seed, size in enumerate(sizes)]
    predictions = PredictionRequest.execute_batch(requests)
    for request, prediction in zip(requests, predictions, strict=True):
        np.testing.assert_equal(vars(prediction), vars(request.execute()))


def test_a_prediction_is_identical_on_any_number_of_threads(space):
    original_thread_count = torch.get_num_threads()
    predictions = []
    try:
        for thread_count in (1, 2):
            torch.set_num_threads(thread_count)
            predictions.append(vars(create_prediction_request(space, 0, 12, 4).execute()))
    finally:
        torch.set_num_threads(original_thread_count)
    np.testing.assert_equal(*predictions)


def test_the_prior_runs_once_for_each_batch_of_queries(monkeypatch):
    batch_sizes = []
    forward = Prior.forward

    def record_batch_size(prior, feature_maps, *arguments):
        batch_sizes.append(len(feature_maps))
        return forward(prior, feature_maps, *arguments)

    monkeypatch.setattr(Prior, "forward", record_batch_size)
    images = 0.04 * torch.rand(5, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    queries = attack_batch(images, RedRegionClassifier(4), budget=6).queries
    assert batch_sizes == [(queries > step).sum() for step in range(queries.max())]


def test_the_prior_keeps_its_stored_keys_and_parameter_order():
    """Stored priors use these keys, and checkpoints hold the optimiser's state in this order."""
    encoder_layers = [f"eyes.{block}.{layer}" for block in range(4) for layer in range(2)]
    layers = [*encoder_layers, "reading.1", "places.0", "places.2"]
    layer_keys = [f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")]
    prior = Prior(4)
    state = prior.state_dict(keep_vars=True)
    assert list(state) == ["textures", "phases", "pairs", "clean", "logs", *layer_keys]
    assert list(map(id, state.values())) == list(map(id, prior.parameters()))


def test_the_prior_keeps_the_stored_order_of_its_hyperparameters():
    expected = """
        clean_margin_std gain_scale_variance position_variance smooth_position_variance
        texture_variance position_texture_variance alignment_variance noise_variance
        position_length_scale smooth_position_length_scale position_texture_length_scale
        alignment_length_scale pair_length_scale visibility_exponent saturation_exponent
        degrees_of_freedom mean_gain
    """
    assert list(Hyperparameters._fields) == expected.split()


def test_more_effort_gives_a_smaller_area_for_more_queries(textures):
    def measure_queries_and_area(effort):
        arguments = {"agent": f"learned,effort={effort}", "preset": "TPA_N6_4%"}
        results = [
            attack(
                create_dark_image(seed), RedRegionClassifier(3), 1, dictionary=textures, **arguments
            )
            for seed in range(3)
        ]
        assert all(result.success for result in results)
        return np.mean([(result.queries, result.area) for result in results], axis=0)

    low_effort_queries, low_effort_area = measure_queries_and_area(2)
    high_effort_queries, high_effort_area = measure_queries_and_area(40)
    assert low_effort_queries < high_effort_queries
    assert high_effort_area < low_effort_area


def test_only_a_targeted_attack_continues_after_a_success(textures):
    arguments = {"dictionary": textures, "agent": "learned", "preset": "TPA_N6_4%"}
    untargeted = attack(create_dark_image(), RedRegionClassifier(4), **arguments)
    assert untargeted.queries == untargeted.first_success

    targeted = attack(create_dark_image(), RedRegionClassifier(4), 1, **arguments)
    assert targeted.queries > targeted.first_success
    assert len(targeted.patches) > 1
    area_without_overlap = len(targeted.patches) * (9 / SIDE) ** 2
    assert targeted.area < 0.95 * area_without_overlap


@pytest.mark.parametrize("name", SHIPPED_PRIORS.values())
def test_a_shipped_prior_is_small_and_loads_every_weight(name):
    directory = open_prior(name)
    assert sum(path.stat().st_size for path in directory.path.glob("policy.*")) < 1e6
    prior, _ = load_prior(name)
    expected = safetensors.torch.load_file(directory.weights_path)
    torch.testing.assert_close(
        dict(prior.state_dict()), expected, rtol=0, atol=0, check_dtype=False
    )


@pytest.mark.parametrize("victim_name", ["resnet50", "timm:vit_small_patch16_224"])
def test_the_shipped_priors_were_not_trained_on_the_benchmark_victims(victim_name):
    architecture = hash_architecture(load_model(victim_name, pretrained=False).module)
    for name in SHIPPED_PRIORS.values():
        assert architecture not in open_prior(name).get_provenance()["training_victims"].values()


def measure_texture_effect(search):
    """Return the range of the prior mean over four textures at one position."""
    layouts = np.zeros((4, 1, 5), np.int64)
    layouts[:, 0, search.space.fields.texture.start] = range(4)
    model = run_steps(create_surrogate_model(search, SHIPPED_PRIORS[search.targeted]))
    return np.ptp(run_steps(model.predict(layouts)).mean)


@pytest.mark.parametrize("target", [None, 45])
def test_a_shipped_prior_distinguishes_the_default_textures(target):
    assert measure_texture_effect(capture_search(THOUSAND, target)) > 0.01


def test_a_shipped_prior_does_not_distinguish_other_textures(textures):
    assert (
        measure_texture_effect(capture_search(RedRegionClassifier(), 1, dictionary=textures)) < 1e-5
    )


def get_first_layout(proposals):
    proposal = next(proposals)
    while isinstance(proposal, Request):
        proposal = proposals.send(proposal.execute())
    return proposal


@pytest.fixture(scope="module")
def resnet18():
    return Victim("timm:resnet18.a1_in1k", incremental=False)


@pytest.fixture(scope="module")
def sample_images():
    left_view, _, _ = data.stereo_motorcycle()
    images = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    return [*images, left_view, data.immunohistochemistry()]


@pytest.mark.download
@pytest.mark.parametrize(("targeted", "min_mean_margin"), [(False, 0), (True, -5.78)])
def test_the_first_queries_of_a_shipped_prior_are_strong(
    resnet18, sample_images, targeted, min_mean_margin
):
    """The means are 0.31 untargeted and -5.63 targeted.

    Without the texture embeddings they are -0.71 and -5.88. Untrained, about -0.4 and -6.8.
    """
    margins = []

    class FirstQueries(Learned):
        """Restarts for each query, so that only the prior chooses it."""

        def propose(self, search):
            layouts = [get_first_layout(Learned.propose(self, search)) for _ in range(search.left)]
            scores = yield np.concatenate(layouts)
            margins.extend(scores.margin)

    for index, image in enumerate(sample_images):
        target = 37 + 163 * index if targeted else None
        attack(image, resnet18, target, agent=FirstQueries, budget=10, seed=index)
    assert np.mean(margins) > min_mean_margin


@pytest.mark.download
def test_the_default_agent_fools_a_real_model_in_a_few_queries(resnet18, sample_images):
    results = [attack(image, resnet18, budget=30) for image in sample_images]
    assert all(result.success for result in results)
    assert np.mean([result.queries for result in results]) < 6
