"""What every strategy must do, and what is specific to each but `learned`."""

import functools
from contextlib import suppress

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import SIDE, CountingClassifier, RedRegionClassifier, create_dark_image

from patch_env import InputError, Strategy, attack
from patch_env.agents.catalogue import AGENTS, resolve_agent
from patch_env.agents.presets import find_preset
from patch_env.agents.strategies.guided.guided import Guided
from patch_env.agents.strategies.guided.saliency import CropSaliency
from patch_env.agents.strategies.patch_rs import compute_square_side
from patch_env.spaces.texture import TextureSpace

GENERAL_AGENTS = ["reinforce", "hastings", "cmaes", "ppo", "a2c", "dqn", "sac", "td3"]
GENERAL_AGENTS += ["recurrent_ppo", "maskable_ppo"]
AGENTS_BY_PRESET = {
    "MPA_Gray": ["shrink", "random", *GENERAL_AGENTS],
    "MPA_RGB": ["shrink", "random", *GENERAL_AGENTS],
    "TPA_N3_4%": ["learned", "guided", "random", "center", *GENERAL_AGENTS],
    "Pixel_20": ["refine", "surrogate_gradient", "patch_rs", "random"],
}
TEXTURE_AGENTS = AGENTS_BY_PRESET["TPA_N3_4%"]
AGENT_PRESET_PAIRS = [
    (agent, preset) for preset, agents in AGENTS_BY_PRESET.items() for agent in agents
]


@pytest.fixture(scope="module")
def run_attack(textures):
    def run_attack(preset="TPA_N3_4%", victim=None, **settings):
        agent = str(settings.get("agent"))
        if agent == "surrogate_gradient":
            settings["agent"] = f"{agent},surrogates=tiny:SURROGATE"
        if preset.startswith("TPA") or agent.startswith(("refine", "surrogate_gradient")):
            settings["dictionary"] = textures
        return attack(
            create_dark_image(), victim or RedRegionClassifier(), preset=preset, **settings
        )

    return run_attack


@pytest.mark.parametrize("preset", AGENTS_BY_PRESET)
def test_the_table_lists_every_compatible_agent(preset):
    for agent in AGENTS.keys() - {"policy", *AGENTS_BY_PRESET[preset]}:
        with pytest.raises(InputError, match="does not suit"):
            resolve_agent(agent, find_preset(preset, False))


@pytest.mark.parametrize("budget", [1, 7, 130])
@pytest.mark.parametrize(("agent", "preset"), AGENT_PRESET_PAIRS)
def test_a_failure_spends_exactly_the_budget_and_reports_the_reward_of_its_image(
    run_attack, agent, preset, budget
):
    model = CountingClassifier(confidence=50)
    torch_state = torch.get_rng_state()
    _, numpy_keys, numpy_position, *_ = np.random.get_state()
    # Both goals are covered, without running each budget twice.
    target = None if budget == 7 else 1
    result = run_attack(preset, model, agent=agent, target=target, budget=budget)
    assert result.status == "failure"
    assert result.first_success is None
    assert result.queries == budget
    assert result.history[-1].queries == budget
    assert (
        model.image_count == budget + 4
    )  # With two probes, the clean prediction and the final check.

    assert torch.equal(torch.get_rng_state(), torch_state)
    _, final_keys, final_position, *_ = np.random.get_state()
    assert np.array_equal(final_keys, numpy_keys)
    assert final_position == numpy_position

    pixels = torch.tensor(np.array(result.image)).permute(2, 0, 1)[None] / 255
    (log_probabilities,) = RedRegionClassifier(50)(pixels).log_softmax(1)
    log_score = log_probabilities[1:].logsumexp(0) if target is None else log_probabilities[target]
    area_penalty = result.area * SIDE**2 / 400**2 if preset.startswith("MPA") else 0
    assert result.reward == pytest.approx(log_score.item() - area_penalty, abs=1e-4)


@pytest.mark.parametrize(
    ("agent", "preset", "feedback"),
    [
        *((agent, "TPA_N3_4%", "scores") for agent in ("learned", "guided", "reinforce", "cmaes")),
        ("learned", "TPA_N3_4%", "label"),
        ("shrink", "MPA_RGB", "scores"),
        ("hastings", "MPA_RGB", "scores"),
        ("refine,effort=8", "Pixel_20", "scores"),
        ("surrogate_gradient", "Pixel_20", "scores"),
        ("patch_rs", "Pixel_20", "scores"),
        ("devopatch", "DevoPatch", "label"),
    ],
)
def test_a_random_victims_confirmations_never_exceed_the_budget(
    run_attack, agent, preset, feedback
):
    """Chance successes are scored again, so a batch can cost more queries than it has rows."""
    generator = torch.Generator().manual_seed(0)

    def compute_logits(images):
        """Class 0, except that a patched image gets class 1 in one of four calls."""
        is_patched = images.amax((1, 2, 3)) > 0.05
        noise = torch.rand(len(images), generator=generator)
        score = noise - torch.where(is_patched, 0.75, 2)
        return torch.stack([torch.zeros_like(score), score, score - 9], 1)

    result = run_attack(preset, compute_logits, agent=agent, feedback=feedback, budget=61)
    assert result.queries <= 61
    assert result.success or result.queries == 61


@pytest.fixture(scope="module")
def measure_median_reward(run_attack):
    @functools.cache
    def measure_median_reward(agent):
        # Bayesian optimisation is slow per query, and needs fewer queries.
        budget = 150 if agent in ("learned", "guided") else 600
        settings = {"target": 1, "agent": agent, "budget": budget}
        results = [
            run_attack("TPA_N1_4%", RedRegionClassifier(50), seed=n, **settings) for n in range(3)
        ]
        return np.median([result.reward for result in results])

    return measure_median_reward


@pytest.mark.parametrize(
    "agent", [agent for agent in TEXTURE_AGENTS if agent not in ("random", "center", "hastings")]
)
def test_each_learning_agent_beats_random_search(measure_median_reward, agent):
    assert measure_median_reward(agent) > measure_median_reward("random")


def test_pixel_strategies_beat_random_search(run_attack):
    rewards = {
        agent: run_attack(
            "Pixel_20", RedRegionClassifier(50), target=1, agent=agent, budget=600
        ).reward
        for agent in AGENTS_BY_PRESET["Pixel_20"]
    }
    assert rewards["patch_rs"] > rewards["random"] + 1
    assert rewards["refine"] > rewards["random"] + 1


def test_a_pixel_attack_needs_no_dictionary_for_a_users_own_classes(run_attack):
    result = run_attack("Pixel_20", target=1)
    assert result.success
    assert result.dictionary is None


def test_the_default_monochrome_strategy_needs_less_area_than_the_papers(run_attack):
    default_result = run_attack("MPA_RGB", budget=1500)
    reinforce_result = run_attack("MPA_RGB", agent="reinforce", budget=1500)
    assert default_result.success
    assert default_result.queries <= 1000
    assert default_result.area < reinforce_result.area


@pytest.mark.parametrize(
    ("patch_side", "initial_fraction", "budget", "first_single_pixel_step"),
    [(20, 0.4, 10_000, 2001), (40, 0.1, 50_000, 10_005)],
)
def test_patch_rs_has_the_published_schedule(
    patch_side, initial_fraction, budget, first_single_pixel_step
):
    sides = [
        compute_square_side(step, patch_side, initial_fraction, budget) for step in range(budget)
    ]
    assert list(dict.fromkeys(sides)) == [12, 8, 6, 4, 3, 2, 1]
    assert sides.index(1) == first_single_pixel_step


@pytest.mark.parametrize("preset", ["TPA_N1_4%", "MPA_Gray", "MPA_RGB"])
def test_hastings_reaches_higher_scores_on_a_steeper_density(run_attack, preset):
    def measure_late_target_logit(logit_scale):
        model = RedRegionClassifier(50)
        target_logits = []

        def compute_logits(images):
            logits = model(images)
            target_logits.append(logits[0, 1].item())
            return logit_scale * logits

        run_attack(preset, compute_logits, target=1, agent="hastings", budget=900)
        return np.mean(target_logits[600:])

    assert measure_late_target_logit(100) > measure_late_target_logit(0.01) + 1


def test_hastings_spends_its_whole_budget_as_in_the_paper(run_attack):
    result = run_attack("MPA_Gray", RedRegionClassifier(0.7), agent="hastings", budget=1200)
    assert result.success
    assert result.queries == 1200


@pytest.mark.parametrize("agent", TEXTURE_AGENTS)
def test_the_seed_determines_the_result(run_attack, agent):
    first, repeat, other = (run_attack(agent=agent, budget=90, seed=seed) for seed in (1, 1, 2))
    assert repeat.patches == first.patches
    assert other.patches != first.patches


def test_a_texture_attack_commits_patches_and_stops_at_its_first_success(run_attack, textures):
    result = run_attack("TPA_N6_4%", RedRegionClassifier(6), target=1, agent="reinforce")
    assert result.success
    assert result.prediction == 1
    assert len(result.patches) > 1
    assert result.history[-2].queries < result.first_success <= result.queries

    expected_image = create_dark_image()
    is_covered = np.zeros((SIDE, SIDE), bool)
    for patch in result.patches:
        top, left, height, width = patch["box"]
        row, column = patch["crop"]
        texture = np.array(Image.open(textures / "{texture_class}/{texture}.png".format(**patch)))
        box = np.s_[top : top + height, left : left + width]
        expected_image[box] = texture[row : row + height, column : column + width]
        is_covered[box] = True
    assert np.array_equal(result.image, expected_image)
    assert result.area == is_covered.mean()


def test_a_patch_that_lowers_the_score_is_not_committed(run_attack):
    model = RedRegionClassifier()
    signs = torch.tensor([1, -1, 0])
    result = run_attack(victim=lambda images: model(images) * signs, target=1, budget=300)
    assert result.status == "failure"
    assert result.queries == 300
    assert len(result.patches) <= 1


def test_a_monochrome_attack_reduces_its_area_after_a_success(run_attack):
    short_result = run_attack("MPA_RGB", agent="reinforce", budget=100)
    long_result = run_attack("MPA_RGB", agent="reinforce", budget=3000)
    assert short_result.success
    assert long_result.first_success == short_result.first_success
    assert long_result.area < short_result.area


def test_guided_never_repeats_a_query(run_attack):
    model = RedRegionClassifier(50)
    unique_images = set()

    def record_images(module, inputs):
        (images,) = inputs
        unique_images.update(image.numpy().tobytes() for image in images)

    model.register_forward_pre_hook(record_images)
    run_attack("TPA_N1_4%", model, target=1, agent="guided", budget=400)
    assert len(unique_images) == 401  # With the clean image.


@pytest.mark.parametrize(
    ("settings", "expected_batch_sizes"),
    [
        ({"agent": "guided"}, [1, 1, 2, 4, 4]),
        ({"agent": "guided", "target": 1}, [4, 4, 4]),
        ({"agent": "guided,batch=3"}, [3, 3, 3, 3]),
        ({"agent": "guided,ramp=false"}, [4, 4, 4]),
    ],
)
def test_guided_ramps_its_batch_size_by_default_only_if_untargeted(
    run_attack, settings, expected_batch_sizes
):
    result = run_attack("TPA_N1_4%", RedRegionClassifier(50), budget=12, **settings)
    query_counts = [entry.queries for entry in result.history]
    assert np.diff(query_counts, prepend=0).tolist() == expected_batch_sizes


def test_guided_adds_a_whole_patch_if_a_partial_one_does_not_help(run_attack):
    def compute_logits(images):
        """One patch of 81 pixels almost succeeds. More pixels score 0, until there are 150."""
        is_bright = (images > 0.05).any(1)
        pixel_count = is_bright.sum((1, 2))
        is_in_lower_half = is_bright[:, 24:].sum((1, 2)) > 40
        score = 2.9 * (is_in_lower_half & (pixel_count <= 81)) + 4 * (pixel_count > 150)
        return torch.stack([torch.full_like(score, 3), score, torch.zeros_like(score)], 1)

    result = run_attack("TPA_N6_4%", compute_logits, agent="guided,effort=16", budget=200)
    assert result.success
    assert len(result.patches) == 2


def test_guided_tracks_the_committed_patch_and_not_the_one_with_the_best_margin(run_attack):
    def compute_logits(images):
        """The top half raises one class, and so the margin; the rest raises 50, and the reward."""
        top_mean = images[:, :, :24].mean((1, 2, 3))
        bottom_mean = images[:, :, 24:].mean((1, 2, 3))
        label_logits = torch.full_like(top_mean, 30)
        return torch.stack([label_logits, 30 * top_mean, *[20 * bottom_mean] * 50], 1)

    agent = Guided(effort=32)
    result = run_attack("TPA_N2_4%", compute_logits, agent=agent, budget=80)
    (committed_action,) = agent._committed_actions
    assert committed_action[:2].tolist() == result.patches[0]["box"][:2]


def test_saliency_increases_with_saturation_and_contrast():
    textures = torch.full((2, 3, 40, 40), 128, dtype=torch.uint8)
    textures[0, 0, 20:, :20] = 255
    textures[1, :, :20:2, 20:] = 0
    crops = np.array([[0, 0, 20], [0, 20, 0], [1, 0, 20]])
    gray, red, striped = CropSaliency(textures, 20).lookup(crops)
    assert gray < 0
    assert red > 0
    assert striped > 0


@pytest.mark.parametrize(
    ("settings", "expected_status"),
    [
        ({}, "already_wrong"),
        ({"target": 1}, "already_wrong"),
        ({"target": 0, "attack_wrong": True}, "already_wrong"),
        ({"target": 1, "attack_wrong": True}, "success"),
    ],
)
def test_a_misclassified_image_is_attacked_only_on_request(run_attack, settings, expected_status):
    assert run_attack(label=2, **settings).status == expected_status


def test_tensorboard_logs_the_history(run_attack, tmp_path):
    result = run_attack(
        victim=RedRegionClassifier(50), agent="reinforce", budget=200, logdir=tmp_path
    )
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("reward/best")
    assert [event.step for event in events] == [entry.queries for entry in result.history]
    assert events[-1].value == pytest.approx(result.reward)


class TopLeftStrategy(Strategy):
    spaces = (TextureSpace,)

    def ask(self):
        return np.zeros((3, 5), int)


@pytest.mark.parametrize(
    "agent", [TopLeftStrategy(), f"{__name__}:TopLeftStrategy"], ids=["object", "name"]
)
def test_a_users_strategy_runs(run_attack, agent):
    result = run_attack("TPA_N1_4%", agent=agent, budget=10)
    assert result.queries == 10
    assert result.patches[0]["box"] == [0, 0, 9, 9]


def test_an_incompatible_strategy_raises_with_the_compatible_ones(run_attack):
    with pytest.raises(InputError, match=r"does not suit MPA_RGB\. These do: .*reinforce"):
        run_attack("MPA_RGB", agent=TopLeftStrategy())


def test_presets_have_the_papers_names():
    assert find_preset("TPA_N4_3.5", True) == find_preset("TPA_N4_3.5%", True)
    assert find_preset(None, False).name == "TPA_N8_2%"
    assert find_preset(None, True).name == "TPA_N10_4%"
    with pytest.raises(InputError, match="preset must be"):
        find_preset("TPA", False)


def test_an_env_id_is_a_preset(run_attack):
    assert len(run_attack("MonochromePatch-v0,patches=5", budget=3).patches) == 5
    with pytest.raises(InputError, match=r"argument of MonochromePatch-v0 .*'sigma'.*got 'radius'"):
        run_attack("MonochromePatch-v0,radius=3")


def collect_public_names(root, max_depth):
    """Return the names of the public attributes reachable from `root`, and of their types."""
    names = set()
    visited = {}  # Holds the objects too, so that their ids are not reused.
    values = [root]
    for _ in range(max_depth):
        children = []
        for value in values:
            if id(value) in visited or not type(value).__module__.startswith("patch_env"):
                continue
            visited[id(value)] = value
            attribute_names = [name for name in dir(value) if not name.startswith("_")]
            names.update(attribute_names)
            for name in attribute_names:
                with suppress(InputError):  # Such as `surrogates`, if the agent has none.
                    children.append(getattr(value, name, None))
        names.update(type(child).__name__ for child in children)
        values = children
    return names


@pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecationWarning")
def test_a_search_exposes_neither_the_victim_nor_the_clean_prediction(run_attack):
    names = set()

    class InspectingStrategy(TopLeftStrategy):
        def begin(self, search):
            names.update(collect_public_names(search, 4))
            names.update(collect_public_names(search.envs(1), 4))

    run_attack("TPA_N1_4%", agent=InspectingStrategy(), budget=1)
    assert {"oracle", "TextureSpace"} <= names
    assert not names & {"Victim", "TaskSet", "WeakSpot", "victim", "clean_prediction"}


def test_a_strategys_annotations_need_not_be_importable(run_attack):
    class AnnotatedStrategy(Strategy):
        def __init__(self, batch: OnlyForTypeCheckers = 3):  # noqa: F821
            self.batch = batch

        def run(self, search):
            search.evaluate(search.random(self.batch))

    assert run_attack("MPA_Gray", agent=AnnotatedStrategy, budget=3).queries == 3
