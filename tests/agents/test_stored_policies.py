"""The policies that an earlier release stored in stored/2/policies still attack and resume.

`expected.json` holds that release's records for the first two images, by agent.
"""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from patch_env import InputError, Strategy, attack, train
from patch_env.agents.learning.stored_policy import TrainedPolicy

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
EXPECTED_RECORDS = json.loads((STORED_DIRECTORY / "2/policies/expected.json").read_text())
ALGORITHM_BY_DIRECTORY = {
    "ppo": 'ppo,n_steps=4,policy_kwargs={"net_arch":[8]}',
    "prior": "learned",
}
SETTINGS = {"victim": "stored_victims:THREE", "preset": "TPA_N2_4%", "seed": 3}


@pytest.fixture(autouse=True)
def working_copy(tmp_path, monkeypatch):
    for name in ("1/photos", "2/policies"):
        shutil.copytree(STORED_DIRECTORY / name, tmp_path / name)
    monkeypatch.chdir(tmp_path / "2/policies")


def resume_training(directory, queries, **overrides):
    settings = SETTINGS | {"algorithm": ALGORITHM_BY_DIRECTORY[directory], "budget": 8, "envs": 4}
    return train("tasks.csv", directory, queries, eval_every=48, **settings | overrides)


@pytest.mark.parametrize("agent", EXPECTED_RECORDS)
def test_a_stored_policy_gives_the_records_of_its_release(agent):
    settings = SETTINGS | {"agent": agent, "budget": 40}
    if "train-policy" in agent:
        # `train_policy` has one network in both formats, so its 3 MB of weights are stored once.
        shutil.copy(STORED_DIRECTORY / "1/policy/policy.safetensors", "train-policy")
        settings["victim"] = "stored_victims:THOUSAND"
    for index, expected in enumerate(EXPECTED_RECORDS[agent]):
        record = attack(f"../../1/photos/{index}.png", **settings).record()
        assert {key: record[key] for key in expected} == expected


@pytest.mark.parametrize("directory", ALGORITHM_BY_DIRECTORY)
def test_training_resumes_from_a_stored_checkpoint(directory):
    lines = Path(directory, "evaluations.jsonl").read_text().splitlines()
    stored_weights = safetensors.torch.load(Path(directory, "policy.safetensors").read_bytes())

    resume_training(directory, 120)
    evaluations = resume_training(directory, 144)

    assert evaluations[:3] == [json.loads(line) for line in lines]
    assert evaluations[-1]["queries"] == 144
    weights = safetensors.torch.load_file(Path(directory, "policy.safetensors"))
    changes = torch.cat([(weights[key] - stored_weights[key]).flatten() for key in weights])
    # A few updates move the weights a little; a new initialisation would move them far.
    assert 0 < changes.abs().max() < 0.05


@pytest.mark.parametrize("overrides", [{"seed": 4}, {"budget": 9}, {"envs": 8}], ids=str)
def test_a_stored_checkpoint_does_not_resume_with_other_settings(overrides):
    with pytest.raises(InputError, match=r"seed|max_queries|budget|envs"):
        resume_training("ppo", 144, **overrides)


def test_a_stored_checkpoint_does_not_resume_with_other_textures():
    Path("class_map.txt").write_text("red,0\ngreen,1\nblue,2\n")
    with pytest.raises(InputError, match=r"cannot resume prior: stored (count|textures)="):
        resume_training("prior", 144, texture_class=1, class_map="class_map.txt")


def test_a_stored_prior_does_not_block_a_batch_of_attacks():
    assert type(TrainedPolicy("prior")).run is Strategy.run
