"""Evaluate models on labeled images. The metrics are:

seen as    the number of sources that DETR detects as the target class, and as the source class
context    the number of pixels that TRA changed far from every source
light      how far a generated instance follows a dark, warm, foggy or gray image; 1 is fully
clip       the temporal consistency of the generated instance in a video
fit        the number of restyled regions whose mean color matches the named style
detail     the correlation of a restyled region's high frequencies with the input's
in things  the number of values that SRA changed inside labeled things, except at their boundary
"""

import json
import math
import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, pairwise
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import data
import piit
import tra
from data import Segment, box_to_slices, build_union_mask, get_full_box, get_size, instances
from extensions.crops import is_facing_right
from extensions.filters import box_blur, erode
from extensions.inpainting import expand_box
from extensions.placement import replace_instances
from readers.errors import InputError
from readers.images import find_images, open_image, to_image, to_tensor
from readers.matching import LabelIndex
from runtime.system import exit_on_input_error

LARGE_AREA = 1024  # the minimum pixel count of a large source
SMALL_AREA = 256  # the minimum pixel count of a source that DETR evaluates
MIN_SCORE = 0.5  # of a detection
MIN_IOU = 0.3  # of a detection's box with the source's: a sheep is shorter and taller than its car
THUMBNAIL_SIZE = 16, 16  # the instances of two frames are compared at this size
DETAIL_MARGIN = 8  # detail is measured at least this many pixels inside a region
DETAIL_RADIUS = 3  # detail is the difference from a blur of this radius
BOUNDARY_WIDTH = 3 / 640  # as a fraction of the image size: the boundary of a thing may be sky

ILLUMINATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "dark": lambda x: 0.3 * x,
    "warm": lambda x: torch.tensor([1, 0.75, 0.5]).view(3, 1, 1) * x,
    "fog": lambda x: 0.4 * x + 130,
    "gray": lambda x: x.float().mean(0).expand_as(x),
}
# For each named style, the condition on a sky's mean red, green and blue.
FITS: dict[str, Callable[[float, float, float], bool]] = {
    "sunset": lambda r, g, b: r > g + 15 and r > b + 30,
    "storm": lambda r, g, b: max(r, g, b) < 150 and max(r, g, b) - min(r, g, b) < 40,
    "blue": lambda r, g, b: b > 140 and b > r + 30 and b > g + 8,
}


def read_samples(labels: LabelIndex, paths: list[Path]) -> Iterator[tuple[Tensor, list[Segment]]]:
    if not labels.labeled_images:
        raise InputError(f"{paths[0].parent}: no image in this directory has labels")
    for path in filter(lambda path: path in labels.labeled_images, paths):
        x = to_tensor(open_image(path))
        yield x, labels.read_segments(path, get_size(x))


def compute_iou(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the intersection over union of two boxes (left, top, right, bottom)."""
    overlap = *map(max, first[:2], second[:2]), *map(min, first[2:], second[2:])
    areas = [max(box[2] - box[0], 0) * max(box[3] - box[1], 0) for box in (first, second, overlap)]
    return areas[2] / (areas[0] + areas[1] - areas[2])


def run_detector(model: tra.Model, y: Tensor, sources: list[Segment]) -> Iterator[tuple[str, bool]]:
    """Yield (metric, is detected in `y`) for each of `sources` and both classes of `model`."""
    from detect import detect  # requires the optional dependencies

    detections = detect(to_image(y), MIN_SCORE, resize=False)
    for source in sources:
        group = "large" if source.area >= LARGE_AREA else "small"
        names = {item.name for item in detections if compute_iou(source.box, item.box) >= MIN_IOU}
        for name in (model.target, model.source):
            yield f"{group} {model.source} seen as {name}", name in names


def count_context_changes(x: Tensor, y: Tensor, sources: list[Segment]) -> int:
    """Return the number of pixels that differ outside the expanded boxes of `sources`."""
    is_changed = (x != y).any(0)
    for source in sources:
        radius = max(source.mask.shape) // 2 + 4
        is_changed[box_to_slices(expand_box(source.box, radius, x))] = False
    return int(is_changed.sum())


def score_relighting(model: tra.Model, x: Tensor, source: Segment) -> Iterator[tuple[str, float]]:
    """For each illumination f, project the instance's change under f(x) onto f(y) - y."""
    y, generated = replace_instances(model, x, [source])
    mask = build_union_mask(generated, get_full_box(x))
    for name, illuminate in ILLUMINATIONS.items():
        expected = (illuminate(y) - y)[:, mask]
        if expected.abs().mean() >= 1:  # an instance in a grayscale image is already gray
            relit, _ = replace_instances(model, illuminate(x).round().byte(), [source])
            actual = (relit.float() - y)[:, mask]
            yield f"light: {name}", float((actual * expected).sum() / expected.square().sum())


def score_video(model: tra.Model, directory: Path) -> dict[str, object]:
    """Return the `clip` metrics. A difference is the mean absolute error of two masked crops."""
    paths = find_images(directory / "frames")
    labels = LabelIndex(paths, [], [(model.source, str(directory / "masks"))])
    orientations = []
    thumbnails = []
    for x, segments in read_samples(labels, paths):
        y, generated = replace_instances(model, x, instances(segments, model.source)[:1])
        for instance in generated:
            orientations.append(is_facing_right(instance))
            crop = y[box_to_slices(instance.box)].float() * instance.mask
            thumbnails.append(data.resize(crop, THUMBNAIL_SIZE))
    differences = [float((a - b).abs().mean()) for a, b in combinations(thumbnails, 2)]
    return {
        "clip: frames with an instance": f"{len(thumbnails)} of {len(paths)}",
        "clip: flips": sum(a != b for a, b in pairwise(orientations)),
        "clip: largest difference": round(max(differences, default=0), 1),
    }


def correlate_detail(x: Tensor, y: Tensor, region: Tensor) -> list[float]:
    """Return [the correlation of high frequencies in `region`], or [] if `x` has none there."""
    interior = erode(region[None].float(), DETAIL_MARGIN)[0] > 0
    gray = torch.stack([x, y]).float().mean(1)
    detail = (gray - box_blur(gray, DETAIL_RADIUS))[:, interior]
    if detail.shape[1] < 100 or detail[0].std() < 1:  # below one gray level, it is rounding noise
        return []
    return [float(detail.corrcoef()[0, 1].nan_to_num())]


def compute_metrics(args: Namespace) -> dict[str, object]:
    paths = find_images(args.images)
    labels = LabelIndex(paths, args.annotations, [])
    things = [piit.load(args.thing, "tra", args.reverse)] if args.thing else []
    stuff = {args.stuff[0]: piit.load(args.stuff[1], "sra", args.reverse)} if args.stuff else {}
    things, stuff = piit.resolve_class_names(things, stuff, labels.classes)
    translated_classes = {model.source for model in things} | set(stuff)

    totals: Counter[str] = Counter()
    rates: dict[str, list[bool]] = defaultdict(list)
    means: dict[str, list[float]] = defaultdict(list)
    for x, segments in read_samples(labels, paths):
        result = piit.translate(to_image(x), segments, things, stuff, args.styles, 0, args.paper)
        x_thing = to_tensor(result.things)
        for model in things:
            sources = instances(segments, model.source)
            totals["context: pixels changed"] += count_context_changes(x, x_thing, sources)
            sources = [source for source in sources if source.area >= SMALL_AREA]
            if args.detector and sources:
                for name, is_detected in run_detector(model, x_thing, sources):
                    rates[name].append(is_detected)
            for source in sources:
                if args.light and source.area >= LARGE_AREA:
                    for name, score in score_relighting(model, x, source):
                        means[name].append(score)

        others = [item for item in segments if item.thing and item.name not in translated_classes]
        thing_mask = build_union_mask(others, get_full_box(x))[None].float()
        thing_mask = erode(thing_mask, math.ceil(BOUNDARY_WIDTH * max(get_size(x))))
        for name, style_model in stuff.items():
            region = data.get_class_mask(name, segments, x)
            style = getattr(style_model, "style_name", None)
            for y in map(to_tensor, result.styles if region.any() else []):
                totals["values changed in things"] += int(((y != x_thing) * thing_mask).sum())
                means["detail"] += correlate_detail(x_thing, y, region)
                if style in FITS:
                    mean_color = y[:, region].float().mean(1).tolist()
                    rates[f"fit {style}"].append(FITS[style](*mean_color))

    counts = {name: f"{sum(values)} of {len(values)}" for name, values in sorted(rates.items())}
    averages = {name: round(fmean(values), 2) for name, values in means.items() if values}
    return (score_video(things[0], args.clip) if args.clip else {}) | counts | totals | averages


def parse_arguments(argv: Sequence[str] | None = None) -> Namespace:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--images", type=Path, required=True, help="image directory; unlabeled images are skipped")
    add("--annotations", type=Path, action="append", required=True)
    add("--thing", metavar="[NAME=]RUN", help="as in piit.py")
    add("--stuff", type=piit.parse_stuff_argument, metavar="NAME=RUN", help="as in piit.py")
    add("--styles", type=int, default=1, metavar="N", help="styles per region (default: 1)")
    add("--paper", action="store_true", help="as in piit.py")
    add("--reverse", action="store_true", help="as in piit.py")
    add("--no-detector", dest="detector", action="store_false", help="skip the `seen as` metrics")
    add("--light", action="store_true", help="add `light`: 5 more translations per large source")
    add("--clip", type=Path, metavar="DIR", help="a video of one source, in frames/ and masks/")
    args = parser.parse_args(argv)
    if (args.light or args.clip) and (args.paper or not args.thing):
        parser.error("--light and --clip evaluate the extensions: give --thing, and omit --paper")
    return args


if __name__ == "__main__":
    with exit_on_input_error():
        print(json.dumps(compute_metrics(parse_arguments()), indent=1))
