"""Visualizations: the rows of Fig. 5, contact sheets, and grids of training previews."""

import math
import textwrap
from collections.abc import Sequence
from functools import partial
from itertools import batched

import numpy as np
import torch
from PIL import Image, ImageColor, ImageDraw
from torch import Tensor

from data import Photos, Segment, get_size, resize, to_float, to_uint8
from readers.images import to_image

GOLDEN_ANGLE = 222.5  # degrees; its multiples are spread evenly around the hue circle
MAX_SHEET_PIXELS = 80_000_000  # of a contact sheet before it is downscaled: about 200 figures
SCREEN_SIZE = 3840, 2160  # the largest size of a contact sheet


def get_instance_color(index: int) -> tuple[int, ...]:
    """Return an RGB color. Consecutive indices have distant hues."""
    return ImageColor.getrgb(f"hsv({index * GOLDEN_ANGLE % 360}, 75%, 100%)")


def make_thumbnail(x: Tensor, height: int = 256) -> Image.Image:
    """Return `x` (3, H, W) uint8 as an image of `height` pixels."""
    width = round(x.shape[2] * height / x.shape[1])
    width = min(max(width, 64), 4 * height)  # a title must fit, and a panorama is compressed
    return to_image(resize(x, (width, height)))


def draw_grid(
    rows: Sequence[Sequence[Image.Image]], titles: Sequence[str] = (), names: Sequence[str] = ()
) -> Image.Image:
    """Return `rows` as one image, with `titles` above the columns and `names` left of the rows."""
    cell_width = 2 + max(image.width for row in rows for image in row)
    cell_height = 2 + max(image.height for row in rows for image in row)
    top = 22 if titles else 0
    left = 130 if names else 0
    size = left + cell_width * max(map(len, rows)), top + cell_height * len(rows)
    grid = Image.new("RGB", size, "white")
    draw_text = partial(ImageDraw.Draw(grid).text, fill="black", font_size=15)
    for column, title in enumerate(titles):
        draw_text((left + column * cell_width + 4, 2), title)
    for row, name in enumerate(names):
        draw_text((4, top + row * cell_height + 4), textwrap.fill(name, 15))
    for row, images in enumerate(rows):
        for column, image in enumerate(images):
            grid.paste(image, (left + column * cell_width + 1, top + row * cell_height + 1))
    return grid


# ---- Fig. 5


def draw_masks(x: Tensor, stuff: list[Segment], things: list[Segment]) -> Image.Image:
    """Return a darkened thumbnail of `x` with all masks overlaid, and `things` numbered from 1."""
    image = make_thumbnail(x // 2)
    scale = np.tile(np.divide(image.size, get_size(x)), 2)
    centers = []
    for index, segment in enumerate([*stuff, *things], 2 - len(stuff)):
        left, top, right, bottom = (scale * segment.box).round().astype(int).tolist()
        size = max(right - left, 1), max(bottom - top, 1)
        alpha = resize(segment.mask[None].byte() * 170, size)[0]
        image.paste(get_instance_color(index), (left, top), Image.fromarray(alpha.numpy()))
        centers.append(((left + right) / 2, (top + bottom) / 2))

    draw_text = partial(ImageDraw.Draw(image).text, anchor="mm", font_size=14, stroke_width=1)
    for index, center in enumerate(centers[len(stuff) :], 1):
        draw_text(center, str(index), "white", stroke_fill="black")
    return image


def draw_figure_5(
    masks: Image.Image, x: Tensor, x_thing: Tensor, styles: list[Image.Image], seed: int
) -> Image.Image:
    """Return one row of Fig. 5. `masks` and `styles` are thumbnails; `seed` is that of style 1."""
    titles = ["masks", "input", "after TRA"]
    titles += [f"style {index + 1}, seed {seed + index}" for index in range(len(styles))]
    return draw_grid([[masks, make_thumbnail(x), make_thumbnail(x_thing), *styles]], titles)


def draw_sheet(rows: Sequence[Image.Image]) -> Image.Image:
    """Return a contact sheet of `rows` of Fig. 5, in as many columns as fill a screen best."""
    aspect = max(row.width for row in rows) / max(row.height for row in rows)
    column_count = max(1, round(math.sqrt(len(rows) * SCREEN_SIZE[0] / SCREEN_SIZE[1] / aspect)))
    sheet = draw_grid(list(batched(rows, column_count, strict=False)))
    sheet.thumbnail(SCREEN_SIZE)
    return sheet


def fits_on_sheet(rows: list[Image.Image]) -> bool:
    return max(row.width for row in rows) * sum(row.height for row in rows) <= MAX_SHEET_PIXELS


# ---- Training previews


def draw_labeled_rows(batches: Sequence[tuple[str, Photos | Tensor]]) -> Image.Image:
    """Return a grid with a row for each (name, batch), and a second row for its masks, if any."""
    rows = []
    for name, batch in batches:
        if isinstance(batch, Photos):
            rows += [(name, batch.x), ("mask overlay", overlay_masks(batch))]
        else:
            rows.append((name, batch))
    thumbnails = [[make_thumbnail(x, 128) for x in to_uint8(images)] for _, images in rows]
    return draw_grid(thumbnails, names=[name for name, _ in rows])


def overlay_masks(batch: Photos) -> Tensor:
    """Return `batch.x` (P, 3, H, W) with each mask blended in, in the color of its slot."""
    x = batch.x
    for index, mask in enumerate(batch.masks.clamp(-1, 1).split(1, 1), 2):
        color = to_float(torch.tensor(get_instance_color(index))).view(3, 1, 1)
        x = torch.lerp(x, color, 0.6 * (mask + 1) / 2)
    return x
