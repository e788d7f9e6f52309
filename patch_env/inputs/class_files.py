"""Reads the arguments `classes` and `class_map`, from Python values or from files."""

import os
import re
from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any

from patch_env.errors import InputError, require_count
from patch_env.inputs.class_tables import (
    IndexedName,
    is_index_range,
    parse_json_lines,
    parse_names,
    read_lines,
    sort_by_index,
    strip_quotes,
)
from patch_env.inputs.classes import Classes, ClassLike, get_imagenet_classes
from patch_env.inputs.files import PathLike

ClassesLike = Collection[str] | Mapping[str, int] | Mapping[int, str] | PathLike | int
"""Names in order, a mapping between names and indices, a file of names, or a count."""

ClassMapLike = Mapping[ClassLike, ClassLike] | PathLike

MAX_CLASS_COUNT = 1_000_000
_WORDNET_ID = re.compile(r"n\d{8}")
_PAIR_SEPARATOR = re.compile(r"->|[,;:=|\t]")
_QUOTED_CELL = re.compile(r'"[^"]*"')


def read_classes(source: ClassesLike) -> Classes:
    if isinstance(source, str) and source.strip().isdecimal():
        source = int(source)
    if isinstance(source, str | os.PathLike):
        description = f"classes {source}"
        lines = read_lines(source, "classes")
        content = parse_json_lines(lines, description)
        collection = parse_names(lines, description) if content is None else content
    elif isinstance(source, Collection):
        description = "classes"
        collection = source
    else:
        count = require_count("classes", source, MAX_CLASS_COUNT, 2)
        return get_imagenet_classes() if count == 1000 else Classes(count)

    names = _list_names(collection, description)
    if len(names) < 2:
        raise InputError(f"{description} must hold at least 2 names; got {len(names)}")
    return Classes(len(names), names)


def _list_names(collection: Collection[Any], description: str) -> list[str]:
    if isinstance(collection, set | frozenset):
        raise InputError(f"{description} must be in index order, which a set does not keep")
    if not isinstance(collection, Mapping):
        return [_format_name(name, description) for name in collection]
    for key in ("id2label", "names", "classes", "labels"):  # A configuration that holds the names.
        if isinstance(collection.get(key), list | Mapping):
            return _list_names(collection[key], description)

    # Where both sides are numbers, integers are the indices. JSON's keys are always strings.
    by_key = list(collection.items())
    by_value = [(value, key) for key, value in by_key]
    has_integer_keys = all(isinstance(key, Integral) for key in collection)
    has_integer_values = all(isinstance(value, Integral) for value in collection.values())
    readings = (
        [by_value, by_key] if has_integer_values and not has_integer_keys else [by_key, by_value]
    )
    candidates = [
        [IndexedName(int(index), _format_name(name, description)) for index, name in pairs]
        for pairs in readings
        if all(str(index).strip().isdecimal() for index, _ in pairs)
    ]
    if not candidates:
        raise InputError(f"{description} must map indices to names, or names to indices")
    consecutive = (
        entries for entries in candidates if is_index_range([e.class_index for e in entries])
    )
    return sort_by_index(next(consecutive, candidates[0]), description)


def _format_name(name: object, description: str) -> str:
    """A list holds synonyms, of which a WordNet id goes last so that it is not displayed."""
    if isinstance(name, list | tuple):
        synonyms = sorted(map(str, name), key=lambda synonym: bool(_WORDNET_ID.fullmatch(synonym)))
        return ", ".join(synonyms)
    if name is None or isinstance(name, Mapping):
        raise InputError(f"{description} must hold class names; got {name!r:.100}")
    return str(name).strip()


def read_class_map(source: ClassMapLike, classes: Classes) -> dict[int, int]:
    """Return ImageNet's index for some indices of `classes`.

    A file holds a JSON object, or a pair on each line, as in `cat, tabby`.
    """
    pairs = list(source.items()) if isinstance(source, Mapping) else _read_pairs(source, classes)
    class_map: dict[int, int] = {}
    for victim_class, imagenet_class in pairs:
        index = classes.get_index(victim_class, "a class in class_map")
        imagenet_index = get_imagenet_classes().get_index(
            imagenet_class, f"ImageNet's class for {victim_class} in class_map"
        )
        if class_map.setdefault(index, imagenet_index) != imagenet_index:
            raise InputError(f"class_map has two of ImageNet's classes for {victim_class}")
    if not class_map:
        raise InputError(f"class_map holds none of the victim's classes: {source}")
    return class_map


def _read_pairs(path: PathLike, classes: Classes) -> list[tuple[ClassLike, ClassLike]]:
    lines = read_lines(path, "class_map")
    content = parse_json_lines(lines, f"class_map {path}")
    if isinstance(content, dict):
        return list(content.items())
    pairs = [_split_pair(line) for line in lines]
    headers = []
    for pair in pairs:  # A title or a header row names no class.
        if any(classes.has_class(cell) or get_imagenet_classes().has_class(cell) for cell in pair):
            break
        headers.append(pair)
    pairs = [pair for pair in pairs if pair not in headers]
    is_imagenet_first = headers and "imagenet" in headers[-1][0].casefold() and headers[-1][1]
    return [(second, first) if is_imagenet_first else (first, second) for first, second in pairs]


def _split_pair(line: str) -> tuple[str, str]:
    """Split at the first separator that is not within a quoted first cell."""
    line = line.strip(" \t,;|")
    quoted_cell = _QUOTED_CELL.match(line)
    separator = _PAIR_SEPARATOR.search(line, quoted_cell.end() if quoted_cell else 0)
    if separator is None:
        return strip_quotes(line), ""
    return strip_quotes(line[: separator.start()]), strip_quotes(line[separator.end() :])
