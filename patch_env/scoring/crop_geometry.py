"""Which crop of an image determines the outputs that a patch changes in a CNN's first layers."""

from typing import NamedTuple

from patch_env.config import Config


class Span(NamedTuple):
    """The positions from `start` up to, but excluding, `stop`."""

    start: int
    stop: int


class AxisGeometry(Config):
    """Along one axis, output i depends on the pixels `i * stride - before` to `i * stride + after`.

    A crop is the image less some multiples of `stride` pixels at either end, so its outputs are
    aligned with the image's. Its offset and length are measured in outputs.
    """

    pixel_count: int
    output_count: int
    stride: int
    before: int
    after: int

    def find_changed_outputs(self, start: int, stop: int) -> Span:
        """Return the outputs that depend on the pixels from `start` to `stop`; at least one."""
        last_output = self.output_count - 1
        first = min(max(-((self.after - start) // self.stride), 0), last_output)
        last = min(max((stop - 1 + self.before) // self.stride, first), last_output)
        return Span(first, last + 1)

    def compute_crop_length(self, outputs: Span) -> int:
        """Return the length of a crop in which `outputs` read no padding that the image lacks."""
        overhang = (self.output_count - 1) * self.stride + self.after + 1 - self.pixel_count
        margins = -(-self.before // self.stride) + max(0, -(-overhang // self.stride))
        return min(outputs.stop - outputs.start + margins, self.output_count)

    def place_crop(self, outputs: Span, length: int) -> tuple[slice, slice]:
        """Return the pixels of a crop of `length` for `outputs`, and their slice of its outputs."""
        offset = outputs.start + -self.before // self.stride
        offset = min(max(offset, 0), self.output_count - length)
        stop = self.pixel_count - (self.output_count - length - offset) * self.stride
        return slice(offset * self.stride, stop), slice(
            outputs.start - offset, outputs.stop - offset
        )


class CropGeometry(Config):
    """The output of a graph's prefix, which is its local layers up to some point."""

    rows: AxisGeometry
    columns: AxisGeometry
    channel_count: int

    @property
    def output_size(self) -> tuple[int, int]:
        return self.rows.output_count, self.columns.output_count

    def find_changed_outputs(self, top: int, left: int, bottom: int, right: int) -> Rectangle:
        """Return the outputs that depend on a box of pixels, which excludes its far edges."""
        rows = self.rows.find_changed_outputs(top, bottom)
        columns = self.columns.find_changed_outputs(left, right)
        crop_height = self.rows.compute_crop_length(rows)
        return Rectangle(rows, columns, crop_height, self.columns.compute_crop_length(columns))

    def compute_crop_fraction(self, rectangles: list[Rectangle]) -> float:
        """Return the area of the crops of `rectangles`, in whole images. They share one size."""
        crop_height, crop_width = compute_crop_size(rectangles)
        height, width = self.output_size
        return len(rectangles) * crop_height * crop_width / (height * width)


class Rectangle(NamedTuple):
    """Changed outputs, and the size in outputs of the smallest crop that determines them."""

    rows: Span
    columns: Span
    crop_height: int
    crop_width: int


def compute_crop_size(rectangles: list[Rectangle]) -> tuple[int, int]:
    """Return the (height, width), in outputs, of a crop that suffices for each of `rectangles`."""
    _, _, heights, widths = zip(*rectangles, strict=True)
    return max(heights), max(widths)
