"""What an attack returns, and its verification."""

from dataclasses import dataclass, field, fields
from functools import reduce
from typing import Any, Literal, NamedTuple

from PIL import Image
from torch import Tensor

from patch_env.inputs.images import ImageLike, ResizeConfig, open_image, to_pil, to_pixels
from patch_env.objective import Goal
from patch_env.patches import Canvas, Patches
from patch_env.scoring.randomness import predict_class
from patch_env.spaces.space import PatchRecord
from patch_env.victims.victim import Victim

Status = Literal["success", "failure", "already_wrong"]


class Verification(NamedTuple):
    """What the eager float32 model says of an attacked image."""

    status: Status
    prediction: int
    probability: float

    @classmethod
    def from_prediction(cls, goal: Goal, prediction: int, probability: float) -> Verification:
        status: Status = "success" if goal.is_reached_by(prediction) else "failure"
        return cls(status, prediction, probability)


class Progress(NamedTuple):
    """The state of an attack after one batch."""

    queries: int
    mean_reward: float
    best_reward: float


@dataclass(frozen=True)
class Result:
    """The outcome of one attack, verified on the eager float32 model.

    Attributes:
        status: "success", "failure" or "already_wrong".
        target: None if untargeted.
        prediction, probability: the victim's top class for `image`, and its probability.
        queries: all that were spent.
        first_success: which query first succeeded, from 1.
        reward: Eq. 6 for `image`; None if nothing was scored.
        area: the fraction of the image that the patches cover.
        patches: in painting order, each with its `box` (top, left, height, width) and its fill.
        dictionary: the name of the one that the textures came from.
        precision: of the queries that steered the search.
        white_box: whether the patches draw on the victim's gradients or on its architecture.
        image, clean: the best placement and the image without it, at the victim's size.
        surrogates: the models whose gradients the agent could follow, by name.
        history: one entry for each batch.
    """

    status: Status
    label: int
    target: int | None
    clean_prediction: int
    prediction: int
    probability: float
    queries: int
    first_success: int | None
    forward_passes: int
    gradient_calls: int
    reward: float | None
    area: float
    seconds: float
    patches: list[PatchRecord]
    dictionary: str | None
    precision: str
    white_box: bool
    image: Image.Image = field(repr=False)
    clean: Image.Image = field(repr=False)
    history: list[Progress] = field(repr=False)
    _candidates: tuple[Patches, ...] = field(repr=False, compare=False)
    _framing: ResizeConfig = field(repr=False)
    surrogates: list[str] = field(default_factory=list)

    @property
    def success(self) -> bool:
        return self.status == "success"

    def apply(self, image: ImageLike) -> Image.Image:
        """Return another image, preprocessed for the victim, with the same patches."""
        canvas = Canvas(to_pixels(self._framing(open_image(image))))
        return to_pil(reduce(Canvas.apply_patches, self._candidates, canvas).pixels)

    def record(self) -> dict[str, Any]:
        """Return every field but the images, the history and empty `surrogates`, as JSON types."""
        record = {item.name: getattr(self, item.name) for item in fields(self) if item.repr}
        if not self.surrogates:
            del record["surrogates"]
        return record


def verify_result(
    victim: Victim, pixels: Tensor, goal: Goal, is_random: bool = False
) -> Verification:
    """Return the status, class and probability that the eager float32 model gives `pixels`."""
    return Verification.from_prediction(goal, *predict_class(victim, pixels, is_random))
