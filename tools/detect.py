"""Object detection with DETR, and sky detection with DINOv2. Requires the `tools` extra.

The sky classifier is a linear probe on the 384 features of each DINOv2 patch. When it is run as a
script, this file fits the probe and prints its weights.
"""

import argparse
import sys
import textwrap
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from data import resize
from extensions.filters import dilate, erode
from extensions.sky import compute_local_range, dilate_geodesic
from readers.images import open_image, to_tensor
from runtime.devices import supports_bfloat16

DETR = "facebook/detr-resnet-50"
DINO = "facebook/dinov2-small"
PATCH_SIZE = 14  # in pixels
GRID_SIZE = 32  # patches along the longer side of an image
UNUSED_IDS = {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}  # named by DETR, but not annotated in COCO


@cache
def load_pretrained(class_name: str, model_id: str) -> Any:
    """Return a model or processor of `transformers`, which downloads it on first use."""
    try:
        import transformers
    except ImportError:
        sys.exit('error: transformers is missing. In the PIIT directory: pip install ".[tools]"')
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, class_name).from_pretrained(model_id)


# ---- Things


class Detection(NamedTuple):
    name: str
    score: float
    box: list[float]  # left, top, right, bottom


def get_classes() -> dict[int, str]:
    """Return the names of COCO's 80 thing classes, by category id."""
    names = load_pretrained("DetrForObjectDetection", DETR).config.id2label
    return {index: names[index] for index in range(1, 91) if index not in UNUSED_IDS}


@torch.inference_mode()
def detect(image: Image.Image, min_score: float, resize: bool) -> list[Detection]:
    """Return the detections in the RGB `image`. `resize` scales it to DETR's training size."""
    processor = load_pretrained("DetrImageProcessor", DETR)
    model = load_pretrained("DetrForObjectDetection", DETR)
    outputs = model(**processor(images=image, do_resize=resize, return_tensors="pt"))
    result = processor.post_process_object_detection(outputs, min_score, [image.size[::-1]])[0]
    rows = zip(result["labels"].tolist(), result["scores"].tolist(), result["boxes"].tolist())
    names = get_classes()
    return [Detection(names[label], score, box) for label, score, box in rows if label in names]


# ---- The sky


def is_green(x: Tensor) -> Tensor:
    """Return the bool mask (1, h, w) of the green or yellow-green pixels: leaves and grass."""
    red, green, blue = x[:, None]
    return (green > blue + 10) & (green > 0.9 * red)


@torch.no_grad()
def extract_features(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the patch features (h, w, 384) of `x`, and x resized to (3, 14 h, 14 w)."""
    h, w = (max(1, round(GRID_SIZE * size / max(x.shape[1:]))) for size in x.shape[1:])
    x = resize(x, (PATCH_SIZE * w, PATCH_SIZE * h)).float()
    mean = torch.tensor([0.485, 0.456, 0.406])[:, None, None]  # ImageNet normalization
    std = torch.tensor([0.229, 0.224, 0.225])[:, None, None]
    with torch.autocast("cpu", torch.bfloat16, enabled=supports_bfloat16(x.device)):
        tokens = load_pretrained("AutoModel", DINO)(((x / 255 - mean) / std)[None])[0]
    return tokens[0, 1:].float().unflatten(0, (h, w)), x


def compute_sky_logits(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sky logit of each patch of `x`, (1, h, w), and x resized to (3, 14 h, 14 w)."""
    features, resized = extract_features(x)
    weights = torch.tensor([int(number) for number in SKY_WEIGHTS.split()]) / 1000
    return (features @ weights[:-1] + weights[-1])[None], resized


def compute_weak_labels(x: Tensor, has_sky: bool) -> tuple[Tensor, Tensor]:
    """Return the masks (sky, not sky) from color heuristics. Other pixels are unlabeled.

    The errors are frequent but uncorrelated, so the fitted probe is better than its labels.
    """
    red, green, blue = x[:, None]
    brightness = x.amax(0, keepdim=True)
    row = torch.arange(x.shape[1])[:, None] / x.shape[1]
    local_range = compute_local_range(x)
    is_smooth = (local_range < 12) & ~is_green(x)

    def flood_fill_from_top(is_seed: Tensor, is_passable: Tensor) -> Tensor:
        seeds = erode((is_smooth & is_seed & (row < 0.15)).float(), 2)
        return dilate(dilate_geodesic(seeds, torch.where(is_passable, 1 / 300, 1))) > 0

    if has_sky:  # a known sky may have any color
        median = brightness[:, : x.shape[1] // 7].median()
        sky = flood_fill_from_top(brightness >= 0.8 * median, is_smooth & (row < 0.75))
        return sky, ~sky & ((local_range > 20) | is_green(x) | (row > 0.9))
    is_pale = (brightness > 150) & (blue > green - 8) & (blue > red - 8)
    sky = flood_fill_from_top(is_pale, is_smooth)
    if sky[:, -1].any():  # a studio backdrop
        return torch.zeros_like(sky), torch.ones_like(sky)
    return sky, ~sky & ~(is_pale & is_smooth & (row < 0.65))


def fit_sky_probe(with_sky: list[Path], without_sky: list[Path], others: list[Path]) -> Tensor:
    """Return the weights of a logistic regression from a patch's features to its sky fraction."""
    inputs = []
    targets = []
    for path in [*with_sky, *without_sky, *others]:
        features, x = extract_features(to_tensor(open_image(path)))
        sky, not_sky = compute_weak_labels(F.avg_pool2d(x, 2), path in with_sky)
        if path in without_sky:  # the heuristics would label a white wall as sky
            sky = torch.zeros_like(sky)
            not_sky = ~sky
        is_labeled = F.avg_pool2d((sky | not_sky).float(), PATCH_SIZE // 2)[0] > 0.7
        inputs.append(F.pad(features[is_labeled], (0, 1), value=1))  # the last weight is the bias
        targets.append(F.avg_pool2d(sky.float(), PATCH_SIZE // 2)[0][is_labeled])
    X = torch.cat(inputs)
    y = torch.cat(targets)
    weights = torch.zeros(X.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=50, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        l2_penalty = 1e-3 * weights[:-1].square().sum()
        loss = F.binary_cross_entropy_with_logits(X @ weights, y) + l2_penalty
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return weights.detach()


# The probe's weights, times 1000. docs/skies.md describes its training images.
SKY_WEIGHTS = """
-43 89 -76 45 -50 -10 -22 -71 -119 20 -40 24 -24 21 -47 71 88 133 -22 55 44 -85 43 -271 7 -10 19 -35
-110 14 85 10 -56 73 28 -78 63 -87 -5 134 -21 10 -11 -7 45 -46 37 -21 113 -122 -14 -110 -81 -71 29
78 -16 22 33 35 -67 -10 -3 78 -26 -152 -61 -37 74 56 40 69 25 102 35 -16 -63 -27 127 184 30 101 -64
-59 -35 93 -135 -108 -27 24 -79 -62 58 29 -92 -84 -77 -66 -191 71 -1 -64 -46 -7 -27 60 -31 -61 2 -17
-16 33 -37 -68 -70 2 -37 -19 56 -91 -28 86 -71 -32 -5 -151 98 -12 -30 -62 -41 130 -72 70 -47 50 -73
69 71 125 -31 84 48 -47 -108 98 5 13 11 -29 17 -66 -38 -100 -82 12 105 25 70 101 -116 -67 -97 16 66
-9 135 -104 -46 -25 57 -23 20 30 32 84 43 -51 -14 -67 -168 -122 -34 134 130 29 24 -35 28 21 172 -1
15 24 -10 13 -18 51 -94 -90 35 -22 -141 -48 -34 -19 111 35 128 -65 70 -181 64 -90 -99 -88 31 69 32
49 -2 23 -3 -2 40 36 -16 60 -16 -59 -16 -150 6 5 -40 -8 -25 72 -2 -19 -13 17 23 -60 -51 81 -159 103
59 29 73 -34 -123 -46 54 54 51 -78 -3 -34 -7 132 -28 81 109 -76 -75 -175 48 -10 -35 -124 91 -66 -89
-82 100 5 557 -71 9 -21 -27 60 -98 72 292 23 -43 -84 -143 -6 16 49 -116 161 -83 -58 -28 -16 71 -17
-80 131 -20 38 81 -41 5 55 28 9 -125 -83 -109 53 -117 -51 155 74 -22 -27 -63 -51 93 63 15 -128 -42
-21 65 -142 -47 1 -123 81 8 47 -30 67 22 -94 110 -36 -187 -82 -125 53 106 -6 -116 80 -8 23 -34 126
-137 25 -27 66 17 47 -67 -64 115 -12 50 -55 -91 -82 -48 -20 -59 -152 -87 148 16 48 37 -9 81 20 -41
117 -1935
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--with-sky", type=Path, nargs="+", required=True, help="images with sky")
    parser.add_argument("--without-sky", type=Path, nargs="+", default=[], help="images of walls")
    parser.add_argument("--others", type=Path, nargs="+", required=True, help="unsorted images")
    args = parser.parse_args()
    weights = fit_sky_probe(args.with_sky, args.without_sky, args.others)
    print(textwrap.fill(" ".join(str(round(1000 * weight)) for weight in weights.tolist()), 100))
