"""The victim's class for unpatched images, in one batch."""

from collections.abc import Sequence

from patch_env.patches import Canvas, Patches
from patch_env.scoring.randomness import predict_class
from patch_env.scoring.scorer import Scorer
from patch_env.victims.outputs import require_no_nan
from patch_env.victims.victim import Victim


def classify_canvases(victim: Victim, scorer: Scorer, canvases: Sequence[Canvas]) -> list[int]:
    """Return the class of each of `canvases`, which have one size. `scorer` is in float32."""
    if victim.probe(canvases[0].pixels).is_random:
        votes = [predict_class(victim, canvas.pixels, is_random=True) for canvas in canvases]
        return [prediction for prediction, _ in votes]
    no_patches = Patches.create_empty()[[0] * len(canvases)]
    logits = scorer.score(canvases, no_patches).logits.cpu()
    require_no_nan(logits.log_softmax(1).numpy())
    return logits.argmax(1).tolist()
