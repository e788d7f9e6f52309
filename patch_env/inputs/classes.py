"""A victim's classes, looked up by index, name or WordNet id."""

import difflib
import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import SupportsInt
from unicodedata import normalize

from patch_env.errors import InputError, require_count

IMAGENET = "imagenet"
_NUMERAL = re.compile(r"(?P<integer>[+-]?\d+)([.,]0*)?")  # Spreadsheets save 7 as 7.0 or 7,0.


@dataclass(frozen=True)
class DatasetLabel:
    """A label as a dataset numbers it: an index into the dataset's own class `names`."""

    number: int  # Stored task hashes include this class's repr.
    names: tuple[str, ...] = field(repr=False)


ClassLike = SupportsInt | str | DatasetLabel
"""A class's index, name or WordNet id."""


def unwrap_scalar(value: ClassLike) -> ClassLike:
    """Return the number in an array or tensor of shape () or (1,), and others unchanged."""
    is_scalar = getattr(value, "shape", None) in ((), (1,))
    return value.item() if is_scalar and hasattr(value, "item") else value


def _normalise_case_and_spacing(name: str) -> str:
    """Remove differences in case, whitespace and underscores."""
    return " ".join(name.replace("_", " ").casefold().split())


def _normalise_name(name: str) -> str:
    """Normalise case and spacing, and compose accents, which macOS decomposes."""
    return normalize("NFC", _normalise_case_and_spacing(name))


class Classes:
    """`count` classes, which may be unnamed.

    Args:
        names: one for each class. Each may list synonyms between commas.
        wordnet_ids: one for each class.
        definitions: distinguish classes that have the same name, in error messages.
    """

    def __init__(
        self,
        count: int,
        names: Sequence[str] = (),
        wordnet_ids: Sequence[str] = (),
        definitions: Sequence[str] = (),
    ) -> None:
        self.count = count
        self.names = list(names)
        self._wordnet_ids = list(wordnet_ids)
        self._definitions = list(definitions or names)
        self._dataset_mappings: dict[tuple[str, ...], list[int]] = {}

    @cached_property
    def identity(self) -> str:
        """Equal for two victims whose indices mean the same, as far as can be known."""
        if not self.names:
            return f"{self.count} unnamed"
        if self.count == 1000 and self._count_imagenet_names() > 500:
            return IMAGENET  # Published lists of its names differ in a few words.
        digest = hashlib.sha256(
            "\n".join(map(_normalise_case_and_spacing, self.names)).encode()
        ).hexdigest()
        return f"{self.count} named {digest[:12]}"

    def matches_identity(self, identity: str) -> bool:
        """Whether the indices of the classes with that `identity` can refer to these."""
        # Without names on both sides, only the class counts can be compared.
        has_unnamed_side = f"{self.count} unnamed" in (identity, self.identity)
        has_same_count = identity.startswith(f"{self.count} ")
        return identity == self.identity or (has_unnamed_side and has_same_count)

    def get_name(self, index: int) -> str:
        """Return the first synonym of class `index`, or the index if classes are unnamed."""
        return self.names[index].split(",")[0] if self.names else str(index)

    def get_index(self, value: ClassLike, argument: str) -> int:
        """Return the one class that `value` refers to. Error messages call it `argument`."""
        indices = self.find_indices(value, argument)
        if len(indices) > 1:
            candidates = " or ".join(
                f"{self.format_index(index)} ({self._definitions[index]})" for index in indices
            )
            raise InputError(f"{argument} {value!r} is ambiguous; pass its index: {candidates}")
        return indices[0]

    def find_indices(self, value: ClassLike, argument: str) -> tuple[int, ...]:
        """Return every class that `value` may refer to. Error messages call it `argument`.

        An integer is an index. A string is a name if any class has it, and else may spell an index.
        """
        if isinstance(value, DatasetLabel):
            if value.names not in self._dataset_mappings:
                self._dataset_mappings[value.names] = self._map_dataset_classes(value.names)
            return (self._dataset_mappings[value.names][value.number],)
        value = unwrap_scalar(value)
        if isinstance(value, str):
            if indices := self._find_by_name(value):
                return tuple(indices)
            value = self._parse_index(value, argument)
        return (require_count(argument, value, self.count - 1, 0),)

    def has_class(self, text: str) -> bool:
        """Whether `text` is a class's name, or is written like an index."""
        return bool(self._find_by_name(text) or _NUMERAL.fullmatch(text.removeprefix("#")))

    def format_index(self, index: int, width: int = 1) -> str:
        """Return `index`, zero-padded to `width` digits, as text that is never read as a name."""
        prefix = "#" if self._has_conflicting_numerals else ""
        return f"{prefix}{index:0{width}}"

    @cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        """The classes that have each normalised name, synonym and WordNet id."""
        indices = defaultdict(list)
        for index, name in enumerate(self.names):
            synonyms = [name, *name.split(","), *self._wordnet_ids[index : index + 1]]
            for synonym in set(map(_normalise_name, synonyms)):
                indices[synonym].append(index)
        return dict(indices)

    @cached_property
    def _has_conflicting_numerals(self) -> bool:
        """Whether one class's name is a number that is the index of another class."""
        return any(
            name.isdecimal() and int(name) < self.count and indices != [int(name)]
            for name, indices in self._indices_by_name.items()
        )

    def _count_imagenet_names(self) -> int:
        """Count the classes that have a synonym of ImageNet's class with the same index."""
        imagenet_indices = get_imagenet_classes()._indices_by_name
        return sum(
            any(index in imagenet_indices.get(_normalise_name(s), ()) for s in name.split(","))
            for index, name in enumerate(self.names)
        )

    def _find_by_name(self, name: str) -> list[int]:
        """Return the classes that match `name`. An exact name takes precedence over synonyms."""
        indices = self._indices_by_name.get(_normalise_name(name), [])
        if not indices and (numeral := _NUMERAL.fullmatch(name.strip())):
            indices = self._indices_by_name.get(numeral["integer"], [])
        return [index for index in indices if self.names[index] == name] or indices

    def _parse_index(self, text: str, argument: str) -> int:
        """Return the index in `text`, which is no class's name: "7", "7.0" or "#7"."""
        text = text.strip()
        if numeral := _NUMERAL.fullmatch(text.removeprefix("#")):
            if self._has_conflicting_numerals and not text.startswith("#"):
                raise InputError(
                    f"{argument} {text!r} is not one of the victim's class names, which include "
                    f"numbers. Write an index as '#{text}', or pass it as an int"
                )
            return int(numeral["integer"])
        suggestions = difflib.get_close_matches(_normalise_name(text), self._indices_by_name)
        hint = f". Did you mean {' or '.join(map(repr, suggestions))}?" if suggestions else ""
        expected = f"an index from 0 to {self.count - 1}"
        if self.names:
            expected += " or a class name"
        raise InputError(f"{argument} must be {expected}; got {text!r}{hint}")

    def _map_dataset_classes(self, dataset_names: tuple[str, ...]) -> list[int]:
        """Return the victim's index for each of a dataset's classes.

        They are matched by name or number. Failing that, a dataset with as many classes as the
        victim keeps its own order, unless a name or a number contradicts it. Any other raises.
        """
        matches: dict[int, int] = {}
        for dataset_index, name in enumerate(dataset_names):
            if self.has_class(name):
                with suppress(InputError):
                    matches[dataset_index] = self.get_index(name, "label")
        is_complete = len(matches) == len(dataset_names)
        has_same_count = len(dataset_names) == self.count
        has_only_numbers = not self.names and all(map(_NUMERAL.fullmatch, dataset_names))
        # A model trained on this dataset uses its lexicographic order, in which 10 precedes 2.
        may_have_dataset_order = has_same_count and has_only_numbers
        if is_complete and not may_have_dataset_order:
            return list(matches.values())
        if has_only_numbers:  # They need not be indices: they may count from 1.
            numbers = [int(name.replace(",", ".").partition(".")[0]) for name in dataset_names]
            agrees_with_order = numbers == sorted(numbers)
        else:
            agrees_with_order = all(key == index for key, index in matches.items())
        if has_same_count and agrees_with_order:
            return list(range(self.count))
        examples = ", ".join(dataset_names[:5]) + (", ..." if len(dataset_names) > 5 else "")
        raise InputError(
            f"cannot map the {len(dataset_names)} classes of tasks ({examples}) to the victim's "
            f"{self.count}. Pass the victim's names in its order, "
            "as Victim(model, classes=[...]), or give the dataset a target_transform"
        )


def detect_off_by_one_labels(differences: Sequence[int]) -> str | None:
    """Return a warning if 60% of `differences`, and two at least, are all 1 or all -1.

    Each difference is a label minus its clean prediction.
    """
    for shift in (1, -1):
        count = differences.count(shift)
        if count >= max(2, 0.6 * len(differences)):
            return (
                f"{count} of {len(differences)} labels are off by one ({shift:+}) from the "
                "predictions: classes must be numbered from 0"
            )
    return None


@cache
def get_imagenet_classes(subset: str = "imagenet-1k") -> Classes:
    from timm.data import ImageNetInfo  # Slow to import, and users' own victims seldom need it.

    info = ImageNetInfo(subset)
    names = [info.index_to_description(index) for index in range(info.num_classes())]
    definitions = list(info.label_descriptions(detailed=True))
    return Classes(len(names), names, info.label_names(), definitions)
