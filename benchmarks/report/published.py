"""The PatchAttack paper's results, for the runs that repeat one of its experiments."""

import csv
from pathlib import Path

from patch_env.agents.description import DictionaryDescription
from patch_env.agents.presets import find_preset
from patch_env.benchmarks.report.formats import Row
from patch_env.benchmarks.runs.run_settings import RunSettings

_COLUMNS = {"success": "paper success %", "queries": "paper queries", "area": "paper area %"}
"""The report's name for each column of published.csv."""

# The paper's two dictionaries: the methods that make them, and the count and side of the textures.
# A dictionary of method "folder" does not record how it was made, so only its shape is checked.
_TEXTURE_DICTIONARY = ({"paper", "imported textures", "folder"}, 30, 224)
_ADVPATCH_DICTIONARY = ({"advpatch", "imported advpatch", "folder"}, 1, 67)


def read_paper_results() -> dict[tuple[str, ...], Row]:
    """Return the paper's results by victim, preset, agent and goal."""
    lines = Path(__file__).with_name("published.csv").read_text().splitlines()
    results: dict[tuple[str, ...], Row] = {}
    for row in csv.DictReader(lines):
        key = (row["victim"], row["preset"], row["agent"], row["goal"])
        results[key] = {title: row[column] for column, title in _COLUMNS.items()}
    return results


def _is_paper_dictionary(dictionary: DictionaryDescription, preset: str) -> bool:
    methods, count, side = _ADVPATCH_DICTIONARY if preset == "AdvPatch" else _TEXTURE_DICTIONARY
    has_same_shape = (dictionary.count, *dictionary.size) == (count, side, side)
    return has_same_shape and dictionary.method in methods


def compare_with_paper(settings: RunSettings) -> tuple[Row, list[str]]:
    """Return the paper's results if the run repeats its attack, and a caution for each change."""
    goal = "targeted" if settings.targeted else "untargeted"
    row = read_paper_results().get((settings.victim_name, settings.preset, settings.agent, goal))
    if row is None or settings.victim_arguments or settings.feedback in ("top5", "label"):
        return {}, []
    dictionary = settings.dictionary
    if dictionary and not _is_paper_dictionary(dictionary, settings.preset):
        return {}, [f"not the paper's attack: {dictionary.name} is not its kind of dictionary"]
    paper_budget = find_preset(settings.preset, settings.targeted).budget
    if settings.budget != paper_budget:
        return row, [f"the paper's budget is {paper_budget:,}"]
    return row, []


def list_setting_cautions(settings: RunSettings) -> list[str]:
    """Return how the run departs from the paper, and whether its agent trained on its victim."""
    _, cautions = compare_with_paper(settings)
    architectures_by_victim = settings.training_victims or {}
    architectures = set(architectures_by_victim.values()) - {None}
    if settings.victim_name in architectures_by_victim or settings.architecture in architectures:
        cautions.append("its agent was trained on this victim's architecture")
    return cautions
