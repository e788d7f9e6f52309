"""One loop that drives many attacks, and merges their requests into common batches."""

import time
from collections import defaultdict
from collections.abc import Generator, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from patch_env.agents.result import Result
from patch_env.agents.task_attack import TaskAttack
from patch_env.episodes.requests import Phase, Request, Steps
from patch_env.torch_state import reset_torch_modes

MAX_STARTED_AHEAD = 64
"""Attacks start in groups of up to this many, so that their clean predictions fill a batch."""

MAX_DEFERRED_ROUNDS = 32
"""A verification waits for others to fill its batch for at most this many rounds of queries."""


@dataclass(eq=False)
class _RunningAttack:
    """An attack between two of its steps.

    Attributes:
        position: among all attacks.
        request: the one that it waits for; None before its first step.
        deferred_round_count: the rounds of queries for which `request` has waited.
    """

    position: int
    attack: TaskAttack
    steps: Steps[Result]
    request: Request[Any] | None = None
    deferred_round_count: int = 0

    def resume(self, reply: object) -> Result | Exception | None:
        """Run until the next request. Return the outcome if the attack ends instead."""
        self.deferred_round_count = 0
        try:
            with self.attack.stopwatch, reset_torch_modes(gradients=True):
                if isinstance(reply, Exception):
                    self.request = self.steps.throw(reply)
                else:
                    self.request = self.steps.send(reply)
        except StopIteration as stop:
            return stop.value
        except Exception as error:
            return error
        return None


def run_interleaved(
    attacks: Iterable[TaskAttack], concurrency: int, is_repeatable: bool
) -> Generator[tuple[int, Result | Exception]]:
    """Run attacks with the queries of `concurrency` of them in each batch.

    A finished attack's row goes to the next one.

    Args:
        is_repeatable: merge only the requests that are batch-invariant.

    Yields:
        Each attack's position in `attacks`, with its result or its error, as it ends.
    """
    waiting = enumerate(attacks)
    running: list[_RunningAttack] = []
    try:
        while True:
            free_row_count = concurrency - len(running) + len(_select(running, Phase.VERIFICATION))
            replies: list[tuple[_RunningAttack, object]] = []
            if free_row_count > 0:
                start_count = max(free_row_count, min(concurrency, MAX_STARTED_AHEAD))
                for position, attack in islice(waiting, start_count):
                    running.append(_RunningAttack(position, attack, attack.run()))
                    replies.append((running[-1], None))
            if not running:
                return
            replies = replies or _execute_requests(
                _select_next_batch(running, concurrency), is_repeatable
            )
            for entry, reply in replies:
                if (outcome := entry.resume(reply)) is not None:
                    running.remove(entry)
                    yield entry.position, outcome
    finally:
        for entry in running:
            entry.steps.close()


def _select(running: Sequence[_RunningAttack], phase: Phase) -> list[_RunningAttack]:
    return [entry for entry in running if entry.request and entry.request.phase == phase]


def _select_next_batch(running: Sequence[_RunningAttack], concurrency: int) -> list[_RunningAttack]:
    """Return the attacks whose requests are executed next."""
    if preparing := _select(running, Phase.PREPARATION):
        return preparing
    querying = _select(running, Phase.QUERY)[:concurrency]
    verifying = _select(running, Phase.VERIFICATION)
    is_overdue = any(entry.deferred_round_count >= MAX_DEFERRED_ROUNDS for entry in verifying)
    if is_overdue or not querying or len(verifying) >= concurrency:
        return verifying
    for entry in verifying:
        entry.deferred_round_count += 1
    return querying


@reset_torch_modes(gradients=False)
def _execute_requests(
    entries: Sequence[_RunningAttack], is_repeatable: bool
) -> list[tuple[_RunningAttack, object]]:
    """Return each attack with its reply or its error. It is charged its fraction of the time."""
    groups = defaultdict[Hashable, dict[_RunningAttack, Request[Any]]](dict)
    for entry in entries:
        request = entry.request
        assert request is not None
        can_merge = request.is_batch_invariant or not is_repeatable
        groups[(type(request), request.get_batch_key()) if can_merge else entry][entry] = request
    replies: list[tuple[_RunningAttack, object]] = []
    for group in groups.values():
        start_time = time.perf_counter()
        replies += zip(group, _execute_group(list(group.values())), strict=True)
        seconds_each = (time.perf_counter() - start_time) / len(group)
        for entry in group:
            entry.attack.stopwatch.add(seconds_each)
    return replies


def _execute_group(requests: Sequence[Request[Any]]) -> Sequence[object]:
    try:
        return requests[0].execute_batch(requests)
    except Exception as error:
        if len(requests) == 1:
            return [error]
    # One attack's image may be the cause, which must not fail the others.
    return [reply for request in requests for reply in _execute_group([request])]
