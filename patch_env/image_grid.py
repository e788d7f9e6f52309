"""A grid of captioned images."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

_MARGIN = 8
_CAPTION_HEIGHT = 22


def draw_image_grid(
    rows: Sequence[Sequence[tuple[Image.Image, str]]], width: int = 224
) -> Image.Image:
    """Draw rows of (image, caption). Each image is scaled to `width` pixels, without smoothing."""
    first_image, _ = rows[0][0]
    height = max(1, width * first_image.height // first_image.width)
    column_stride = width + _MARGIN
    row_stride = height + _CAPTION_HEIGHT + _MARGIN
    size = (max(map(len, rows)) * column_stride + _MARGIN, len(rows) * row_stride + _MARGIN)
    grid = Image.new("RGB", size, "white")
    drawing = ImageDraw.Draw(grid)
    font = ImageFont.load_default(14)
    for row, cells in enumerate(rows):
        for column, (image, caption) in enumerate(cells):
            left = _MARGIN + column * column_stride
            top = _MARGIN + row * row_stride
            grid.paste(image.resize((width, height), Image.Resampling.NEAREST), (left, top))
            drawing.text((left, top + height + 3), caption, "black", font)
    return grid
