"""Eq. 6 of the PatchAttack paper: the reward, the success criterion, and what feedback reveals."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import log_expit
from torch import Tensor

from patch_env.patches import to_device

UNTARGETED = -1
"""The target of an untargeted goal."""

Feedback = Literal["scores", "top5", "label"]
FEEDBACKS: tuple[Feedback, ...] = get_args(Feedback)
"""What a query may reveal, in decreasing order of information."""

MIN_LOG_PROBABILITY = -30.0
"""The log-probability assigned to a class that the feedback does not reveal."""


class Goal(NamedTuple):
    """A task's true class, and its target class or `UNTARGETED`."""

    label: int
    target: int

    def is_reached_by(self, prediction: int) -> bool:
        return prediction != self.label if self.target == UNTARGETED else prediction == self.target


class Responses(NamedTuple):
    """What the victim's outputs reveal about a batch of candidates. See `Scores`."""

    log_score: np.ndarray
    margin: np.ndarray
    success: np.ndarray

    def select_rows(self, rows: np.ndarray | slice) -> Responses:
        return Responses(*(values[rows] for values in self))

    def replace_rows(self, rows: np.ndarray, replacements: Responses) -> None:
        for values, new_values in zip(self, replacements, strict=True):
            values[rows] = new_values


@dataclass(frozen=True)
class Scores:
    """The result of a batch of queries. Every array is [batch].

    Attributes:
        reward: Eq. 6, `log_score - area_penalty`.
        log_score: ln p(target), or ln(1 - p(label)) if untargeted.
        area_penalty: covered pixels / sigma^2.
        margin: the target's logit minus the largest other one or, if untargeted, the largest
            other logit minus the label's.
        success: whether the top class is the target, or is not the label if untargeted.
        area: the fraction of the image that all patches cover, committed ones included.
    """

    reward: np.ndarray
    log_score: np.ndarray
    area_penalty: np.ndarray
    margin: np.ndarray
    success: np.ndarray
    area: np.ndarray

    def to_info(self) -> dict[str, np.ndarray]:
        """Return every array but the reward, by its key in an env's `info`."""
        info = vars(self).copy()
        del info["reward"]
        return info


SCORE_INFO_DTYPES: dict[str, type] = {
    "log_score": float,
    "area_penalty": float,
    "margin": float,
    "success": bool,
    "area": float,
}
"""The keys of `Scores.to_info`, with their types."""


_SIGNS = np.array([-1, 1], np.float32)


class _OneVersusRest:
    """Compares each goal's reference class with all other classes.

    The reference class is the target, whose probability an attack raises, or the label of an
    untargeted goal, whose probability it lowers. The methods take NumPy arrays, or tensors, through
    which gradients flow.

    Attributes:
        is_targeted, classes: [batch], whether each goal has a target, and its reference class.
    """

    def __init__(self, goals: ArrayLike) -> None:
        goals = np.asarray(goals)
        targets = goals[:, 1]
        self.is_targeted = targets != UNTARGETED
        self.classes = np.where(self.is_targeted, targets, goals[:, 0])
        self._sign = _SIGNS.take(self.is_targeted)

    def split_logits[Array: (np.ndarray, Tensor)](self, logits: Array) -> tuple[Array, Array]:
        """Return the reference logits [batch], and a copy of `logits` with -inf in their place."""
        if isinstance(logits, Tensor):
            columns = to_device(self.classes[:, None], logits.device)
            return logits.gather(1, columns)[:, 0], logits.scatter(1, columns, -np.inf)
        index = (np.arange(len(logits)), self.classes)
        other_logits = logits.copy()
        other_logits[index] = -np.inf
        return logits[index], other_logits

    def compute_lead[Array: (np.ndarray, Tensor)](
        self, reference_logit: Array, other_logit: Array
    ) -> Array:
        """Return the goal's lead [batch] over `other_logit`, an aggregate of the other classes.

        Their maximum gives the margin. Their log-sum-exp gives the log-odds of Eq. 6's p, which
        stay finite where 1 - p rounds to zero.
        """
        difference = reference_logit - other_logit
        if isinstance(difference, np.ndarray):
            return self._sign * difference
        return to_device(self._sign, difference.device) * difference


def compute_log_odds(logits: Tensor, goals: ArrayLike) -> Tensor:
    """Return the differentiable log-odds [batch] of Eq. 6's probability."""
    comparison = _OneVersusRest(goals)
    reference_logit, other_logits = comparison.split_logits(logits)
    return comparison.compute_lead(reference_logit, other_logits.logsumexp(1))


def compute_logit_gap(logits: Tensor, goals: ArrayLike) -> Tensor:
    """Return LaVAN's objective [batch]: the target's logit minus the label's.

    An untargeted goal takes the top class other than the label as its target.
    """
    comparison = _OneVersusRest(goals)
    reference_logit, other_logits = comparison.split_logits(logits)
    is_targeted = to_device(comparison.is_targeted, logits.device)
    labels = to_device(np.asarray(goals)[:, :1], logits.device)
    target_logit = torch.where(is_targeted, reference_logit, other_logits.amax(1))
    return target_logit - logits.gather(1, labels)[:, 0]


type _Statistics = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""Four arrays [batch] that determine a response: the top class; the reference logit; the largest
other logit, as float64; and the log-sum-exp of the other logits, as float64 (NaN if not finite).
"""

type _TopClasses = tuple[Tensor, Tensor]
"""The indices and the float64 log-probabilities [batch, 5] of the top classes, on the CPU."""


def _reduce_on_host(logits: np.ndarray, comparison: _OneVersusRest) -> _Statistics:
    """NumPy's overhead is a fraction of torch's, which dominates a small batch."""
    reference_logit, others = comparison.split_logits(logits)
    max_other = np.maximum.reduce(others, 1)
    max_other[np.isinf(max_other)] = np.nan
    others -= max_other[:, None]
    log_sum = np.log(np.add.reduce(np.exp(others, out=others), 1))
    max_other = max_other.astype(np.float64)
    return logits.argmax(1), reference_logit, max_other, max_other + log_sum


def _reduce_on_device(
    logits: Tensor, comparison: _OneVersusRest, needs_top_classes: bool
) -> tuple[_Statistics, _TopClasses | None]:
    """Download 4 or 14 numbers a row, in one transfer. They are float32, as MPS has no float64."""
    reference_logit, others = comparison.split_logits(logits)
    max_other = others.amax(1)
    log_sum = (others - max_other[:, None]).logsumexp(1)
    parts = [torch.stack([logits.argmax(1).float(), reference_logit, max_other, log_sum], 1)]
    if needs_top_classes:
        classes, top_logits = _select_top_classes(logits)
        parts += [classes.float(), top_logits]
    summary = torch.cat(parts, 1).cpu().double()
    top_class, reference, max_others, log_sums = summary[:, :4].numpy().T
    log_others = max_others + log_sums
    statistics = (top_class, reference, max_others, log_others)
    if not needs_top_classes:
        return statistics, None
    classes, top_logits = summary[:, 4:].chunk(2, 1)
    log_total = torch.logaddexp(torch.from_numpy(reference), torch.from_numpy(log_others))
    return statistics, (classes.long(), top_logits - log_total[:, None])


def _select_top_classes(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices and the values [batch, 5] of the top scores. Lower indices win ties."""
    ranked, classes = scores.sort(dim=1, descending=True, stable=True)
    return classes[:, :5], ranked[:, :5]


def compute_responses(logits: Tensor, goals: ArrayLike, feedback: Feedback = "scores") -> Responses:
    """Reduce `logits` [batch, classes], on their own device, to what `feedback` reveals.

    Args:
        goals: int [batch, 2], each row a `Goal`.

    Returns:
        Arrays [batch]. A row with NaN or infinite logits has a NaN `log_score`.
    """
    comparison = _OneVersusRest(goals)
    if logits.is_cpu:
        statistics = _reduce_on_host(logits.numpy(), comparison)
        top_classes = (
            _select_top_classes(logits.double().log_softmax(1)) if feedback == "top5" else None
        )
    else:
        statistics, top_classes = _reduce_on_device(logits, comparison, feedback == "top5")
    top_class, reference_logit, max_other, log_sum_others = statistics
    success = (top_class == comparison.classes) == comparison.is_targeted
    log_score = log_expit(comparison.compute_lead(reference_logit, log_sum_others))
    if feedback == "scores":
        return Responses(log_score, comparison.compute_lead(reference_logit, max_other), success)

    if top_classes is not None:
        revealed_score, margin = _score_top5(top_classes, logits.shape[1], comparison)
    else:
        revealed_score = np.where(success, 0, MIN_LOG_PROBABILITY)
        margin = np.where(success, 1.0, -1.0)
    return Responses(np.where(np.isnan(log_score), np.nan, revealed_score), margin, success)


def _score_top5(
    top_classes: _TopClasses, class_count: int, comparison: _OneVersusRest
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log score and the margin that the top five probabilities alone imply."""
    classes, log_probabilities = top_classes
    revealed = log_probabilities.new_full((len(classes), class_count), MIN_LOG_PROBABILITY)
    revealed.scatter_(1, classes, log_probabilities.clamp(min=MIN_LOG_PROBABILITY))
    reference, others = comparison.split_logits(revealed)
    log_complement = (-reference.expm1()).log().clamp(min=MIN_LOG_PROBABILITY)
    log_score = torch.where(torch.from_numpy(comparison.is_targeted), reference, log_complement)
    return log_score.numpy(), comparison.compute_lead(reference, others.amax(1)).numpy()


@dataclass(frozen=True)
class Objective:
    """Eq. 6's area term, for images of `image_pixel_count`. An infinite `sigma` turns it off."""

    image_pixel_count: int
    sigma: float

    def compute_scores(self, responses: Responses, pixel_counts: np.ndarray) -> Scores:
        """Return the scores of candidates that cover `pixel_counts` [batch] pixels."""
        log_score, margin, success = responses
        area_penalty = pixel_counts / self.sigma**2
        area = pixel_counts / self.image_pixel_count
        return Scores(log_score - area_penalty, log_score, area_penalty, margin, success, area)
