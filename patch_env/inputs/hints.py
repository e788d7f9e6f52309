"""What earlier work on an image has found, from which a white-box attack may start."""

from dataclasses import dataclass

from patch_env.patches import Patches


@dataclass(frozen=True)
class AttackHints:
    """They only guide a search: no success depends on their being right.

    Attributes:
        patches: where earlier attacks came closest, best first. Each is one square on the CPU.
        vulnerable_masks: masks of PatchCleanser that are in a pair with a wrong label. It is empty
            for a certified image, and None if it is unknown.
    """

    patches: tuple[Patches, ...] = ()
    vulnerable_masks: tuple[int, ...] | None = None
