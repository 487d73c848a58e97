"""Annotation files: COCO JSON (instances or panoptic), labelme JSON, and Cityscapes PNGs."""

import base64
import io
import json
import marshal
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from pycocotools import mask as coco

from data import Segment, Size
from readers import images, labels
from readers.errors import InputError, report_skipped
from readers.labels import Entry, is_thing, normalize_name

Json = dict[str, Any]
Labels = tuple[set[str], list[Entry]]  # the class names, and an entry per image

YOLO_LINE = re.compile(rb"\s*\d+( +[\d.e-]+){4}")  # a class index, and then a box or a polygon


class UnrelatedJSONError(InputError):
    """The file is valid JSON, but has other content than annotations, such as image metadata."""


def read_labels(path: Path) -> Labels:
    """Return the labels in a JSON file, a Cityscapes instanceIds PNG, or a directory of either."""
    if not path.exists():
        raise InputError(f"{path}: no such file")
    if path.is_file():
        reject_unsupported_formats([path])
        return read_cityscapes([path]) if path.suffix.lower() == ".png" else read_json(path)
    if pngs := sorted(path.rglob("[!.]*instanceIds.png")):
        return read_cityscapes(pngs)

    classes: set[str] = set()
    entries = []
    for file in sorted(path.rglob("[!.]*.json")):
        try:
            file_classes, file_entries = read_json(file)
        except InputError as error:
            report_skipped(error)
            continue
        classes |= file_classes
        prefix = file.parent.relative_to(path)
        entries += [item._replace(file_name=f"{prefix}/{item.file_name}") for item in file_entries]
    if not entries:
        reject_unsupported_formats(path.rglob("[!.]*"))
        raise InputError(f"{path}: no JSON or instanceIds PNG found; pass masks as --mask NAME=DIR")
    return classes, entries


def reject_unsupported_formats(files: Iterable[Path]) -> None:
    hint = "are not supported; export them as COCO JSON, or pass masks as --mask NAME=DIR"
    for file in filter(Path.is_file, files):
        suffix = file.suffix.lower()
        if suffix == ".xml":
            raise InputError(f"{file}: XML labels (Pascal VOC or CVAT) {hint}")
        if suffix == ".yaml" or (suffix == ".txt" and YOLO_LINE.match(file.read_bytes())):
            raise InputError(f"{file}: YOLO labels {hint}")


def read_json(path: Path) -> Labels:
    prefix = f"{path}: not COCO JSON or labelme JSON"
    try:
        content = json.loads(path.read_bytes(), object_hook=pack_segmentation)
        keys = set(content) if isinstance(content, dict) else set()
        if keys >= {"shapes", "imagePath"}:
            return parse_coco(path, convert_labelme(path, content))
        if keys >= {"images", "annotations"}:
            return parse_coco(path, content)
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{prefix}: a record has no {error}") from None
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{prefix} ({type(error).__name__}: {error})") from None
    raise UnrelatedJSONError(f"{prefix}: it has neither 'images' and 'annotations', nor 'shapes'")


def pack_segmentation(record: Json) -> Json:
    """Serialize the valid parts of a segmentation. As Python lists, COCO's take gigabytes."""
    if "segmentation" in record:
        parts = record["segmentation"]
        if not isinstance(parts, list) or not any(isinstance(part, list | dict) for part in parts):
            parts = [parts]  # an RLE, or one polygon as a flat list
        valid_parts = list(filter(is_valid_part, parts))
        record["segmentation"] = marshal.dumps(valid_parts) if valid_parts else None
    return record


def is_valid_part(part: object) -> bool:
    if isinstance(part, dict):
        return bool(part.get("points") or (part.get("counts") and part.get("size")))
    return isinstance(part, list) and len(part) >= 6  # three points


# ---- COCO


class Annotation(NamedTuple):
    name: str
    thing: bool
    crowd: bool
    shape: Any  # a packed segmentation, or the segment ID in a panoptic PNG


def normalize_id(value: object) -> str:
    """Return the same string for 7, 7.0 and "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def parse_flag(value: object) -> bool:
    return normalize_id(value).lower() in ("1", "true")


def parse_coco(path: Path, content: Json) -> Labels:
    """Return the labels in the `content` of `path`, and print the counts of unused annotations."""
    categories: dict[str, tuple[str, bool]] = {}
    for item in content["categories"]:
        name = normalize_name(item["name"])
        thing = is_thing(name) if item.get("isthing") is None else parse_flag(item["isthing"])
        if categories.setdefault(normalize_id(item["id"]), (name, thing))[0] != name:
            raise InputError(f"{path}: several categories have the same id, {item['id']}")
    by_image: dict[str, list] = {normalize_id(image["id"]): [] for image in content["images"]}
    if len(by_image) < len(content["images"]):
        raise InputError(f"{path}: several images have the same id")

    pngs = {}
    counts: Counter[str] = Counter()
    no_segmentation = "annotations without a valid segmentation dropped"
    for record in content["annotations"]:
        image_id = normalize_id(record.get("image_id"))
        if is_panoptic := "segments_info" in record:
            pngs[image_id] = path.with_suffix("") / record["file_name"]
        for item in record["segments_info"] if is_panoptic else [record]:
            category = categories.get(normalize_id(item.get("category_id")))
            shape = int(item["id"]) if is_panoptic else item.get("segmentation")
            # CVAT marks every brush mask as a crowd. COCO's own crowds have no `attributes`.
            crowd = parse_flag(item.get("iscrowd")) and "attributes" not in item
            if category is None or image_id not in by_image:
                counts["annotations with an unknown image_id or category_id dropped"] += 1
            elif not shape:
                counts[no_segmentation] += 1
            else:
                by_image[image_id].append(Annotation(*category, crowd, shape))
    if counts[no_segmentation] and not any(by_image.values()):
        raise InputError(f"{path}: has boxes only, but masks are required: polygons or RLE")

    # A class that has only crowds comes from a tool that sets iscrowd for every RLE.
    non_crowd = {item.name for items in by_image.values() for item in items if not item.crowd}
    entries = []
    for image, (image_id, items) in zip(content["images"], by_image.items()):
        items = [item if item.name in non_crowd else item._replace(crowd=False) for item in items]
        counts["crowd annotations excluded from translation"] += sum(item.crowd for item in items)
        file_name = CITYSCAPES_SUFFIX.sub("leftImg8bit", str(image["file_name"]))
        names = {item.name for item in items}
        if png := pngs.get(image_id):
            entries.append(Entry(file_name, names, partial(read_id_map, png, items), (path, png)))
        else:
            declared_size = image.get("width"), image.get("height")
            read = partial(decode_annotations, f"{path}: {file_name}", declared_size, items)
            entries.append(Entry(file_name, names, read, (path,)))
    for reason, count in (+counts).items():
        print(f"{path}: {count} {reason}")
    return {name for name, _ in categories.values()}, entries


def read_id_map(png: Path, items: list[Annotation] | None, size: Size) -> list[Segment]:
    """Return the segments of a panoptic `png`, or of a Cityscapes one if `items` is None."""
    with images.prefix_errors(png):
        id_map = images.open_label_map(png)
        masks = labels.extract_masks(labels.decode_ids(id_map))
        items = parse_cityscapes_ids(png, list(masks)) if items is None else items
        valid = [item for item in items if item.shape in masks]
        if items and not valid:
            raise InputError("has none of the IDs that the JSON lists for it")
        segments = [Segment(name, *masks[key], thing, crowd) for name, thing, crowd, key in valid]
        return labels.scale_segments(segments, id_map.size, size)


# ---- Polygons and RLE. Only the columns of a mask are decoded, so the image size costs nothing.

MAX_COORDINATE = 10  # in image sizes: pycocotools traces every edge, however far outside it ends


def decode_annotations(
    source: str, declared_size: tuple[Any, Any], annotations: list[Annotation], size: Size
) -> list[Segment]:
    """Return `annotations` as segments. The `declared_size` in the labels may be 0 or None."""
    segments = []
    for name, thing, crowd, packed_parts in annotations:
        parts = marshal.loads(packed_parts)
        with images.prefix_errors(f"{source}: invalid segmentation"):
            height, width = parts[0]["size"] if "size" in parts[0] else declared_size[::-1]
            label_size = int(width or 0) or size[0], int(height or 0) or size[1]
            if math.prod(label_size) > images.MAX_PIXELS or min(label_size) < 1:
                raise InputError(f"{width}x{height} is negative or {images.SIZE_LIMIT_MESSAGE}")
            decode = draw_labelme_shapes if "points" in parts[0] else decode_coco_parts
            segment = Segment.of(name, *decode(parts, label_size), thing=thing, frozen=crowd)
            segments += labels.scale_segments(segment, label_size, size)
    return segments


def parse_coordinates(values: list, size: Size) -> list:
    coordinates = np.array(values, float)
    max_coordinate = np.abs(coordinates).max()
    if not max_coordinate < MAX_COORDINATE * max(size) or 0 < max_coordinate <= 1:
        raise InputError("a coordinate is not a number, far outside the image, or not in pixels")
    return coordinates.tolist()


def decode_coco_parts(parts: list, size: Size) -> tuple[torch.Tensor, int]:
    """Return the mask (H, w) of the columns that have foreground, and the index of the first."""
    width, height = size
    if len(parts) == 1 and "counts" in parts[0]:
        counts = parts[0]["counts"]  # alternating runs of 0 and 1, in column-major order
    else:
        polygons = [parse_coordinates(part, size) for part in parts]
        counts = coco.merge(coco.frPyObjects(polygons, height, width))["counts"].decode()
    counts = decompress_rle(counts) if isinstance(counts, str) else list(map(int, counts))
    if min(counts) < 0 or sum(counts) != width * height:
        raise InputError(f"the RLE counts do not sum to {width}x{height}")
    stops = np.cumsum(counts, dtype=np.int64)
    is_foreground = np.arange(len(counts)) % 2 == 1
    left = int(stops[0]) // height
    right = math.ceil(stops[is_foreground].max(initial=stops[0]) / height)
    lengths = np.diff(stops.clip(left * height, right * height), prepend=left * height)
    return torch.from_numpy(is_foreground.repeat(lengths).reshape(-1, height).T), left


def decompress_rle(text: str) -> list[int]:
    """Return the counts in `text`. pycocotools only decodes a full image, and checks no sum."""
    counts: list[int] = []
    for token in re.findall("[P-o]*[0-O]", text):  # 5 bits per character, least significant first
        value = sum((ord(character) - 48) % 32 << 5 * k for k, character in enumerate(token))
        if token[-1] >= "@":  # the most significant bit is the sign
            value -= 1 << 5 * len(token)
        counts.append(value + counts[-2] if len(counts) > 2 else value)
    return counts


# ---- labelme

MIN_POINT_COUNT = {"polygon": 3, None: 3, "circle": 2, "mask": 2}  # old polygons have no shape_type


def convert_labelme(path: Path, content: Json) -> Json:
    """Return `content` in COCO's format. Shapes with one label and group_id are one instance."""
    instances: dict[tuple, list] = defaultdict(list)
    for index, shape in enumerate(content["shapes"]):
        group = shape.get("group_id")
        parts = instances[shape.get("label"), group, index if group is None else None]
        if len(shape["points"]) >= MIN_POINT_COUNT.get(shape.get("shape_type"), math.inf):
            parts.append(shape)

    size = {"width": content.get("imageWidth"), "height": content.get("imageHeight")}
    annotations = [
        pack_segmentation({"image_id": 0, "category_id": label, "segmentation": parts})
        for (label, _, _), parts in instances.items()
    ]
    return {
        "images": [{"id": 0, "file_name": find_labelme_image(path, content["imagePath"]), **size}],
        "categories": [{"id": label, "name": label} for label, _, _ in instances if label],
        "annotations": annotations,
    }


def draw_labelme_shapes(shapes: list[Json], size: Size) -> tuple[torch.Tensor, int, int]:
    """Return the cropped union of `shapes`, and its left and top. labelme also uses ImageDraw."""
    canvas = Image.new("1", size)
    draw = ImageDraw.Draw(canvas)
    for shape in shapes:
        points = parse_coordinates(shape["points"], size)
        if shape.get("shape_type") == "mask":  # a PNG, and the corners of its box
            png = images.apply_orientation(Image.open(io.BytesIO(base64.b64decode(shape["mask"]))))
            origin = [round(value) for value in points[0]]
            draw.bitmap(origin, Image.fromarray(labels.decode_ids(png) != 0), fill=1)
        elif shape.get("shape_type") == "circle":  # the center, and a point on the circle
            draw.circle(points[0], math.dist(*points), fill=1)
        else:
            draw.polygon(points, fill=1)
    box = canvas.getbbox() or (0, 0, 1, 1)
    return torch.from_numpy(np.asarray(canvas.crop(box), np.uint8) != 0), box[0], box[1]


def find_labelme_image(path: Path, image_path: str) -> str:
    """Return the name of an image with the stem of `path` (both may be renamed), or the old one."""
    old_path = PureWindowsPath(image_path)  # accepts both separators
    suffixes = sorted(images.IMAGE_SUFFIXES)
    for suffix in [old_path.suffix, *suffixes, *map(str.upper, suffixes)]:
        for directory in (path.parent, path.parent / old_path.parent.as_posix()):
            if (directory / (path.stem + suffix)).is_file():
                return path.stem + suffix
    return old_path.name


# ---- Cityscapes. Instance n of class 26 has the ID 26000 + n, and the ID 26 is a crowd.

CITYSCAPES_STUFF = {7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence"}
CITYSCAPES_STUFF |= {21: "vegetation", 22: "terrain", 23: "sky"}
CITYSCAPES_THINGS = {24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 29: "caravan"}
CITYSCAPES_THINGS |= {30: "trailer", 31: "train", 32: "motorcycle", 33: "bicycle"}
CITYSCAPES = CITYSCAPES_STUFF | CITYSCAPES_THINGS
IDS_PER_CLASS = 1000
# In the names of ID maps, and of images in the panoptic JSON. The image files have `leftImg8bit`.
CITYSCAPES_SUFFIX = re.compile("gt(Fine|Coarse)_(instanceIds|leftImg8bit)")


def read_cityscapes(pngs: list[Path]) -> Labels:
    classes = set(CITYSCAPES.values())
    entries = {}
    for png in sorted(pngs, key=lambda png: "gtFine" in png.name):  # gtFine overrides gtCoarse
        name = CITYSCAPES_SUFFIX.sub("leftImg8bit", png.name)
        entries[name] = Entry(name, classes, partial(read_id_map, png, None), (png,))
    return classes, list(entries.values())


def parse_cityscapes_ids(png: Path, ids: list[int]) -> list[Annotation]:
    # Any dataset has small IDs, so without instance IDs the file name must be that of Cityscapes.
    things = {value // IDS_PER_CLASS for value in ids if value > max(CITYSCAPES)}
    if not (things or png.name.endswith("instanceIds.png")) or things - set(CITYSCAPES_THINGS):
        raise InputError("not a Cityscapes instanceIds PNG; pass a mask as --mask NAME=FILE")
    return [
        Annotation(CITYSCAPES[label], label in CITYSCAPES_THINGS, value in CITYSCAPES_THINGS, value)
        for value in ids
        if (label := value // IDS_PER_CLASS or value) in CITYSCAPES
    ]
