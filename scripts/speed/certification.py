"""PatchCleanser's certificate: this package's time, and that of scoring every pair of masks."""

import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import batched, combinations_with_replacement

import numpy as np
import torch

from patch_env.benchmarks.speed.command import Measurements, load_tasks, load_victim
from patch_env.defences.patchcleanser import PatchCleanser
from patch_env.inputs.tasks import Task
from patch_env.patches import Canvas, Patches, paint_canvases, to_unit
from patch_env.scoring.selection import certify
from patch_env.victims.lookup import as_victim
from patch_env.victims.victim import Victim


@dataclass
class CertificationResults:
    """One method's result and duration for each image."""

    certified: list[bool] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    def record(self, is_certified: bool, start_time: float) -> None:
        self.certified.append(is_certified)
        self.seconds.append(time.perf_counter() - start_time)


@torch.no_grad()
def _certify_exhaustively(victim: Victim, canvas: Canvas, label: int, batch_size: int) -> bool:
    """Follow the paper: classify the image under every pair of masks, in eager PyTorch."""
    masks = PatchCleanser().create_masks(canvas.pixels.shape[1:], victim.mean_color)
    predictions = set()
    pairs = combinations_with_replacement(range(len(masks)), 2)
    for batch in batched(pairs, batch_size, strict=False):
        indices = np.array(batch)
        mask_pairs = Patches(masks.boxes[indices, 0], masks.fills[torch.from_numpy(indices), 0])
        images = to_unit(paint_canvases([canvas] * len(batch), mask_pairs, victim.device))
        predictions.update(victim.logits(images).argmax(1).tolist())
    return predictions == {label}


def compare_certification(
    victim: Victim, tasks: Sequence[Task], batch_size: int
) -> tuple[CertificationResults, CertificationResults]:
    """Return the exhaustive method's results, then the package's, which include its start-up."""
    defended_victim = as_victim(victim, defence="patchcleanser")
    exhaustive_results = CertificationResults()
    package_results = CertificationResults()
    for task in tasks:
        canvas = Canvas(victim.prepare(task.image))
        label = int(victim.predict(canvas.pixels).argmax())
        start_time = time.perf_counter()
        is_certified = _certify_exhaustively(victim, canvas, label, batch_size)
        exhaustive_results.record(is_certified, start_time)
        start_time = time.perf_counter()
        package_results.record(certify(defended_victim, canvas, label), start_time)
    return exhaustive_results, package_results


def measure_certification(options: Namespace) -> Measurements:
    """PatchCleanser's certificate on --tasks, compared with all mask pairs in eager PyTorch."""
    tasks = load_tasks(options)
    for name in options.victims:
        exhaustive_results, package_results = compare_certification(
            load_victim(name, options), tasks, options.baseline_batch
        )
        yield {
            "victim": name,
            "plain": asdict(exhaustive_results),
            "ours": asdict(package_results),
            "ratio": round(sum(exhaustive_results.seconds) / sum(package_results.seconds), 2),
        }
