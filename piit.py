"""Panoptic image-to-image translation: translate an image's things, and restyle its stuff.

This file has the command, and `load` and `translate` for use from Python.
The paper's method is in data.py, models.py, tra.py, sra.py and panoptic.py.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any

from PIL import Image
lazy from torch import Tensor

from readers.errors import InputError
from runtime.system import PROJECT_ROOT, exit_on_input_error, format_command, parse_name_value
lazy import panoptic
lazy import sra
lazy import tra
lazy from data import Segment, build_union_mask, get_full_box, instances
lazy from extensions import crops, sky
lazy from extensions.placement import replace_instances
lazy from extensions.redraw import RedrawModel
lazy from extensions.styles import SkyModel, encode_reference_style, sample_style
lazy from readers.images import find_images, normalize_image, open_image, to_image, to_tensor
lazy from readers.labels import find_class, has_class, normalize_name
lazy from readers.masks import read_class_masks
lazy from readers.matching import LabelIndex
lazy from runtime import devices, figures, outputs
lazy from runtime.checkpoints import load

# Lazy imports (PEP 810) run on first use, so --help and argument errors do not load PyTorch.
if __name__ == "piit" and not __package__:  # imported from the checkout, perhaps through the cwd
    _ = load  # import our modules now, because they would not be found after os.chdir

__all__ = ["InputError", "Result", "load", "translate"]

MAX_STYLES = 60
SEED_LIMIT = 2**62  # a seed plus an offset must fit in PyTorch's 64 bits

# ---- The Python API


def translate(
    image: Image.Image,
    masks: dict[str, Any] | list[Segment],
    things: Sequence[tra.Model] = (),
    stuff: dict[str, sra.Model] | None = None,
    styles: int = 1,
    seed: int = 0,
    paper: bool = False,
    only: Sequence[int] = (),
    style_from: dict[str, Image.Image] | None = None,
    thing_seed: int = 0,
    relight: bool = False,
) -> Result:
    """Eq. 1 and 2: return `image` with some classes translated, and all others preserved.

    `masks`, `stuff` and `style_from` are keyed by class name. The models in `things` and `stuff`
    come from `load`, or are any `tra.Model` and `sra.Model`. The rest are the command's flags.
    """
    stuff = {} if stuff is None else stuff
    validate_arguments(masks, things, stuff, styles, paper)
    image = normalize_image(image)
    x = to_tensor(image)
    # The styles are rendered later, when the caller may have modified or closed `image`.
    template = to_image(x, image) if image.has_transparency_data else image.crop((0, 0, 1, 1))
    if template.mode == "RGBA":  # the colors stored under alpha 0 are arbitrary: show G white
        x = x.masked_fill(to_tensor(template.getchannel("A")) == 0, 255)
    if isinstance(masks, dict):
        things, stuff = resolve_class_names(things, stuff, {normalize_name(name) for name in masks})
        masks = read_class_masks(masks, image.size)
    source_classes = dict.fromkeys(model.source for model in things)
    sources = [instance for name in source_classes for instance in instances(masks, name)]
    segments = freeze_unselected(masks, sources, only) if only else list(masks)
    if relight and not any(map(sky.is_sky, stuff)):
        raise InputError("--relight takes its illumination from the new sky: it needs --stuff sky")

    # Fig. 2. The paper and the extensions differ only in the two functions that are passed in.
    translate_class = translate_as_paper if paper else partial(replace_instances, seed=thing_seed)
    build_region = panoptic.build_labeled_region if paper else sky.build_matted_region
    x_thing, new_segments = panoptic.translate_things(x, segments, things, translate_class)
    regions = panoptic.find_regions(x_thing, new_segments, stuff, build_region)
    style_codes = build_style_codes(stuff, range(seed, seed + styles), style_from or {})
    sky_mattes = [region.B for name, region in zip(stuff, regions) if relight and sky.is_sky(name)]

    is_changed = (x_thing != x).any(0) | any(B.any() for B in sky_mattes)
    for region in regions:
        is_changed |= region.B > 0
    if template.mode == "RGBA":  # generated instances are opaque, and other pixels keep their alpha
        generated_instances = [segment for segment in new_segments if segment.generated]
        is_generated = build_union_mask(generated_instances, get_full_box(x))
        template.paste("white", mask=Image.fromarray(is_generated.numpy()))
        is_changed |= is_generated
    thumbnails: dict[int, Image.Image] = {}

    @lru_cache(maxsize=1)
    def render_style(index: int) -> Image.Image:
        """Return Eq. 3 for `Result.styles[index]`, and store its thumbnail for the figure."""
        y = panoptic.paste_regions(x_thing, regions, style_codes[index])
        for B in sky_mattes:
            y = sky.relight_image(x_thing, y, B)
        thumbnails[index] = figures.make_thumbnail(y)
        return to_output_image(y, template)

    def draw_figure() -> Image.Image:
        for index in set(range(styles)) - thumbnails.keys():
            render_style(index)
        style_thumbnails = [thumbnails[index] for index in range(styles)]
        overlay = figures.draw_masks(x, stuff_segments, sources)
        return figures.draw_figure_5(overlay, x, x_thing, style_thumbnails, seed)

    mask = Image.fromarray(is_changed.numpy()).convert("L")
    stuff_segments = [segment for segment in segments if segment.name in stuff]
    stuff_names = [segment.name for segment in stuff_segments]
    counts = {name: stuff_names.count(name) for name in stuff if name != "all"}
    counts |= {name: len(instances(segments, name)) for name in source_classes}
    images = LazyImages(range(styles), render_style)
    return Result(images, to_output_image(x_thing, template), mask, counts, draw_figure)


def to_output_image(y: Tensor, template: Image.Image) -> Image.Image:
    """Return `y` with the alpha and metadata of `template`, and its colors where alpha is 0."""
    image = to_image(y, template)
    if template.mode == "RGBA":
        image.paste(template, mask=template.getchannel("A").point([255] + [0] * 255))
    return image


def translate_as_paper(
    model: tra.Model, x: Tensor, segments: list[Segment]
) -> tuple[Tensor, list[Segment]]:
    """Return G's output for the input that it was trained on: instance crops, or all of `x`."""
    if isinstance(model, crops.CropModel):
        return crops.translate_crops(model, x, segments)
    return panoptic.translate_full_image(model, x, segments)


def is_list_of(values: object, item_type: type) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(item, item_type) for item in values)


def validate_arguments(masks: Any, things: Any, stuff: Any, styles: Any, paper: bool) -> None:
    if not isinstance(masks, dict) and not is_list_of(masks, Segment):
        raise InputError('masks must map class names to masks, as in {"car": mask}')
    if not is_list_of(things, tra.Model):
        raise InputError('things must be a list of TRA models, as in [piit.load("sheep", "tra")]')
    if not isinstance(stuff, dict) or not is_list_of(list(stuff.values()), sra.Model):
        raise InputError('stuff must be a dict of SRA models: {"sky": piit.load("sky", "sra")}')
    if not things and not stuff:
        raise InputError("things and stuff are both empty: pass at least one model")
    if not isinstance(styles, Integral) or styles < 1:
        raise InputError(f"styles must be a positive integer, not {styles!r}")
    models = [*things, *stuff.values()]
    if paper and any(isinstance(model, RedrawModel | SkyModel) for model in models):
        raise InputError(
            "--paper needs models of the paper's method: the shipped instagan and munit, "
            "or runs of any preset except TRA's redraw and SRA's standard"
        )


def resolve_class_names(
    things: Sequence[tra.Model], stuff: dict[str, sra.Model], classes: set[str]
) -> tuple[list[tra.Model], dict[str, sra.Model]]:
    """Return `things` and `stuff`, with each class name replaced by its match in `classes`."""
    classes = classes | {"all"} | {model.target for model in things}
    things = [replace(model, source=find_class(model.source, classes)) for model in things]
    return things, {find_class(name, classes): model for name, model in stuff.items()}


def freeze_unselected(segments: list[Segment], sources: list[Segment], only: Sequence[int]) -> list:
    """Return `segments`, with each of `sources` frozen unless its 1-based index is in `only`."""
    for index in only:
        if not 1 <= index <= len(sources):
            raise InputError(f"--only {index}: the image has {len(sources)} instances to translate")
    unselected = [source for index, source in enumerate(sources, 1) if index not in only]
    return [replace(item, frozen=True) if item in unselected else item for item in segments]


def build_style_codes(
    stuff: dict[str, sra.Model], seeds: range, style_from: dict[str, Image.Image]
) -> list[list[Tensor]]:
    """Return, for each of `seeds`, the style code s_r of each region, independent of the others."""
    codes = {name: [sample_style(model, seed) for seed in seeds] for name, model in stuff.items()}
    for name, reference_image in style_from.items():
        name = find_class(name, set(stuff), "the regions given to --stuff")
        s_r = encode_reference_style(stuff[name], to_tensor(normalize_image(reference_image)))
        codes[name] = [s_r] * len(seeds)
    return [[codes[name][index] for name in stuff] for index in range(len(seeds))]


@dataclass
class LazyImages(Sequence):
    """Images that are rendered on access: 60 styles of a large image would not fit in memory."""

    indices: range
    render_image: Callable[[int], Image.Image]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return [self.render_image(index) for index in self.indices[key]]
        return self.render_image(self.indices[key])


@dataclass
class Result:
    styles: Sequence[Image.Image]  # the translated image in each style
    things: Image.Image  # the image after TRA, before SRA
    mask: Image.Image  # nonzero wherever a style may differ from the input
    found: dict[str, int]  # the number of segments of each source class and region
    draw_figure: Callable[[], Image.Image]

    @cached_property
    def figure(self) -> Image.Image:
        """A row of Fig. 5."""
        return self.draw_figure()


# ---- The command


def parse_stuff_argument(text: str) -> tuple[str, str]:
    return ("sky", "sky") if text.strip().casefold() == "sky" else parse_name_value(text)


def parse_indices(text: str) -> list[int]:
    return [int(index) for index in text.split(",")]


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add_list = partial(add, action="append", default=[])
    add_pairs = partial(add_list, type=parse_name_value, metavar="NAME=PATH")
    add_switch = partial(add, action="store_true")
    add_integer = partial(add, type=int, default=0, metavar="N")

    add("--image", type=Path, required=True, metavar="PATH", help="an image, or a directory")
    add("--out", type=Path, default="out", metavar="DIR", help="output directory (default: out)")
    add_list("--annotations", type=Path, metavar="FILE", help="COCO, labelme or Cityscapes labels")
    add_pairs("--mask", help="a mask of the class NAME, or a directory of masks")
    add_list(
        "--thing",
        metavar="[NAME=]RUN",
        help="translate the class NAME with a TRA run, or the shipped sheep, horse or instagan; "
        "`car` is short for car=sheep; several are applied in order",
    )
    add_pairs(
        "--stuff",
        type=parse_stuff_argument,
        metavar="NAME=RUN",
        help="restyle the region NAME with an SRA run, or the shipped sunset, storm, blue or "
        "munit; `sky` alone alternates between the first three",
    )
    add_integer("--styles", default=1, help=f"number of styles, up to {MAX_STYLES} (default: 1)")
    add_integer("--seed", help="random seed of SRA: style K uses seed + K - 1 (default: 0)")
    add_switch("--paper", help="use the paper's method, with its artifacts (instagan and munit)")
    add_switch("--relight", help="match the illumination of the whole image to the new sky")
    add_pairs("--style-from", help="encode the style of the region NAME from a reference image")
    add_integer("--thing-seed", help="random seed of the generated instances (default: 0)")
    add("--only", type=parse_indices, metavar="1,3", help="instances to translate; see figures/")
    add_switch("--reverse", help="translate from the target domain to the source domain")
    add_switch("--stages", help="also write the image after TRA, and the mask of changed pixels")
    add("--device", help="cpu, cuda or mps (default: a GPU if one is usable)")
    add_switch("--plain", help="disable all speed optimizations, such as autocast")

    args = parser.parse_args(argv)
    if not 1 <= args.styles <= MAX_STYLES:
        parser.error(f"--styles must be from 1 to {MAX_STYLES}, not {args.styles}")
    for flag, seed in (("--seed", args.seed), ("--thing-seed", args.thing_seed)):
        if not 0 <= seed < SEED_LIMIT:
            parser.error(f"{flag} must be from 0 to 2^62 - 1, not {seed}")
    if len({name.strip().casefold() for name, _ in args.stuff}) < len(args.stuff):
        parser.error("--stuff names a region twice; for several styles of one region use --styles")
    if not args.image.exists() and args.image.parts[:1] == ("examples",):
        args.image = PROJECT_ROOT / args.image  # the example is installed with the package
    return args


def select_default_models(args: argparse.Namespace, classes: set[str]) -> None:
    """Set `args.thing` and `args.stuff` to the shipped models that apply to `classes`."""
    use_paper_models = args.paper or args.reverse  # only those have both directions
    thing_run, stuff_run = ("instagan", "munit") if use_paper_models else ("sheep", "sky")
    thing_class = "sheep" if args.reverse else "car"
    missing = [name for name in (thing_class, "sky") if not has_class(name, classes)]
    if len(missing) == 2:  # raise the error that lists the nearest class names
        find_class(thing_class, classes, "with no --thing or --stuff, the labels")
    args.thing = [] if thing_class in missing else [thing_run]
    args.stuff = [] if "sky" in missing else [("sky", stuff_run)]
    note = f"; the labels have no {missing[0]}" if missing else ""
    print(
        f"No --thing or --stuff given: using the shipped models, "
        f"{thing_run} for each {thing_class} and {stuff_run} for the sky{note}."
    )


def select_labeled_images(args: argparse.Namespace, paths: list[Path], labels: LabelIndex) -> list:
    """Return those of `paths` that have the labels to be translated, and report the others."""
    if not args.thing and {name for name, _ in args.stuff} == {"all"}:
        return paths  # the region `all` needs no mask
    if not labels.classes:
        command = format_command("piit-segment", "tools/segment.py", args.image)
        raise InputError(
            f"{args.image}: has no masks. Pass --annotations or --mask, or generate them with:\n"
            f"{command}"
        )
    if not labels.labeled_images:
        subject = "this image" if args.image.is_file() else f"any of these {len(paths)} images"
        raise InputError(f"{args.image}: the labels do not list {subject}")
    for path in paths:
        if path not in labels.labeled_images:
            print(f"skipped {path}: the labels do not list it", file=sys.stderr)
    return [path for path in paths if path in labels.labeled_images]


def plan_outputs(out: Path, name: Path, styles: int, stages: bool) -> dict[Path, int | str]:
    """Map each output file of an image to its content: a style index, or a field of `Result`."""
    files: dict[Path, int | str] = {out / f"{name}.png": 0}
    if styles > 1:
        files |= {out / f"styles/{name}-{index + 1}.png": index for index in range(styles)}
    if stages:
        files |= {out / f"things/{name}.png": "things", out / f"masks/{name}.png": "mask"}
    return files | {out / f"figures/{name}.jpg": "figure"}


def save_result(result: Result, plan: dict[Path, int | str], save_image: Callable) -> None:
    """Write the files of `plan`. If nothing changed, those in styles/ only replace stale ones."""
    for index, (file, content) in enumerate(plan.items()):
        if isinstance(content, str):
            save_image(getattr(result, content), file)
        elif index == 0 or result.mask.getbbox() or file.exists():
            save_image(result.styles[content], file)


def translate_files(args: argparse.Namespace) -> None:
    """Translate every image under `args.image`, and write the results to `args.out`."""
    all_paths = find_images(args.image)
    if args.only and len(all_paths) > 1:
        raise InputError(f"--only needs a single image, but {args.image} has {len(all_paths)}")
    labels = LabelIndex(all_paths, args.annotations, args.mask)
    image_paths = select_labeled_images(args, all_paths, labels)

    if not args.thing and not args.stuff:
        select_default_models(args, labels.classes)
    load_model = partial(load, reverse=args.reverse, device=args.device, plain=args.plain)
    things = [load_model(run, "tra") for run in args.thing]
    stuff = {name: load_model(run, "sra") for name, run in args.stuff}
    things, stuff = resolve_class_names(things, stuff, labels.classes)
    classes = [*(model.source for model in things), *stuff]
    flags = "styles", "seed", "paper", "only", "thing_seed", "relight"
    options = {flag: getattr(args, flag) for flag in flags}
    options["style_from"] = {name: open_image(Path(path)) for name, path in args.style_from}

    input_paths = [*all_paths, *labels.files, *(Path(path) for _, path in args.style_from)]
    output_directory = outputs.OutputDirectory(args.out, input_paths)
    names = outputs.assign_output_names(all_paths, args.image)
    owners = {path: outputs.compute_owners(path, names[path]) for path in image_paths}
    plans = {path: plan_outputs(args.out, names[path], args.styles, args.stages) for path in owners}
    output_directory.check_overwrites([(file, owners[key]) for key in plans for file in plans[key]])

    sheet_rows: dict[Path, Image.Image] = {}
    deferred_paths: list[Path] = []
    failure_count = 0
    translated_count = 0
    for index, path in enumerate(chain(image_paths, deferred_paths)):
        try:
            outputs.validate_output_names(path, plans[path])
            image = open_image(path)
            segments = labels.read_segments(path, image.size, classes)
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)
            failure_count += 1
            continue
        result = translate(image, segments, things, stuff, **options)
        summary = ", ".join(f"{count} {name}" for name, count in result.found.items()) or "all"
        if result.mask.getbbox():
            translated_count += 1
        elif translated_count or not any(map(Path.exists, plans[path])):
            summary += ": nothing to translate"  # still written: a video needs all its frames
        elif index < len(image_paths):  # a job that translates nothing must not replace results
            deferred_paths.append(path)
            continue
        else:
            print(f"{path}: {summary}: nothing to translate, so its earlier results are kept")
            continue
        save_result(result, plans[path], partial(output_directory.save_image, owners=owners[path]))
        if figures.fits_on_sheet([*sheet_rows.values(), result.figure]):
            sheet_rows[path] = result.figure
        print(f"{path}: {summary} -> {args.out / names[path]}.png")

    if args.image.is_dir() and translated_count:
        sheet = figures.draw_sheet([sheet_rows[path] for path in image_paths if path in sheet_rows])
        sheet_path = output_directory.save_sheet(sheet, args.image)
        print(f"Contact sheet of {len(sheet_rows)} figures -> {sheet_path}")
    if failure_count:
        message = f"error: of {len(image_paths)} images, {failure_count} could not be read or saved"
        sys.exit(message if failure_count > 1 else 1)
    if not translated_count:
        cause = f"the labels have no {' or '.join(classes)}"
        raise InputError(f"{args.image}: nothing was translated: {cause}")


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    with exit_on_input_error(), devices.configure_process(args.plain):
        translate_files(args)


if __name__ == "__main__":
    main()
