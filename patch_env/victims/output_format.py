"""Detects what a model's scores are from its first output, and converts any output to logits.

The predicates on scores return tensors of one element, so that none waits for an accelerator.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NoReturn

import numpy as np
import torch
from torch import Tensor

from patch_env.errors import InputError
from patch_env.inputs.classes import Classes
from patch_env.objective import Feedback
from patch_env.victims.loaded_model import OutputKind
from patch_env.victims.outputs import (
    MIN_LOG_PROBABILITY,
    MIN_PROBABILITY,
    extract_scores,
    require_no_nan,
)
from patch_env.victims.top_k import TopK, parse_top_k

_CPU = torch.device("cpu")
_RANGE_TOLERANCE = 1e-6
_TOP_K_SUM_TOLERANCE = 0.01
_OUTPUT_HINT = "Pass Victim(model, output='logits'), 'probabilities' or 'sigmoid'"


@dataclass(frozen=True)
class OutputFormat:
    """How to read a model's output.

    Attributes:
        feedback: the most that the output reveals.
        is_partial: whether it holds only a label, or the top-k classes, for each image.
        total: what probabilities sum to: 1, or 100 for percentages.
        is_inferred: whether `kind` was detected, so that later scores may contradict it.
    """

    kind: OutputKind
    class_count: int
    feedback: Feedback = "scores"
    is_partial: bool = False
    total: int = 1
    is_inferred: bool = False


def detect_output_format(
    output: object,
    batch_size: int,
    kind: OutputKind | None,
    classes: Classes | None,
    get_extreme_outputs: Callable[[], Iterable[object]],
) -> OutputFormat:
    """Return the format of a model's first `output`.

    Args:
        kind: what the user or the model says that the scores are.
        get_extreme_outputs: runs the model on single images far outside [0, 1]. Unlike logits,
            probabilities stay bounded on those. It is called only if `output` is ambiguous.
    """

    def iterate_extreme_scores() -> Iterator[Tensor]:
        for extreme_output in get_extreme_outputs():
            try:
                extreme_rows = parse_top_k(extreme_output, 1)
                yield (
                    _pad_scores(extreme_rows)
                    if extreme_rows
                    else extract_scores(extreme_output, 1, _CPU)
                )
            except InputError:  # A service may answer such an input with an error message.
                continue

    rows = parse_top_k(output, batch_size)
    if rows is not None:
        return _detect_top_k_format(rows, kind, classes, iterate_extreme_scores())
    scores = extract_scores(output, batch_size, _CPU).detach()
    class_count = classes.count if classes else scores.shape[1]
    if kind is not None:
        output_format = OutputFormat(kind, class_count)
        if kind != "logits":  # On an accelerator, later scores that are out of range give only NaN.
            _validate_probabilities(scores, output_format)
        return output_format
    total = _infer_total(scores, iterate_extreme_scores())
    kind = "probabilities" if total else "logits"
    return OutputFormat(kind, class_count, total=total or 1, is_inferred=True)


def convert_to_logits(
    output: object,
    output_format: OutputFormat,
    batch_size: int,
    classes: Classes | None,
    device: torch.device,
) -> Tensor:
    """Return float32 logits [batch, classes] on `device`. Gradients flow through."""
    if not output_format.is_partial:
        scores = extract_scores(output, batch_size, device)
        if scores.shape[1] != output_format.class_count:
            raise InputError(
                f"victim has {output_format.class_count} classes but gave {scores.shape[1]} scores"
            )
        return _convert_scores(scores, output_format)
    rows = parse_top_k(output, batch_size)
    if rows is None:
        raise InputError(
            f"victim must return a label or top-k classes for each of {batch_size} images, as it "
            f"first did; got {output!r:.200}"
        )
    classes = classes or Classes(output_format.class_count)
    return torch.stack([_convert_top_k(row, output_format, classes) for row in rows]).to(device)


def _get_rounding_tolerance(probabilities: Tensor) -> Tensor:
    """Return how far from 1 rounding may have moved the sum of a row."""
    is_bfloat16 = (probabilities == probabilities.bfloat16().float()).all()
    tolerance = torch.where(is_bfloat16, 0.01, 1e-3)
    for decimals in range(6, 0, -1):
        rounded = probabilities.round(decimals=decimals)
        is_rounded = torch.isclose(probabilities, rounded, rtol=3e-7, atol=0).all()
        max_error = max(1e-3, min(0.5, probabilities.shape[1] * 10**-decimals / 2))
        tolerance = torch.where(is_rounded, max_error, tolerance)
    return tolerance


def _is_in_unit_range(scores: Tensor) -> Tensor:
    """NaN counts as in range, since the callers of `convert_to_logits` report it."""
    return ~((scores < -_RANGE_TOLERANCE) | (scores > 1 + _RANGE_TOLERANCE)).any()


def _has_max_sum(scores: Tensor, total: int, min_tolerance: float = 0) -> Tensor:
    """Whether every row is non-negative and, rounding aside, sums to `total` or less."""
    probabilities = scores.detach() / total
    excess = probabilities.sum(1).nan_to_num().max() - 1
    is_within_total = excess <= max(min_tolerance, 1e-3)
    if not (scores.is_cpu and is_within_total):
        is_within_total |= excess <= _get_rounding_tolerance(probabilities)
    return _is_in_unit_range(probabilities) & is_within_total


def _has_sum(scores: Tensor, total: int) -> bool:
    """Whether every row is non-negative and, rounding aside, sums to `total`."""
    probabilities = scores / total
    deviation = (probabilities.sum(1) - 1).abs().max().item()
    return bool(
        _is_in_unit_range(probabilities) & (deviation <= _get_rounding_tolerance(probabilities))
    )


def _raise_ambiguous(description: str) -> NoReturn:
    raise InputError(f"victim's scores {description}. {_OUTPUT_HINT}")


def _infer_total(scores: Tensor, extreme_scores: Iterable[Tensor]) -> int | None:
    """Return what `scores` [batch, classes] sum to if they are probabilities; None for logits."""
    require_no_nan(scores.numpy())
    zero_fraction = (scores == 0).float().mean().item()
    is_truncated = 0.5 <= zero_fraction < 1  # All but the top-k probabilities are set to 0.
    if _has_sum(scores, 1) or (is_truncated and _has_max_sum(scores, 1)):
        return 1
    if _has_sum(scores, 100):
        return 100
    if not _is_in_unit_range(scores):
        if is_truncated and scores.shape[1] >= 10 and _has_max_sum(scores, 100):
            _raise_ambiguous("are mostly 0, like top-k percentages")
        return None
    if not all(map(_is_in_unit_range, extreme_scores)):
        return None
    if 0 < zero_fraction < 1 and _has_max_sum(scores, 1):
        return 1
    _raise_ambiguous("lie in [0, 1], but do not sum to 1")


def _pad_scores(rows: list[TopK]) -> Tensor:
    """Return the listed scores as [batch, k], with 0 after those of shorter rows."""
    scores = [torch.tensor(row.scores, dtype=torch.float32) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(scores, batch_first=True)


def _detect_top_k_format(
    rows: list[TopK],
    kind: OutputKind | None,
    classes: Classes | None,
    extreme_scores: Iterable[Tensor],
) -> OutputFormat:
    if classes is None:
        raise InputError(
            "victim returns labels or top-k classes, so the class count is unknown: pass the "
            "names or the count, as Victim(model, classes=...) or --classes"
        )
    scores = _pad_scores(rows)
    is_inferred = kind is None
    if scores.shape[1] == 0:
        return OutputFormat(
            kind or "probabilities",
            classes.count,
            "label",
            is_partial=True,
            is_inferred=is_inferred,
        )
    require_no_nan(scores.numpy())
    if kind is None:
        kind = _infer_top_k_kind(scores, classes.count, extreme_scores)
    total = 100 if kind == "probabilities" and not _is_in_unit_range(scores) else 1
    feedback: Literal["top5", "scores"] = "top5" if scores.shape[1] <= 5 else "scores"
    return OutputFormat(
        kind, classes.count, feedback, is_partial=True, total=total, is_inferred=is_inferred
    )


def _infer_top_k_kind(
    scores: Tensor, class_count: int, extreme_scores: Iterable[Tensor]
) -> OutputKind:
    """`scores` [batch, k] are those of the listed classes."""
    if _has_max_sum(scores, 1, _TOP_K_SUM_TOLERANCE):
        return "probabilities"
    if _is_in_unit_range(scores):
        if all(map(_is_in_unit_range, extreme_scores)):
            _raise_ambiguous("lie in [0, 1], but sum to more than 1")
        return "logits"

    def can_be_percentages(values: Tensor) -> bool:
        # No unlisted class can have more than the last listed one.
        max_sums = values.sum(1) + (class_count - values.shape[1]) * values.amin(1)
        reaches_total = bool((max_sums >= 100 * (1 - _TOP_K_SUM_TOLERANCE)).all())
        return reaches_total and bool(_has_max_sum(values, 100, _TOP_K_SUM_TOLERANCE))

    if _has_sum(scores, 100):
        return "probabilities"
    if can_be_percentages(scores) and all(
        _has_max_sum(values, 100, _TOP_K_SUM_TOLERANCE) for values in extreme_scores
    ):
        _raise_ambiguous("may be top-k percentages or logits")
    return "logits"


def _convert_scores(scores: Tensor, output_format: OutputFormat) -> Tensor:
    """Return the logits of `scores` [batch, n], which may be those of the top-k classes only."""
    if output_format.kind == "logits":
        return _replace_negative_infinity(scores)
    values = scores.detach()
    if scores.is_cpu:
        _validate_probabilities(values, output_format)
    else:  # Raising would wait for the accelerator. The callers report NaN when they read scores.
        is_valid = _has_prediction(values) & _matches_format(values, output_format)
        scores = torch.where(is_valid, scores, math.nan)
    logits = scores.clamp(min=MIN_PROBABILITY).log()
    if output_format.kind == "sigmoid":
        return logits - (1 - scores).clamp(min=2**-25).log()
    return logits


def _replace_negative_infinity(logits: Tensor) -> Tensor:
    """A log-probability of -inf is valid. It becomes a finite value below the rest of its row."""
    if logits.is_cpu and not np.count_nonzero(np.isinf(logits.numpy(force=logits.requires_grad))):
        return logits
    is_impossible = logits == -math.inf
    has_no_prediction = is_impossible.all(1, keepdim=True)
    if logits.is_cpu and has_no_prediction.any():
        raise InputError(
            "victim returned -inf for every class of an image, so it has no prediction"
        )
    lowest = logits.detach().masked_fill(is_impossible, 0).amin(1, keepdim=True)
    replacement = (lowest - 1).clamp(max=MIN_LOG_PROBABILITY)
    # A test on an accelerator would wait for it. The callers report NaN when they read the scores.
    return torch.where(is_impossible, replacement.masked_fill(has_no_prediction, math.nan), logits)


def _has_prediction(probabilities: Tensor) -> Tensor:
    """Whether no row is all 0."""
    return ~(probabilities.abs() <= MIN_PROBABILITY).all(1).any()


def _matches_format(scores: Tensor, output_format: OutputFormat) -> Tensor:
    """Whether `scores` are within the range of the format's probabilities."""
    if output_format.is_inferred:
        tolerance = _TOP_K_SUM_TOLERANCE if output_format.is_partial else 0
        return _has_max_sum(scores, output_format.total, tolerance)
    # Only the ratios of a full row of probabilities matter, so it may have any scale.
    has_upper_bound = output_format.kind == "sigmoid" or output_format.is_partial
    return _is_in_unit_range(
        scores / output_format.total if has_upper_bound else scores.clamp(max=1)
    )


def _validate_probabilities(scores: Tensor, output_format: OutputFormat) -> None:
    if not _has_prediction(scores):
        raise InputError("victim returned 0 for every class of an image, so it has no prediction")
    if _matches_format(scores, output_format):
        return
    if output_format.is_inferred:
        raise InputError(
            f"victim's first scores were like probabilities; these are not. {_OUTPUT_HINT}"
        )
    raise InputError(
        f"output is {output_format.kind!r}, but victim returned scores from "
        f"{scores.min():.3g} to {scores.max():.3g}"
    )


def _convert_top_k(row: TopK, output_format: OutputFormat, classes: Classes) -> Tensor:
    """Return logits [classes]. Every unlisted class ranks below every listed one."""
    if row.scores:
        scores = torch.tensor([row.scores], dtype=torch.float32)
        listed_logits = _convert_scores(scores, output_format)[0].tolist()
        unlisted_logit = _compute_unlisted_logit(row, listed_logits, output_format)
    else:
        listed_logits = [0.0]
        unlisted_logit = MIN_LOG_PROBABILITY

    logits_by_indices = defaultdict(list)
    for label, logit in zip(row.labels, listed_logits, strict=True):
        logits_by_indices[classes.find_indices(label, "the victim's output")].append(logit)
    logits = np.full(classes.count, unlisted_logit, np.float32)
    for indices, values in logits_by_indices.items():
        if len(indices) > 1 and max(values) == max(listed_logits):
            raise InputError(
                f"victim predicted {classes.get_name(indices[0])!r}, which is the name of classes "
                f"{' and '.join(map(str, indices))}: make it return indices or unique names"
            )
        # Classes that have one name divide its probability equally.
        divisor = max(len(indices), len(values))
        logits[list(indices)] = np.logaddexp.reduce(values) - math.log(divisor)
    return torch.from_numpy(logits)


def _compute_unlisted_logit(
    row: TopK, listed_logits: list[float], output_format: OutputFormat
) -> float:
    """Unlisted classes divide the remaining probability, where that is known."""
    if output_format.kind != "probabilities":
        return min(listed_logits) + MIN_LOG_PROBABILITY
    unlisted_count = max(1, output_format.class_count - len(row.scores))
    remainder = output_format.total - sum(row.scores)
    return math.log(max(min(remainder / unlisted_count, min(row.scores) / 2), MIN_PROBABILITY))
