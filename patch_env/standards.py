"""The standard settings: named attack episodes, so that two papers' results can be compared."""

from patch_env.config import Config


class Standard(Config):
    """Up to `patches` texture squares of `percent` of the image each, within `queries`."""

    victim: str
    targeted: bool
    patches: int
    percent: int
    queries: int

    def to_env_arguments(self) -> dict[str, object]:
        """Return the arguments of `TexturePatch-v0`."""
        return {
            "victim": self.victim,
            "targeted": self.targeted,
            "patches": self.patches,
            "patch_area": self.percent / 100,
            "episode": "attack",
            "max_queries": self.queries,
        }

    def to_attack_settings(self) -> dict[str, object]:
        """Return the fields of `AttackSettings` that this standard fixes."""
        return {
            "victim": self.victim,
            "targeted": self.targeted,
            "preset": f"TPA_N{self.patches}_{self.percent}%",
            "budget": self.queries,
        }


STANDARDS = {
    "Fast": Standard(
        victim="timm:test_resnet.r160_in1k", targeted=False, patches=2, percent=1, queries=32
    ),
    "Small": Standard(victim="resnet50", targeted=False, patches=1, percent=2, queries=64),
    "Targeted": Standard(victim="resnet50", targeted=True, patches=2, percent=4, queries=128),
    "Paper": Standard(victim="resnet50", targeted=True, patches=10, percent=4, queries=50_000),
}
