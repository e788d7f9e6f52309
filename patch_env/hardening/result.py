"""The result of `harden_model`, and whether it is a regression."""

from pathlib import Path

from patch_env.config import Config
from patch_env.hardening.directory import Estimate
from patch_env.hardening.measurement import Accuracy
from patch_env.hardening.settings import HardeningSettings


class HardeningResult(Config):
    """What `hardening.json` stores, and the paths of the weights, which it does not.

    Attributes:
        settings: with the learning rate resolved.
        before, after: on the held-out images, of the weights in `initial_path` and `model_path`.
        best_step: the number of training steps behind `model_path`.
        removed_class_count: the classes that `restrict_classes` removed from both.
    """

    settings: HardeningSettings
    before: Accuracy
    after: Accuracy
    estimates: tuple[Estimate, ...]
    best_step: int
    training_image_count: int
    held_out_image_count: int
    removed_class_count: int
    model_path: Path
    initial_path: Path

    def find_regression(self, max_clean_drop: float) -> str | None:
        """Describe how the model got worse, or return None. `max_clean_drop` is in points."""
        before = self.before
        after = self.after
        if after.certified < before.certified:
            return f"certified accuracy fell from {before.certified:.1%} to {after.certified:.1%}"
        has_gain = after.certified > before.certified
        allowed_drop = max_clean_drop if has_gain else 0
        if round(100 * (before.clean - after.clean), 6) <= allowed_drop:
            return None
        reason = (
            f"over --max-clean-drop {max_clean_drop:g}" if has_gain else "for no certified gain"
        )
        return f"clean accuracy fell from {before.clean:.1%} to {after.clean:.1%}, {reason}"


class RegressionError(RuntimeError):
    """The hardened model is worse than the initial one. `result` has both models' accuracy."""

    def __init__(self, message: str, result: HardeningResult | None = None) -> None:
        super().__init__(message)
        self.result = result
