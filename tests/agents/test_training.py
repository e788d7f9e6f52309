"""`train`: its algorithms, query counts, checkpoints and arguments."""

import json

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import SIDE, CountingClassifier, RedRegionClassifier, create_dark_image

from patch_env import InputError, Victim, attack, train
from patch_env.agents.attack import attack_tasks
from patch_env.agents.learning.algorithms import ALGORITHMS
from patch_env.cli import main
from patch_env.standards import STANDARDS

TASKS = [(create_dark_image(seed), 0) for seed in range(10, 20)]
ON_POLICY = "n_steps=2,batch_size=32"
OFF_POLICY = 'learning_starts=16,batch_size=8,policy_kwargs={"net_arch":[8,8]}'
SMALL_ALGORITHMS = {
    "learned": "learned",
    "a2c": "a2c,n_steps=2",
    "ars": "ars,n_eval_episodes=1,n_delta=1",
    **{name: f"{name},{ON_POLICY}" for name in ("ppo", "recurrent_ppo", "maskable_ppo", "trpo")},
    **{
        name: f"{name},{OFF_POLICY}"
        for name in ("dqn", "qrdqn", "sac", "td3", "ddpg", "tqc", "crossq")
    },
}


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "policy"


@pytest.fixture
def run_training(textures, directory):
    def run_training(queries, out=directory, tasks=TASKS, **overrides):
        defaults = {
            "victim": RedRegionClassifier(2.5),
            "dictionary": textures,
            "preset": "TPA_N2_4%",
            "budget": 2,
            "envs": 16,
            "eval_every": 10**6,
        }
        return train(tasks, out, queries, **defaults | overrides)

    return run_training


def read_metadata(directory):
    return json.loads((directory / "policy.json").read_text())["training"]


def read_weights(directory):
    """Return all weights of the stored policy as one vector."""
    weights = safetensors.torch.load((directory / "policy.safetensors").read_bytes())
    return torch.cat([weights[name].flatten().float() for name in sorted(weights)])


def get_query_counts(evaluations):
    return [evaluation["queries"] for evaluation in evaluations]


@pytest.mark.parametrize("name", [*ALGORITHMS, "learned"])
def test_an_algorithm_trains_resumes_and_attacks_within_its_budget(
    name, run_training, textures, directory
):
    rng_state = torch.get_rng_state()
    run_training(96 + 5, algorithm=SMALL_ALGORITHMS[name])
    first_weights = read_weights(directory)
    evaluations = run_training(192 + 5, algorithm=SMALL_ALGORITHMS[name])

    assert get_query_counts(evaluations) == [0, 96, 192]
    assert read_metadata(directory)["queries"] == 192
    assert not torch.equal(read_weights(directory), first_weights)
    assert torch.equal(torch.get_rng_state(), rng_state)

    model = CountingClassifier(50)
    agent = f"policy,path={directory}"
    result = attack(
        create_dark_image(), model, agent=agent, dictionary=textures, preset="TPA_N2_4%", budget=9
    )
    assert result.queries == 9
    # The victim's two probes, the clean image and the final verification are not queries.
    assert model.image_count == 9 + 4
    assert 1 <= len(result.patches) <= 2


def test_ars_spends_all_queries(run_training):
    evaluations = run_training(320, algorithm="ars,n_eval_episodes=16,n_delta=1")
    assert evaluations[-1]["queries"] == 320


def test_ars_resumes_from_its_stored_weights(run_training, directory):
    # ARS holds its weights in a vector outside the policy, which a resume must restore too.
    algorithm = "ars,n_eval_episodes=1,n_delta=1,learning_rate=1e-6"
    run_training(16, algorithm=algorithm)
    checkpoint = torch.load(directory / "checkpoint.pt")
    for tensor in checkpoint["state"]["parameters"]["policy"].values():
        tensor.fill_(0.25)
    torch.save(checkpoint, directory / "checkpoint.pt")
    run_training(96, algorithm=algorithm)
    assert read_weights(directory).mean().item() == pytest.approx(0.25, abs=1e-3)


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_an_off_policy_resume_refills_its_buffer_before_it_updates(name, run_training, directory):
    algorithm = f'{name},learning_starts=48,batch_size=8,policy_kwargs={{"net_arch":[8]}}'
    run_training(96, algorithm=algorithm)
    weights = read_weights(directory)
    run_training(96 + 48, algorithm=algorithm)
    assert torch.equal(read_weights(directory), weights)


@pytest.mark.parametrize("observation", ["image", "dict"])
def test_a_policy_can_observe_the_image(observation, run_training, directory):
    run_training(8, algorithm="ppo,n_steps=2,n_epochs=1", envs=4, observation=observation)
    weights = safetensors.torch.load_file(directory / "policy.safetensors")
    assert any(".cnn." in name for name in weights)


@pytest.mark.parametrize(("algorithm", "queries"), [("ppo", 3072), ("learned", 720)])
def test_training_reduces_the_queries_on_held_out_images(
    algorithm, queries, run_training, directory
):
    tasks = [(create_dark_image(seed), 0) for seed in range(10, 30)]
    eval_tasks = [(create_dark_image(seed), 0) for seed in range(100, 112)]
    before, after = run_training(
        queries, tasks=tasks, algorithm=algorithm, eval_tasks=eval_tasks, budget=32
    )
    assert after["queries_per_success"] < before["queries_per_success"] / 2
    tags = EventAccumulator(str(directory / "tensorboard")).Reload().Tags()["scalars"]
    assert "eval/queries_per_success" in tags
    assert any(tag.startswith("train/") for tag in tags)


def test_only_the_first_evaluation_classifies_the_held_out_images(run_training, monkeypatch):
    known_predictions = []

    def record_tasks(experiment, tasks):
        known_predictions.append([task.clean_prediction for task in tasks])
        return attack_tasks(experiment, tasks)

    monkeypatch.setattr("patch_env.agents.learning.evaluation.attack_tasks", record_tasks)
    eval_tasks = [(create_dark_image(1), 2), (create_dark_image(2), 0)]
    evaluations = run_training(32, algorithm="a2c,n_steps=2", eval_tasks=eval_tasks)
    assert known_predictions == [[None, None], [0]]
    assert [evaluation["tasks"] for evaluation in evaluations] == [1, 1]


def test_an_interrupted_run_resumes_from_its_last_checkpoint(run_training, directory):
    model = RedRegionClassifier()
    step_count = 0

    def classify(images):
        nonlocal step_count
        if len(images) == 16:
            step_count += 1
            if step_count == 6:
                raise KeyboardInterrupt
        return model(images)

    with pytest.raises(KeyboardInterrupt):
        run_training(128, victim=classify, eval_every=32)
    assert read_metadata(directory)["queries"] == 64

    evaluations = run_training(128, victim=classify, eval_every=32)
    assert get_query_counts(evaluations) == [0, 32, 64, 96, 128]
    assert step_count == 6 + 4
    lines = (directory / "evaluations.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in lines] == evaluations

    assert run_training(128, victim=classify) == evaluations
    assert step_count == 6 + 4


def test_a_callback_receives_each_evaluation_and_does_not_change_the_weights(
    run_training, tmp_path
):
    received = []

    def record_evaluation(evaluation):
        received.append(evaluation.to_json_dict())
        torch.rand(1)

    settings = {"algorithm": SMALL_ALGORITHMS["ppo"], "eval_every": 32}
    assert run_training(80, tmp_path / "with", callback=record_evaluation, **settings) == received
    assert get_query_counts(received) == [0, 32, 64, 80]
    run_training(80, tmp_path / "without", **settings)
    assert torch.equal(read_weights(tmp_path / "with"), read_weights(tmp_path / "without"))


@pytest.mark.parametrize("name", ["ppo", "learned"])
def test_an_exception_from_the_callback_leaves_a_resumable_directory(name, run_training, directory):
    class TrialPruned(Exception):
        pass

    def prune(evaluation):
        if evaluation.queries == 48:
            raise TrialPruned

    settings = {"algorithm": SMALL_ALGORITHMS[name], "eval_every": 48}
    with pytest.raises(TrialPruned):
        run_training(96, callback=prune, **settings)
    assert read_metadata(directory)["queries"] == 48
    assert get_query_counts(run_training(96, callback=prune, **settings)) == [0, 48, 96]


@pytest.mark.parametrize("name", ["maskable_ppo", "dqn"])
def test_an_sb3_algorithm_trains_on_victims_of_two_sizes(name, run_training):
    batch_sizes = []

    def classify_larger_images(images):
        batch_sizes.append(len(images))
        return RedRegionClassifier()(images[..., ::2, ::2])

    victims = [RedRegionClassifier(), Victim(classify_larger_images, size=2 * SIDE)]
    settings = {"algorithm": SMALL_ALGORITHMS[name], "victim": victims}
    run_training(16, **settings)
    batch_sizes.clear()
    assert get_query_counts(run_training(16 + 64, **settings)) == [0, 16, 80]
    assert 16 < sum(batch_sizes) < 64
    with pytest.raises(InputError, match="other_victims"):
        run_training(96, **settings | {"victim": victims[0]})


def test_the_seed_determines_the_weights(run_training, tmp_path):
    for name, seed in (("first", 1), ("repeated", 1), ("other", 2)):
        run_training(64, tmp_path / name, algorithm=SMALL_ALGORITHMS["ppo"], seed=seed)
    assert torch.equal(read_weights(tmp_path / "first"), read_weights(tmp_path / "repeated"))
    assert not torch.equal(read_weights(tmp_path / "first"), read_weights(tmp_path / "other"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"seed": 1}, "stored seed=0, requested seed=1"),
        ({"algorithm": "a2c"}, "recipe.algorithm"),
        ({"algorithm": "ppo,gamma=0.5"}, "recipe.settings.gamma"),
        ({"observation": "dict"}, "recipe.form.observation"),
        ({"envs": 8}, "envs"),
        ({"budget": 9}, "budget"),
        ({"texture_class": 1}, "texture_class"),
        ({"victim": RedRegionClassifier(2.5).half()}, "weights_sha256"),
        (
            {"victim": RedRegionClassifier(3)},
            "other scores",
        ),  # `confidence` is not among the weights.
        ({"tasks": [(create_dark_image(99), 0), *TASKS[1:]]}, "tasks_sha256"),
        ({"eval_tasks": [(create_dark_image(99), 0)]}, "held_out_sha256"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_resume_with_another_experiment_raises(overrides, message, run_training, directory):
    run_training(16)
    checkpoint = (directory / "checkpoint.pt").read_bytes()
    with pytest.raises(InputError, match=f"cannot resume .*{message}"):
        run_training(32, **overrides)
    assert (directory / "checkpoint.pt").read_bytes() == checkpoint


def test_a_prior_resumes_only_with_the_same_budget_and_victims(run_training):
    def run_prior_training(queries, second_confidence=2, **overrides):
        victims = [RedRegionClassifier(2.5), RedRegionClassifier(second_confidence)]
        return run_training(queries, algorithm="learned", victim=victims, **overrides)

    run_prior_training(24)
    with pytest.raises(InputError, match="stored budget=2, requested budget=9"):
        run_prior_training(48, budget=9)
    with pytest.raises(InputError, match="other scores"):
        run_prior_training(48, second_confidence=1)
    assert get_query_counts(run_prior_training(48)) == [0, 24, 48]


def test_a_resume_after_an_image_file_changed_raises(run_training, task_list):
    run_training(16, tasks=task_list)
    Image.fromarray(create_dark_image(99)).save(task_list.parent / "1.png")
    with pytest.raises(InputError, match="tasks_sha256"):
        run_training(32, tasks=task_list)


def test_a_resume_after_external_onnx_weights_changed_raises(run_training, tmp_path):
    def write_victim(seed):
        weights = np.random.default_rng(seed).normal(size=(3 * SIDE * SIDE, 3)).astype(np.float32)
        model = onnx.parser.parse_model(f"""
            <ir_version: 10, opset_import: ["" : 18]>
            linear (float[batch, 3, {SIDE}, {SIDE}] images) => (float[batch, 3] logits) {{
                pixels = Flatten(images)
                logits = MatMul(pixels, weights)
            }}""")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
        (tmp_path / "weights.bin").unlink(missing_ok=True)
        onnx.save(
            model, tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin"
        )
        return Victim(tmp_path / "model.onnx", mean=0, std=1, output="logits")

    tasks = [image for image, _ in TASKS]
    run_training(16, tasks=tasks, victim=write_victim(0))
    run_training(32, tasks=tasks, victim=write_victim(0))
    with pytest.raises(InputError, match="cannot resume"):
        run_training(48, tasks=tasks, victim=write_victim(1))


def test_training_resumes_on_a_dataset_with_random_augmentation(run_training):
    class AugmentedDataset:
        def __len__(self):
            return len(TASKS)

        def __getitem__(self, index):
            image, label = TASKS[index]
            return np.roll(image, int(torch.randint(SIDE, ())), axis=1), label

    run_training(16, tasks=AugmentedDataset())
    torch.rand(1)  # The second run starts from another generator state.
    assert get_query_counts(run_training(32, tasks=AugmentedDataset())) == [0, 16, 32]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"weights": torch.zeros(1)}, "not a checkpoint of train"),
        ({"format": 99}, "upgrade patchattack-gym"),
        (print, "pickled code"),
    ],
)
def test_an_unreadable_checkpoint_raises(content, message, run_training, directory):
    directory.mkdir()
    torch.save(content, directory / "checkpoint.pt")
    with pytest.raises(InputError, match=message):
        run_training(16)


def test_a_policy_without_its_checkpoint_is_not_overwritten(run_training, directory):
    run_training(16)
    (directory / "checkpoint.pt").unlink()
    with pytest.raises(InputError, match=r"a policy but no checkpoint\.pt"):
        run_training(32)


@pytest.fixture
def tiny_standard(monkeypatch):
    """Replaces the standard `Fast` with one whose values all differ from `train`'s defaults."""
    standard = STANDARDS["Fast"].replace(
        victim="stored_victims:THREE", patches=3, percent=4, queries=5
    )
    monkeypatch.setitem(STANDARDS, "Fast", standard)


def read_standard_settings(directory):
    content = json.loads((directory / "policy.json").read_text())
    budget = content["recipe"]["form"]["max_queries"]
    return content["training"]["victim"], content["training"]["preset"], budget


@pytest.mark.usefixtures("tiny_standard")
def test_a_standard_overrides_the_defaults_of_train(directory):
    train([image for image, _ in TASKS], directory, 4, standard="fast", envs=4)
    assert read_standard_settings(directory) == ("stored_victims:THREE", "TPA_N3_4%", 5)


@pytest.mark.usefixtures("tiny_standard")
@pytest.mark.parametrize(("options", "budget"), [([], 5), (["--budget=3"], 3)])
def test_the_command_takes_a_standard_and_options_that_override_it(
    options, budget, task_list, directory
):
    task_list.write_text("image\n0.png\n1.png\n")
    arguments = [f"--tasks={task_list}", f"--out={directory}", "--queries=4", "--envs=4"]
    assert main(["train", "--standard=fast", *arguments, *options]) == 0
    assert read_standard_settings(directory) == ("stored_victims:THREE", "TPA_N3_4%", budget)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"algorithm": "ppo2"}, "algorithm must be learned, grid_a2c or one of ppo"),
        ({"algorithm": "ppo,speed=1"}, "no setting 'speed'"),
        ({"algorithm": "ppo,batch_size=1"}, "its settings"),
        ({"victim": []}, "victim must be a model or a list of at least one"),
        ({"victim": [RedRegionClassifier(), lambda images: images.mean(1)[:, 0]]}, "same classes"),
        ({"callback": "prune"}, "callback must be a function"),
        ({"preset": "MPA_RGB", "dictionary": None}, "patch_area"),
        ({"envs": 17}, "queries must be .* at least 17"),
    ],
)
def test_an_invalid_argument_is_named(overrides, message, run_training):
    with pytest.raises(InputError, match=message):
        run_training(16, **overrides)


def test_bench_runs_the_policy_that_the_train_command_prints(
    task_list, tmp_path, tiny_by_name, capsys
):
    options = [f"--tasks={task_list}", "--preset=MonochromePatch-v0,color=rgb,patch_area=0.1"]
    assert main(["train", *options, f"--out={tmp_path / 'a,b'}", "--queries=64"]) == 0
    agent_options = capsys.readouterr().out.splitlines()[-1].split()
    assert main(["bench", *options, *agent_options, "--budget=8", f"--out={tmp_path / 'run'}"]) == 0
    assert json.loads((tmp_path / "run/run.json").read_text())["training_queries"] == 64
