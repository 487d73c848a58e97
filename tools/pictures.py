"""Draw the demo's contact sheet, or the figures of the docs, from synthetic scenes."""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import panoptic
import piit
import scenes
import tra
from data import Photos, Segment, Size, instances, squash, to_uint8
from extensions import sky, styles
from readers.errors import InputError
from readers.images import open_image, to_image, to_tensor
from readers.matching import LabelIndex
from runtime import figures
from runtime.outputs import OutputDirectory
from runtime.system import PROJECT_ROOT, exit_on_input_error

EXAMPLE_SEED = 5  # of examples/street.png
FOUR_CARS_SEED = 11  # of a scene that takes two rounds
STYLE_SEED = 5  # of the README's first style
FIGURE_HEIGHT = 200  # pixels

Scene = tuple[Image.Image, list[Segment]]


def write_sheet(output_directory: Path) -> None:
    """Write sheet.png, with all the rows of Fig. 5 that piit.py wrote to `output_directory`."""
    rows = [open_image(path) for path in sorted(output_directory.glob("figures/*.jpg"))]
    if not rows:
        raise InputError(f"{output_directory}: has no figures. Pass the --out of piit.py.")
    path = output_directory / "sheet.png"
    OutputDirectory(output_directory).save_image(figures.draw_sheet(rows), path, {"sheet"})
    print(f"Wrote {path}")


def generate_scene(seed: int, size: Size, copy_path: Path | None = None) -> Scene:
    """Return a street scene. With `copy_path`, also save it there, beside its COCO JSON."""
    with tempfile.TemporaryDirectory() as directory:
        scenes.write_split(Path(directory), "one", [("car", "day")], [seed], size)
        path = Path(directory, "one/0001.png")
        labels_path = Path(directory, "annotations/instances_one.json")
        image = open_image(path)
        if copy_path:
            image.save(copy_path, optimize=True)
            content = json.loads(labels_path.read_text())
            content["images"][0]["file_name"] = copy_path.name
            copy_path.with_suffix(".json").write_text(json.dumps(content) + "\n")
        return image, LabelIndex([path], [labels_path], []).read_segments(path, size)


def save_figure(name: str, images: Sequence[Image.Image], titles: list[str]) -> None:
    thumbnails = [figures.make_thumbnail(to_tensor(image), FIGURE_HEIGHT) for image in images]
    figures.draw_grid([thumbnails], titles).save(PROJECT_ROOT / f"docs/{name}.jpg", quality=88)


def write_example_figures() -> None:
    """Write the example scene, its translations, and an interpolation of their two styles."""
    image, segments = generate_scene(EXAMPLE_SEED, (640, 480), PROJECT_ROOT / "examples/street.png")
    things = [piit.load("sheep", "tra")]
    stuff = {"sky": piit.load("sky", "sra")}
    result = piit.translate(image, segments, things, stuff, styles=2, seed=STYLE_SEED)
    relit = piit.translate(image, segments, things, stuff, seed=STYLE_SEED + 1, relight=True)
    titles = ["input", "sheep", "sky 1", "sky 2", "sky 2, --relight"]
    save_figure("street", [image, result.things, *result.styles, *relit.styles], titles)

    x = to_tensor(image)
    first, last = (styles.sample_style(stuff["sky"], STYLE_SEED + offset) for offset in (0, 1))
    regions = panoptic.find_regions(x, segments, stuff, sky.build_matted_region)
    codes = [torch.lerp(first, last, index / 4) for index in range(5)]
    images = [to_image(panoptic.paste_regions(x, regions, [s_r])) for s_r in codes]
    save_figure("walk", images, ["sky 1", "1/4", "1/2", "3/4", "sky 2"])


def write_rounds_figure(scene: Scene, demo: tra.Model) -> None:
    image, segments = scene
    cars = Photos.of([squash(to_tensor(image), instances(segments, "car"), demo.settings.size)])
    images = []
    for batch in [cars, *(tra.generate_instances(demo, cars.select_slots(0, n)) for n in (2, 4))]:
        images += [to_image(to_uint8(x[0])) for x in (batch.x, figures.overlay_masks(batch))]
    titles = ["input", "input masks", "round 1", "generated masks", "round 2", "generated masks"]
    save_figure("rounds", images, titles)


def write_green_road_figure(scene: Scene, demo: tra.Model, confounded: tra.Model) -> None:
    models = {"confounded, --paper": confounded, "confounded": confounded, "demo, --paper": demo}
    models |= {
        "instagan, --paper": piit.load("instagan", "tra"),
        "sheep": piit.load("sheep", "tra"),
    }
    results = [piit.translate(*scene, [models[key]], paper="--paper" in key) for key in models]
    save_figure(
        "green-road", [scene[0], *(result.things for result in results)], ["input", *models]
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flag = parser.add_argument
    add_flag("command", choices=["sheet", "docs"])
    add_flag("directory", type=Path, help="sheet: the --out of piit.py; docs: the TRA demo's run")
    add_flag("--confounded", metavar="RUN", help="a run on confounded scenes, for green-road.jpg")
    args = parser.parse_args(argv)
    with exit_on_input_error():
        if args.command == "sheet":
            return write_sheet(args.directory)
        demo = piit.load(args.directory, "tra")
        four_cars = generate_scene(FOUR_CARS_SEED, (256, 256))
        write_example_figures()
        write_rounds_figure(four_cars, demo)
        if args.confounded:
            write_green_road_figure(four_cars, demo, piit.load(args.confounded, "tra"))


if __name__ == "__main__":
    main()
