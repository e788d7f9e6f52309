"""`attack_batch`, and a loop over `attack` on the same images."""

import statistics
import time
from argparse import Namespace

import torch

from patch_env import attack, attack_batch
from patch_env.benchmarks.speed.command import Measurements, load_tasks, load_victim
from patch_env.patches import to_unit

WARM_UP_IMAGE_COUNT = 8


def measure_batches(options: Namespace) -> Measurements:
    """The default attack on --tasks: attack_batch, compared with a loop over attack."""
    tasks = load_tasks(options)
    for name in options.victims:
        victim = load_victim(name, options)
        images = to_unit(torch.stack([victim.prepare(task.image) for task in tasks]))
        attack_batch(images[:WARM_UP_IMAGE_COUNT], victim)
        loop_seconds = []
        batch_seconds = []
        for _ in range(options.rounds):
            start_time = time.perf_counter()
            results = [attack(image, victim) for image in images]
            loop_seconds.append(time.perf_counter() - start_time)
            start_time = time.perf_counter()
            batch = attack_batch(images, victim)
            batch_seconds.append(time.perf_counter() - start_time)
        yield {
            "victim": name,
            "images": len(images),
            "loop_queries": sum(result.queries for result in results),
            "batch_queries": int(batch.queries.sum()),
            "loop_seconds": round(statistics.median(loop_seconds), 2),
            "batch_seconds": round(statistics.median(batch_seconds), 2),
            "ratio": round(statistics.median(loop_seconds) / statistics.median(batch_seconds), 2),
        }
