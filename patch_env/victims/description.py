"""What is known about a victim once it has been probed."""

from dataclasses import dataclass

import torch

from patch_env.inputs.classes import Classes
from patch_env.objective import Feedback
from patch_env.victims.output_format import OutputFormat
from patch_env.victims.preprocessing import Preprocessing


@dataclass(frozen=True)
class VictimDescription:
    """The result of `Victim.probe`.

    Attributes:
        output_format: how to read the model's return value as logits.
        feedback: the most that a query reveals: "scores", "top5" or "label".
        is_random: whether two calls on one image can give different outputs.
    """

    preprocessing: Preprocessing
    classes: Classes
    output_format: OutputFormat
    feedback: Feedback
    device: torch.device
    is_random: bool
