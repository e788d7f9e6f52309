"""Each script in examples/ runs, here on a tiny victim."""

import re
import runpy
from pathlib import Path

from tiny import RedRegionClassifier, create_dark_image

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


def load_main(name):
    return runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"))["main"]


def test_custom_agent_succeeds(textures, capsys):
    main = load_main("custom_agent")
    main(victim=RedRegionClassifier(), image=create_dark_image(), target=1, dictionary=textures)
    assert capsys.readouterr().out.startswith("success in")


def test_sb3_ppo_stops_at_its_budget_and_logs(textures, tmp_path, capsys):
    main = load_main("sb3_ppo")
    main(
        100, tmp_path, victim=RedRegionClassifier(), image=create_dark_image(), dictionary=textures
    )
    assert "in 96 queries" in capsys.readouterr().out
    assert list(tmp_path.rglob("events.*"))


def test_ppo_attack_needs_fewer_queries_than_random(task_list, textures, capsys):
    main = load_main("ppo_attack")
    main(task_list, task_list, 8192, 4, victim=RedRegionClassifier(2.5), dictionary=textures)
    costs = dict(re.findall(r"(\w+): .* at (\S+) queries each", capsys.readouterr().out))
    assert float(costs["ppo"]) < float(costs["random"]) / 2


def test_http_service_gives_the_same_record_when_requests_fail(textures, monkeypatch):
    monkeypatch.setattr("patch_env.victims.service.INITIAL_RETRY_DELAY", 0.001)
    main = load_main("http_service")
    settings = {"image": create_dark_image(), "size": 48, "class_count": 3, "dictionary": textures}
    reliable = main(RedRegionClassifier(2), failure_rate=0, agent="learned", **settings)
    unreliable = main(RedRegionClassifier(2), failure_rate=0.3, agent="learned", **settings)
    assert reliable.success
    assert unreliable.record() | {"seconds": 0} == reliable.record() | {"seconds": 0}


def test_torchrl_ppo_learns_where_the_victim_is_weak(textures):
    main = load_main("torchrl_ppo")
    settings = {"image": create_dark_image(), "target": 1, "dictionary": textures}
    success_rates = main(15, victim=RedRegionClassifier(2), **settings)
    assert success_rates[0] < 0.2
    assert success_rates[-1] > 0.8
