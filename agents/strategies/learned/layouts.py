"""Layouts, their geometry and their edits.

A layout is the texture patches of one query, in painting order.

A batch of layouts is int [count, slots, 5]. A layout with fewer patches than slots is padded at
the start with copies of its first patch, which paints the same image.
"""

from collections.abc import Hashable, Mapping

import numpy as np

from patch_env.agents.strategies.texture_mutation import (
    Mutation,
    perturb_actions,
    sample_indices,
    sample_mutations,
)
from patch_env.spaces.texture import TextureSpace

FIELDS = TextureSpace.fields

EDIT_PROBABILITIES = {"mutate": 0.5, "add": 0.2, "extend": 0.2, "contract": 0.05, "remove": 0.05}
"""The default probability of each edit of a layout.

mutate: change one patch. add: add a mutation of a patch that scored well. extend: add one next to
an existing patch. contract: move one patch towards another. remove: delete one patch.
"""

MUTATION_PROBABILITIES = {
    Mutation.KEEP: 0.35,
    Mutation.SMALL_STEP: 0.15,
    Mutation.LARGE_STEP: 0.2,
    Mutation.RESAMPLE: 0.3,
}
"""A mutation is sampled independently for a patch's position, texture and crop."""


def pad_layouts(layouts: np.ndarray, slot_count: int) -> np.ndarray:
    """Return the same layouts in `slot_count` slots, which must be enough for each of them."""
    slots = np.arange(layouts.shape[1] - slot_count, layouts.shape[1])
    return layouts.take(slots, 1, mode="clip")


def concatenate_layouts(*batches: np.ndarray) -> np.ndarray:
    """Concatenate batches of layouts, in the largest of their slot counts."""
    slot_count = max(batch.shape[1] for batch in batches)
    return np.concatenate([pad_layouts(batch, slot_count) for batch in batches])


def count_patches(layouts: np.ndarray) -> np.ndarray:
    """Return int [count]: the number of patches in each layout, without padding."""
    if layouts.shape[1] == 1:
        return np.ones(len(layouts), np.int64)
    is_leading_copy = np.logical_and.accumulate((layouts == layouts[:, :1]).all(2), axis=1)
    return layouts.shape[1] + 1 - is_leading_copy.sum(1)


def compute_visible_fractions(layouts: np.ndarray, patch_side: int) -> np.ndarray:
    """Return [count, slots]: the fraction of each patch that no later patch covers.

    A row's sum is the layout's area, in patches.
    """
    layout_count, slot_count = layouts.shape[:2]
    if slot_count == 1:
        return np.ones((layout_count, 1))
    # The patches' edges divide the image into cells, each of which shows one patch or none.
    # The layouts are the last axis, so that NumPy's inner loops are long.
    starts = np.ascontiguousarray(layouts[..., FIELDS.place].T, np.int32)  # [2, slots, count]
    edges = np.sort(np.concatenate([starts, starts + patch_side], 1), 1)
    offsets = edges[:, None, :-1] - starts[:, :, None]
    covers_row, covers_column = (offsets >= 0) & (offsets < patch_side)
    heights, widths = np.diff(edges, axis=1).astype(np.float32)
    uncovered_areas = heights[:, None] * widths
    visible_pixels = np.empty((layout_count, slot_count))
    for slot in reversed(range(slot_count)):
        visible_areas = uncovered_areas * (covers_row[slot, :, None] & covers_column[slot])
        visible_pixels[:, slot] = visible_areas.sum((0, 1))
        uncovered_areas -= visible_areas
    return visible_pixels / patch_side**2


def compute_image_key(layout: np.ndarray, patch_side: int) -> Hashable:
    """Return a key that ignores the hidden patches of `layout` and the order of disjoint ones."""
    (fractions,) = compute_visible_fractions(layout[None], patch_side).tolist()
    return frozenset(
        (*patch, fraction)
        for patch, fraction in zip(layout.tolist(), fractions, strict=True)
        if fraction
    )


def mutate_layouts(
    parents: np.ndarray,
    elite_patches: np.ndarray,
    space: TextureSpace,
    max_patches: int,
    rng: np.random.Generator,
    edit_probabilities: Mapping[str, float] = EDIT_PROBABILITIES,
) -> np.ndarray:
    """Return one random edit of each layout in `parents`.

    An edit that cannot apply, such as an addition at `max_patches`, becomes a mutation.

    Args:
        elite_patches: int [count, 5], patches that scored well. New patches are derived from them.
    """
    count = len(parents)
    rows = np.arange(count)
    sizes = np.array(space.sizes)
    side = space.side
    patch_counts = count_patches(parents)
    slot_count = min(max_patches, patch_counts.max() + 1)
    layouts = pad_layouts(parents, slot_count)
    first_slots = slot_count - patch_counts

    edits = sample_indices(edit_probabilities.values(), (count,), rng)
    is_edit = dict.fromkeys(EDIT_PROBABILITIES, np.zeros(count, bool))
    is_edit |= {name: edits == index for index, name in enumerate(edit_probabilities)}
    is_addition = (is_edit["add"] | is_edit["extend"]) & (patch_counts < max_patches)
    is_removal = is_edit["remove"] & (patch_counts > 1)
    edited_slots = rng.integers(first_slots, slot_count)
    old_patches = layouts[rows, edited_slots]

    sampled_elites = elite_patches[rng.integers(len(elite_patches), size=count)]
    base_patches = np.where(is_addition[:, None], sampled_elites, old_patches)
    mutations = sample_mutations(MUTATION_PROBABILITIES, count, rng)
    new_patches = perturb_actions(base_patches, mutations, side / 16, side / 3, rng)
    uniform_patches = rng.integers(sizes, size=base_patches.shape)
    new_patches = np.where(mutations == Mutation.RESAMPLE, uniform_patches, new_patches)

    is_extension = is_addition & is_edit["extend"]
    offsets = rng.uniform(0.2, 1.1, (count, 1)) * rng.uniform(-side, side, (count, 2))
    adjacent_positions = np.rint(old_patches[:, FIELDS.place] + offsets)
    new_patches[is_extension, FIELDS.place] = adjacent_positions[is_extension]

    other_patches = layouts[rows, rng.integers(first_slots, slot_count)]
    is_contraction = is_edit["contract"] & (other_patches != old_patches).any(1)
    steps = rng.random((count, 1)) * (other_patches - old_patches)[:, FIELDS.place]
    new_patches[is_contraction] = old_patches[is_contraction]
    new_patches[is_contraction, FIELDS.place] += np.rint(steps)[is_contraction]
    new_patches = new_patches.clip(0, sizes - 1).astype(np.int64)

    # Each result gathers from its parent's slots and from one extra slot, with the new patch.
    new_slot = slot_count
    slots = np.arange(slot_count)
    source_slots = np.tile(slots, (count, 1))
    is_added_on_top = is_addition & (rng.random(count) < 0.5)
    source_slots[is_added_on_top] += 1
    is_added_below = is_addition & ~is_added_on_top
    source_slots[is_added_below[:, None] & (slots < first_slots[:, None])] = new_slot
    is_replacement = ~is_addition & ~is_removal
    source_slots[is_replacement[:, None] & (slots == edited_slots[:, None])] = new_slot
    source_slots[is_removal[:, None] & (slots <= edited_slots[:, None])] -= 1
    # The padding repeats the result's first patch.
    first_slots = first_slots - is_addition + is_removal
    source_slots = source_slots[rows[:, None], np.maximum(slots, first_slots[:, None])]
    source_patches = np.concatenate([layouts, new_patches[:, None]], 1).reshape(-1, len(sizes))
    return source_patches.take(rows[:, None] * (slot_count + 1) + source_slots, 0)
