"""Generate the demo's synthetic dataset, in COCO's instances and panoptic formats."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco

Color = tuple[int, ...]
Size = tuple[int, int]  # width, height

THINGS = ["car", "sheep", "person"]
CLASSES = [*THINGS, "sky", "road", "grass"]
SKY_GRADIENTS = {  # by style: pairs of the colors at the top and at the horizon
    "day": [((60, 120, 220), (180, 215, 250)), ((135, 155, 185), (220, 225, 235))],
    "dusk": [
        ((45, 30, 110), (250, 120, 60)),
        ((200, 70, 110), (255, 210, 110)),
        ((10, 20, 60), (60, 110, 170)),
    ],
}
DARK_COLOR = (28, 26, 30)
WINDOW_COLOR = (150, 200, 225)
PANTS_COLOR = (40, 50, 100)
SKIN_COLOR = (225, 175, 140)
LANE_MARKING_COLOR = (200, 200, 190)

# ---- Things. Each has its base at (0, 0), faces left and has a length of about 1; y points down.


class Shape(NamedTuple):
    method: str  # the method of ImageDraw that draws it
    points: list[tuple[float, float]]  # a polygon's vertices, or two corners of a bounding box
    color: Color


def build_ellipse(x: float, y: float, radius_x: float, radius_y: float, color: Color) -> Shape:
    return Shape("ellipse", [(x - radius_x, y - radius_y), (x + radius_x, y + radius_y)], color)


def build_legs(centers: list[float], radius: float, color: Color) -> list[Shape]:
    return [Shape("rectangle", [(x - radius, -0.3), (x + radius, 0)], color) for x in centers]


def build_car(color: Color) -> list[Shape]:
    hood = [(-0.5, -0.1), (-0.5, -0.3), (-0.24, -0.34)]
    roof = [(-0.1, -0.54), (0.36, -0.54)]
    trunk = [(0.5, -0.33), (0.5, -0.1)]
    body = Shape("polygon", hood + roof + trunk, color)
    window_vertices = [(-0.16, -0.34), (-0.07, -0.48), (0.32, -0.48), (0.4, -0.34)]
    wheels = [build_ellipse(x, -0.1, 0.1, 0.1, DARK_COLOR) for x in (-0.28, 0.28)]
    return [body, Shape("polygon", window_vertices, WINDOW_COLOR), *wheels]


def build_sheep(color: Color) -> list[Shape]:
    """Return the shapes of a sheep. Its body is a ring of nine circles around a tenth."""
    x, y = 0.06, -0.42
    ring = [(x + 0.27 * np.cos(angle), y + 0.12 * np.sin(angle)) for angle in np.arange(9) * 0.7]
    body = [build_ellipse(*center, 0.12, 0.12, color) for center in [*ring, (x, y)]]
    head = Shape("ellipse", [(-0.5, -0.68), (-0.21, -0.45)], DARK_COLOR)
    return [*build_legs([-0.16, 0.24], 0.055, DARK_COLOR), *body, head]


def build_person(color: Color) -> list[Shape]:
    body = Shape("rectangle", [(-0.12, -0.6), (0.12, -0.3)], color)
    head = Shape("ellipse", [(-0.08, -0.78), (0.08, -0.6)], SKIN_COLOR)
    return [*build_legs([-0.06, 0.06], 0.04, PANTS_COLOR), body, head]


def sample_shapes(name: str, rng: np.random.Generator) -> list[Shape]:
    """Return the shapes of an instance of the class `name`, in a random color."""
    # One high, one low and one medium channel make a saturated color.
    channels = [rng.integers(170, 240), rng.integers(20, 70), rng.integers(30, 150)]
    color = tuple(rng.permutation(channels).tolist())
    brightness = int(rng.integers(228, 250))
    if name == "sheep":
        return build_sheep((brightness, brightness, 220))
    return build_car(color) if name == "car" else build_person(color)


# ---- A scene. Positions and lengths are fractions of its width or height.

SUPERSAMPLING = 2  # a scene is drawn at this scale and then downsampled, for antialiasing
POSITIONS = [(0.25, 0.66), (0.75, 0.66), (0.25, 0.95), (0.75, 0.95)]  # of the instances' bases
PERSON_PROBABILITY = 0.4  # a person is a distractor, which TRA must not change


class Scene(NamedTuple):
    image: Image.Image
    ids: np.ndarray  # (H, W): the segment id of each pixel, from 1
    names: list[str]  # the class name of each segment


class Canvas:
    """An image and its map of segment ids. A shape is drawn on both, in the latest segment."""

    def __init__(self, sky: Image.Image) -> None:
        self.image = sky
        self.ids = Image.new("L", sky.size, 1)
        self.names = ["sky"]

    def draw_shape(self, shape: Shape) -> None:
        getattr(ImageDraw.Draw(self.image), shape.method)(shape.points, shape.color)
        getattr(ImageDraw.Draw(self.ids), shape.method)(shape.points, len(self.names))

    def add_segment(self, name: str, shape: Shape) -> None:
        self.names.append(name)
        self.draw_shape(shape)


def draw(seed: list[int], thing: str, style: str, size: Size, road: bool | None = None) -> Scene:
    """Return a scene with one to four instances of the class `thing`, under a sky of `style`.

    `road` adds a road to the grass. By default only cars have one, which confounds the background
    with the class, as in COCO.
    """
    rng = np.random.default_rng(seed)
    width, height = SUPERSAMPLING * size[0], SUPERSAMPLING * size[1]
    horizon = height * rng.uniform(0.32, 0.42)

    canvas = draw_sky(style, horizon, (width, height), rng)
    grass_color = tuple(rng.integers((60, 125, 50), (90, 160, 75)).tolist())
    canvas.add_segment("grass", Shape("rectangle", [(0, horizon), (width, height)], grass_color))
    if road or (road is None and thing == "car"):
        draw_road(canvas, horizon, rng)
    for name, x, y in sample_layout(thing, rng):
        draw_instance(canvas, name, x, y, rng)

    ids = np.asarray(canvas.ids)[::SUPERSAMPLING, ::SUPERSAMPLING]
    return Scene(canvas.image.reduce(SUPERSAMPLING), ids, canvas.names)


def draw_sky(style: str, horizon: float, size: Size, rng: np.random.Generator) -> Canvas:
    """Return a canvas with a random mixture of the gradients of `style`, and 1 to 3 clouds."""
    width, height = size
    gradients = SKY_GRADIENTS[style]
    weights = rng.dirichlet([0.4] * len(gradients))  # below 1, so one gradient tends to dominate
    top_color, horizon_color = np.tensordot(weights, gradients, 1)
    fraction = (np.arange(height)[:, None, None] / horizon).clip(0, 1)
    column = top_color + (horizon_color - top_color) * fraction  # (H, 1, 3)
    canvas = Canvas(Image.fromarray(column.astype(np.uint8)).resize(size))

    color = tuple(int(channel) for channel in 0.55 * horizon_color + 112)
    cloud_count = rng.integers(1, 4)
    for x, y in rng.uniform((0, 0.15 * horizon), (width, 0.7 * horizon), (cloud_count, 2)):
        for dx, dy in rng.normal(0, (0.04 * height, 0.007 * height), (4, 2)):
            canvas.draw_shape(build_ellipse(x + dx, y + dy, 0.07 * height, 0.022 * height, color))
    return canvas


def draw_road(canvas: Canvas, horizon: float, rng: np.random.Generator) -> None:
    width, height = canvas.image.size
    gray = int(rng.integers(90, 120))
    top = horizon + 0.08 * height
    canvas.add_segment("road", Shape("rectangle", [(0, top), (width, height)], (gray, gray, gray)))
    for x in np.arange(rng.uniform(-0.2, 0), 1, 0.25) * width:
        corners = [(x, 0.74 * height), (x + 0.11 * width, 0.75 * height)]
        canvas.draw_shape(Shape("rectangle", corners, LANE_MARKING_COLOR))


def sample_layout(thing: str, rng: np.random.Generator) -> list[tuple[str, float, float]]:
    """Return the class name, x and y of each instance, from back to front."""
    positions = rng.permutation(POSITIONS)
    instance_count = rng.integers(1, len(POSITIONS) + 1)
    layout = []
    for position in positions[:instance_count]:
        x, y = position + rng.uniform(-0.03, 0.03, 2)
        layout.append((thing, x, y))
    x, y = rng.uniform((0.4, 0.7), (0.6, 0.98))
    if rng.random() < PERSON_PROBABILITY:
        layout.append(("person", x, y))
    return sorted(layout, key=lambda instance: instance[2])


def draw_instance(canvas: Canvas, name: str, x: float, y: float, rng: np.random.Generator) -> None:
    width, height = canvas.image.size
    perspective_factor = 0.45 + 0.75 * y
    scale = height * rng.uniform(0.3, 0.36) * perspective_factor
    canvas.names.append(name)
    for shape in sample_shapes(name, rng):
        points = [(dx * scale + x * width, dy * scale + y * height) for dx, dy in shape.points]
        canvas.draw_shape(shape._replace(points=points))


# ---- COCO's directory layout

VALIDATION_COUNT = 6  # scenes in val2017


def write_split(
    root: Path, split: str, specs: Sequence[tuple], seed: list[int], size: Size
) -> None:
    """Write a scene to `root`/`split` for each of `specs`: (thing, style), and optionally road."""
    image_directory = root / split
    map_directory = root / "annotations" / f"panoptic_{split}"
    image_directory.mkdir(parents=True, exist_ok=True)
    map_directory.mkdir(parents=True, exist_ok=True)

    images = []
    instances: list[dict[str, Any]] = []
    panoptic = []
    for image_id, (thing, style, *road) in enumerate(specs, 1):
        image, ids, names = draw([*seed, image_id], thing, style, size, *road)
        file_name = f"{image_id:04}.png"
        image.save(image_directory / file_name, compress_level=1)
        id_map = np.dstack([ids, 0 * ids, 0 * ids])  # id = R + 256 G + 65536 B
        Image.fromarray(id_map).save(map_directory / file_name, compress_level=1)
        images.append({"id": image_id, "file_name": file_name, "width": size[0], "height": size[1]})

        segments = []
        for segment_id, name in enumerate(names, 1):
            rle, shared_fields = encode_segment(name, ids == segment_id)
            segments.append({"id": segment_id} | shared_fields)
            instance = {"id": len(instances) + 1, "image_id": image_id, "segmentation": rle}
            instances.append(instance | shared_fields)
        panoptic.append({"image_id": image_id, "file_name": file_name, "segments_info": segments})

    categories = [
        {"id": category_id, "name": name, "isthing": int(name in THINGS)}
        for category_id, name in enumerate(CLASSES, 1)
    ]
    for kind, annotations in (("instances", instances), ("panoptic", panoptic)):
        content = {"images": images, "annotations": annotations, "categories": categories}
        (root / "annotations" / f"{kind}_{split}.json").write_text(json.dumps(content))


def encode_segment(name: str, mask: np.ndarray) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the run-length encoding of `mask`, and the fields that both COCO formats have."""
    rle = coco.encode(np.asfortranarray(mask))
    shared_fields = {
        "category_id": CLASSES.index(name) + 1,
        "iscrowd": 0,
        "area": int(coco.area(rle)),
        "bbox": coco.toBbox(rle).tolist(),
    }
    return rle | {"counts": rle["counts"].decode()}, shared_fields


def write_dataset(
    root: Path, count: int = 200, seed: int = 0, size: Size = (128, 128), confounded: bool = False
) -> None:
    """Write train2017 for TRA, day and dusk for SRA, and finally the held-out split val2017.

    In train2017, half of the scenes of each class have a road. If `confounded`, all cars have one
    and no sheep does, so that a discriminator can classify a scene by its background.
    """
    half = count // 2
    roads = [None if confounded else index % 2 == 0 for index in range(half)]
    splits: dict[str, Sequence[tuple]] = {
        "train2017": [(thing, "day", road) for road in roads for thing in ("car", "sheep")],
        "day": [("car", "day")] * half,
        "dusk": [("car", "dusk")] * half,
        "val2017": [("car", "day")] * VALIDATION_COUNT,
    }
    for index, (split, specs) in enumerate(splits.items()):
        write_split(root, split, specs, [seed, index], size)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flag = parser.add_argument
    add_flag("--out", type=Path, default="runs/scenes", help="new directory (default: runs/scenes)")
    add_flag("--count", type=int, default=200, help="number of scenes in train2017 (default: 200)")
    add_flag("--seed", type=int, default=0, help="random seed (default: 0)")
    add_flag("--confounded", action="store_true", help="all cars on roads, and all sheep on grass")
    args = parser.parse_args(argv)
    if args.out.exists() and any(args.out.iterdir()):
        parser.error(f"--out {args.out}: the directory is not empty")
    write_dataset(args.out, args.count, args.seed, confounded=args.confounded)


if __name__ == "__main__":
    main()
