"""Segment unlabeled images: their things, their sky, and any stuff that --point selects.

DETR detects the things, DINOv2 detects the sky, and SAM predicts their masks. The outputs are a
COCO JSON, which piit.py and train.py find automatically, and contact sheets of the masks.
"""

import argparse
import json
import math
import re
import sys
from collections.abc import Callable, Sequence
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pycocotools import mask as coco
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from detect import compute_sky_logits, detect, get_classes, is_green, load_pretrained

from data import Segment, get_size, resize
from extensions.filters import box_blur
from extensions.sky import compute_local_range
from readers.errors import InputError
from readers.images import compute_checksum, find_images, open_image, to_image, to_tensor
from readers.labels import normalize_name
from readers.matching import FOLDER_JSON
from runtime import devices, figures
from runtime.outputs import OutputDirectory
from runtime.system import exit_on_input_error

SAM = "facebook/sam-vit-base"
NMS_IOU = 0.7  # non-maximum suppression: two masks with a higher IoU are one instance
SHEET_COLUMNS = 4
IMAGES_PER_SHEET = 48
MIN_SKY_LOGIT = 0.0  # an image has a sky if some patch reaches this logit
MIN_PROMPT_LOGIT = -2.5  # a patch above this logit may become a point prompt for SAM
NEUTRAL_LOGIT = -2.7  # a patch above this logit votes for a candidate mask, and below it against
MAX_PROMPTS = 10
PROMPT_SPACING = 3  # patches between two point prompts


class Point(NamedTuple):
    name: str
    x: float  # as a fraction of the image's width
    y: float  # as a fraction of its height


class Prediction(NamedTuple):
    name: str
    thing: bool
    logits: Tensor  # (h, w), covering the full image


class SamPredictor:
    """SAM with the embedding of one image. It predicts mask logits of at most 1024x1024."""

    def __init__(self, image: Image.Image) -> None:
        self.sam = load_pretrained("SamModel", SAM)
        inputs = load_pretrained("SamImageProcessor", SAM)(images=image, return_tensors="pt")
        use_bfloat16 = devices.supports_bfloat16(torch.device("cpu"))
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
            self.embedding = self.sam.get_image_embeddings(inputs["pixel_values"]).float()
        self.height, self.width = inputs["reshaped_input_sizes"][0].tolist()
        self.scale = self.width / image.width

    def predict_masks(self, **prompt: Any) -> tuple[Tensor, Tensor]:
        """Return the logits (N, h, w) of the masks for `prompt`, and their predicted IoUs (N,)."""
        outputs = self.sam(image_embeddings=self.embedding, **prompt)
        logits = outputs.pred_masks[0, 0]
        logits[:, :2] = logits[:, 2:3]  # SAM's top two rows have dashed artifacts
        logits = resize(logits, (1024, 1024))[:, : self.height, : self.width]
        return logits, outputs.iou_scores[0, 0]

    def segment_box(self, box: list[float]) -> Tensor:
        boxes = self.scale * torch.tensor([[box]])
        return self.predict_masks(input_boxes=boxes, multimask_output=False)[0][0]

    def predict_candidates(self, point: Point) -> tuple[Tensor, Tensor]:
        """Return the logits and predicted IoUs of SAM's three candidate masks for `point`."""
        coordinates = [point.x * self.width, point.y * self.height]
        return self.predict_masks(input_points=torch.tensor([[[coordinates]]]))

    def segment_point(self, point: Point) -> Tensor:
        """Return the logits of the largest candidate whose predicted IoU is near the best."""
        logits, ious = self.predict_candidates(point)
        areas = (logits > 0).sum((1, 2))
        return logits[(areas * (ious > ious.max() - 0.05)).argmax()]


def select_sky_prompts(logits: Tensor, x: Tensor, thing_coverage: Tensor) -> list[Point]:
    """Return spaced points on the patches of the float image `x` that are most likely open sky.

    `logits` and `thing_coverage`, the fraction of each patch that things cover, are (1, h, w).
    """
    h, w = logits.shape[1:]
    score = logits.minimum(box_blur(logits, 1))  # DINOv2 has isolated artifact tokens
    score = score - F.adaptive_avg_pool2d(compute_local_range(x), (h, w)) / 8  # open sky is smooth
    is_excluded = is_green(F.adaptive_avg_pool2d(x, (h, w))) | (thing_coverage > 0.5)
    score = score.masked_fill(is_excluded, -torch.inf)[0]
    if score.max() < MIN_SKY_LOGIT:
        return []
    prompts: list[Point] = []
    while len(prompts) < MAX_PROMPTS and score.max() > MIN_PROMPT_LOGIT:
        row, column = divmod(int(score.argmax()), w)
        prompts.append(Point("sky", (column + 0.5) / w, (row + 0.5) / h))
        rows = slice(max(row - PROMPT_SPACING, 0), row + PROMPT_SPACING + 1)
        columns = slice(max(column - PROMPT_SPACING, 0), column + PROMPT_SPACING + 1)
        score[rows, columns] = -torch.inf
    return prompts


def merge_sky_masks(candidates: Tensor, patch_logits: Tensor) -> Tensor:
    """Return the greedy union of the `candidates` (N, H, W) that add mostly sky, as logits."""
    votes = torch.tanh((resize(patch_logits, get_size(candidates))[0] - NEUTRAL_LOGIT) / 2)
    masks = candidates > 0
    sky = torch.full_like(votes, -20)
    while True:
        remaining_votes = votes * (sky <= 0)
        gains = torch.stack([(remaining_votes * mask).sum() for mask in masks])
        if gains.max() <= 1e-4 * sky.numel():
            return sky
        sky = sky.maximum(candidates[gains.argmax()])


def segment_sky(x: Tensor, things: list[Prediction], get_sam: Callable) -> list[Prediction]:
    """Return [the sky of `x`, without `things`], or [] if no sky is detected."""
    logits, resized = compute_sky_logits(x)
    thing_coverage = torch.zeros_like(logits)
    for thing in things:
        thing_coverage += resize((thing.logits[None] > 0).float(), get_size(logits))
    prompts = select_sky_prompts(logits, resized, thing_coverage)
    if not prompts:
        return []
    candidates = torch.cat([get_sam().predict_candidates(prompt)[0] for prompt in prompts])
    sky = merge_sky_masks(candidates, logits)
    for thing in things:
        sky = sky.minimum(-thing.logits)
    return [Prediction("sky", False, sky)]


def compute_iou(first: Tensor, second: Tensor) -> float:
    return float((first & second).sum() / (first | second).sum().clamp(min=1))


@torch.inference_mode()
def segment_image(x: Tensor, points: list[Point], min_score: float) -> list[Prediction]:
    image = to_image(x)
    get_sam = cache(lambda: SamPredictor(image))  # lazy: the embedding takes seconds
    things: list[Prediction] = []
    for detection in sorted(detect(image, min_score, resize=True), key=lambda item: -item.score):
        logits = get_sam().segment_box(detection.box)
        # Suppression ignores the class, because DETR may detect one car as a truck as well.
        if all(compute_iou(logits > 0, thing.logits > 0) <= NMS_IOU for thing in things):
            things.append(Prediction(detection.name, True, logits))
    sky = [] if any(point.name == "sky" for point in points) else segment_sky(x, things, get_sam)
    stuff = [Prediction(point.name, False, get_sam().segment_point(point)) for point in points]
    return things + sky + stuff


def encode_annotation(mask: Tensor) -> dict[str, Any]:
    rle = coco.encode(np.asfortranarray(mask.numpy()))
    return {
        "iscrowd": 0,
        "area": int(coco.area(rle)),
        "bbox": coco.toBbox(rle).tolist(),
        "segmentation": rle | {"counts": rle["counts"].decode()},
    }


def label_images(root: Path, points: list[Point], min_score: float) -> int:
    """Write the JSON and the contact sheets for `root`. Return the number of unreadable images."""
    paths = find_images(root)
    json_path = root / FOLDER_JSON if root.is_dir() else root.with_suffix(".json")
    if json_path.exists():
        raise InputError(f"{json_path}: exists, and is never overwritten. Move it to label again.")
    sheet_numbers = range(1, math.ceil(len(paths) / IMAGES_PER_SHEET) + 1)
    sheets = [json_path.with_name(f"{json_path.stem}-masks-{n}.jpg") for n in sheet_numbers]
    output_directory = OutputDirectory(json_path.parent, paths)
    owners = {compute_checksum(ascii(json_path.name).encode())}
    output_directory.check_overwrites([(sheet, owners) for sheet in sheets])

    things = get_classes().values()
    names = dict.fromkeys([*things, "sky", *(point.name for point in points)])
    ids = {name: category_id for category_id, name in enumerate(names, 1)}
    categories = [{"id": ids[name], "name": name, "isthing": int(name in things)} for name in ids]
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    tiles = []
    for path in paths:
        try:
            x = to_tensor(open_image(path))
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)
            continue
        width, height = get_size(x)
        file = path.relative_to(json_path.parent).as_posix()
        images.append({"id": len(images) + 1, "file_name": file, "width": width, "height": height})
        segments = []
        for name, thing, logits in segment_image(x, points, min_score):
            mask = resize(logits[None], get_size(x))[0] > 0
            if mask.any():
                links = {"image_id": len(images), "category_id": ids[name]}
                annotations.append({"id": len(annotations) + 1} | links | encode_annotation(mask))
                segments += Segment.of(name, mask, thing=thing)
        stuff = [segment for segment in segments if not segment.thing]
        instances = [segment for segment in segments if segment.thing]
        tiles.append(figures.draw_masks(x, stuff, instances))
        summary = ", ".join(segment.name for segment in segments)
        print(f"{path}: {summary or 'no detections'}", flush=True)

    if tiles:
        info = {"description": "Model-labeled: detected by DETR and DINOv2, segmented by SAM"}
        content = dict(info=info, images=images, annotations=annotations, categories=categories)
        with open(json_path, "x") as json_file:
            json.dump(content, json_file)
        for sheet, sheet_tiles in zip(sheets, batched(tiles, IMAGES_PER_SHEET, strict=False)):
            rows = [list(row) for row in batched(sheet_tiles, SHEET_COLUMNS, strict=False)]
            output_directory.save_image(figures.draw_grid(rows), sheet, owners)
        print(f"Wrote {json_path}. Check the masks in {sheets[0]}.")
    return len(paths) - len(tiles)


def parse_point(text: str) -> Point:
    match = re.fullmatch(r"(.+)=([\d.]+)%,\s*([\d.]+)%", text)
    if not match or max(float(match[2]), float(match[3])) > 100:
        raise argparse.ArgumentTypeError(f"expected NAME=X%,Y% within 100%, but got '{text}'")
    return Point(normalize_name(match[1]), float(match[2]) / 100, float(match[3]) / 100)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("images", type=Path, metavar="IMAGE_OR_DIRECTORY")
    usage = "a point prompt for stuff, from the top left; one named sky replaces sky detection"
    add("--point", type=parse_point, action="append", metavar="road=50%,90%", help=usage)
    add("--score", type=float, default=0.85, help="minimum detection score (default: 0.85)")
    args = parser.parse_args(argv)
    with exit_on_input_error(), devices.configure_process(plain=False):
        if label_images(args.images, args.point or [], args.score):
            sys.exit(1)


if __name__ == "__main__":
    main()
