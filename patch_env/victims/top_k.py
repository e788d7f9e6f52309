"""Parses outputs that hold only a label, or the top-k classes, for each image."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor

from patch_env.errors import InputError

_SCORE_KEYS = ("score", "confidence", "conf", "probability", "prob", "logit")


class TopK(NamedTuple):
    """One image's listed classes, as indices or names. `scores` is empty for a label alone."""

    labels: list[int | str]
    scores: list[float]


def parse_top_k(output: Any, batch_size: int) -> list[TopK] | None:
    """Return each image's classes, or None if `output` is in no label or top-k form."""
    is_sequence = isinstance(output, list | tuple)
    if is_sequence and output and _get_matrix_kind(output[0]):
        rows = _parse_matrix_pair(output)
    elif is_sequence or getattr(output, "ndim", 0) == 1:
        rows = [_parse_row(_to_python(row)) for row in output]
    else:
        return None
    parsed_rows = [row for row in rows if row is not None]
    return parsed_rows if len(parsed_rows) == len(rows) == batch_size else None


def _to_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_label(value: object) -> bool:
    return isinstance(value, str | int) and not isinstance(value, bool)


def _get_matrix_kind(value: Any) -> str | None:
    """Return NumPy's letter for the dtype of a 2-D tensor or array, and None for anything else."""
    if getattr(value, "ndim", 0) != 2:
        return None
    if isinstance(value, Tensor):
        return "f" if value.is_floating_point() else "i"
    return value.dtype.kind


def _parse_matrix_pair(output: Sequence[Any]) -> list[TopK | None]:
    """Parse scores and indices [batch, k] in either order, as `torch.topk` returns them."""
    matrices = {_get_matrix_kind(matrix): matrix for matrix in output}
    if len(output) != 2 or matrices.keys() != {"f", "i"} or output[0].shape != output[1].shape:
        return []
    return list(map(TopK, matrices["i"].tolist(), matrices["f"].tolist(), strict=True))


def _parse_row(row: Any) -> TopK | None:
    if _is_label(row):
        return TopK([row], [])
    if isinstance(row, Mapping):
        return _parse_records([row]) if "label" in row else _parse_pairs(list(row.items()))
    if not isinstance(row, list | tuple) or not row:
        return None
    if all(isinstance(entry, Mapping) for entry in row):
        return _parse_records(row)
    return _parse_pairs(row)


def _parse_pairs(pairs: Sequence[Any]) -> TopK | None:
    """Parse (label, score) pairs."""
    if not pairs or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        return None
    labels = [_to_python(label) for label, _ in pairs]
    try:
        scores = [float(score) for _, score in pairs]
    except TypeError, ValueError, RuntimeError:
        return None
    return TopK(labels, scores) if all(map(_is_label, labels)) else None


def _parse_records(records: Sequence[Mapping[str, Any]]) -> TopK | None:
    """Parse dicts such as {"label": "cat", "score": 0.9}."""
    common_keys = [key for key in records[0] if all(key in record for record in records)]
    if "label" in common_keys:
        keys = {str(key).casefold(): key for key in common_keys}
        if score_key := next((keys[name] for name in _SCORE_KEYS if name in keys), None):
            return _parse_pairs([(record["label"], record[score_key]) for record in records])
        # Any other real number may be a score under a name that is not known here.
        has_floats = any(
            isinstance(value, Real) and not isinstance(value, int) for value in records[0].values()
        )
        if len(records) == 1 and not has_floats:
            return _parse_row(_to_python(records[0]["label"]))
    raise InputError(
        f"victim returned dicts with the keys {', '.join(map(str, records[0]))}; each must have "
        f"'label' and one of {', '.join(map(repr, _SCORE_KEYS))}"
    )
