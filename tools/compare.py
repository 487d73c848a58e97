"""Compare runs at their latest common step: print a table, and draw their previews and curves."""

import argparse
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from readers.errors import InputError
from readers.images import open_image
from runtime import checkpoints, config, figures
from runtime.outputs import OutputDirectory
from runtime.system import exit_on_input_error
from training.logger import COLORS, Table, draw_plot
from training.metrics import SAMPLE_COUNT

PREVIEW_PATTERN = f"previews/{7 * '[0-9]'}.jpg"
LABEL_WIDTH = 130  # pixels of the row labels of a preview
SHOWN_SAMPLE_COUNT = 3  # columns of each preview


class Run(NamedTuple):
    name: str
    settings: dict[str, Any]  # with the fingerprint of the dataset
    metrics: dict[str, float]  # at the compared step
    curves: dict[str, np.ndarray]  # of metrics.csv and log.csv, up to that step
    preview: Image.Image  # of the direction i to r


def load_runs(directories: Sequence[Path]) -> tuple[list[Run], int]:
    """Return the runs in `directories` and their step: the latest at which all have a preview."""
    step_sets = [{int(path.stem) for path in d.glob(PREVIEW_PATTERN)} for d in directories]
    if not (common_steps := set.intersection(*step_sets)):
        details = [f"{d} has {sorted(steps) or 'none'}" for d, steps in zip(directories, step_sets)]
        raise InputError(f"the runs need previews of the same step, but {', '.join(details)}")
    step = max(common_steps)
    is_unique = len({directory.resolve().name for directory in directories}) == len(directories)
    return [load_run(d, d.resolve().name if is_unique else str(d), step) for d in directories], step


def load_run(directory: Path, name: str, step: int) -> Run:
    try:
        checkpoint = checkpoints.read_checkpoint(directory / "checkpoint.pt", "tra", mmap=True)
    except InputError:
        checkpoint = checkpoints.read_checkpoint(directory / "checkpoint.pt", "sra", mmap=True)
    settings = asdict(config.load_saved_config(checkpoint)) | checkpoint["fingerprint"]
    curves = Table(directory / "metrics.csv", step).get_curves()
    metrics = {key: points[-1, 1] for key, points in curves.items() if points[-1, 0] == step}
    curves |= Table(directory / "log.csv", step).get_curves()
    preview = open_image(directory / f"previews/{step:07}.jpg")
    width = LABEL_WIDTH + (preview.width - LABEL_WIDTH) * SHOWN_SAMPLE_COUNT // SAMPLE_COUNT
    height = preview.height // (1 if settings.get("mode") == "redraw" else 2)
    return Run(name, settings, metrics, curves, preview.crop((0, 0, width, height)))


def print_table(runs: list[Run], step: int) -> None:
    """Print a column for each of `runs`, with the settings that differ and all metrics."""
    rows = [[f"step {step}", *(run.name for run in runs)]]
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        if len(set(cells := [str(run.settings.get(key, "-")) for run in runs])) > 1:
            rows.append([key, *cells])
    for key in sorted({key for run in runs for key in run.metrics}):
        cells = [f"{run.metrics[key]:.3f}" if key in run.metrics else "-" for run in runs]
        rows.append([key, *cells])
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def draw_column(runs: list[Run], index: int, caption: str) -> Image.Image:
    """Return the name, `caption`, preview and metrics of `runs[index]`. A worst value is red."""
    run, first_run = runs[index], runs[0]
    changes = [f"{k} = {v}" for k, v in run.settings.items() if first_run.settings.get(k) != v]
    has_labels = run is first_run or run.preview.size != first_run.preview.size
    has_labels |= any(run.settings[key] != first_run.settings[key] for key in ("source", "target"))
    left = LABEL_WIDTH if has_labels else 0
    column = Image.new("RGB", (left + 410, run.preview.height + 240), "white")
    column.paste(run.preview, (left - LABEL_WIDTH, 140))
    draw = ImageDraw.Draw(column)
    draw.text((left, 0), run.name, COLORS[index % len(COLORS)], font_size=26)
    text = textwrap.fill(caption or ", ".join(changes), 42, max_lines=4)
    draw.text((left, 38), text, "black", font_size=19)
    for line, key in enumerate(key for key in run.metrics if key.endswith("_r")):
        values = [other.metrics[key] for other in runs if key in other.metrics]
        is_worst = run.metrics[key] == (min if "diversity" in key else max)(values)
        position = left, run.preview.height + 144 + 22 * line
        color = "red" if is_worst and len(set(values)) > 1 else "black"
        draw.text(position, f"{key} {run.metrics[key]:.3f}", color, font_size=19)
    return column


def draw_comparison(runs: list[Run], title: str, captions: dict[str, str]) -> Image.Image:
    """Return `runs` side by side above their curves. `captions` replace the settings, by name."""
    columns = [draw_column(runs, k, captions.get(run.name, "")) for k, run in enumerate(runs)]
    width = max(sum(column.width for column in columns), 1000)
    panels = []
    for key in dict.fromkeys(key for run in runs for key in run.curves if key.endswith("_r")):
        curves = {index: run.curves[key] for index, run in enumerate(runs) if key in run.curves}
        panels.append(draw_plot(key, curves))
    panel_rows = list(batched(panels or [Image.new("1", (1, 1))], width // 332, strict=False))
    plots = figures.draw_grid(panel_rows)
    plots_top = 60 + max(column.height for column in columns)
    image = Image.new("RGB", (width, plots_top + plots.height), "white")
    ImageDraw.Draw(image).text((4, 10), title, "black", font_size=30)
    for index, column in enumerate(columns):
        image.paste(column, (sum(previous.width for previous in columns[:index]), 60))
    image.paste(plots, (0, plots_top))
    return image


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run directory")
    parser.add_argument("--out", type=Path, default="out", help="the directory for compare.png")
    args = parser.parse_args(argv)
    with exit_on_input_error():
        runs, step = load_runs(args.runs)
        print_table(runs, step)
        image = draw_comparison(runs, f"Step {step}, domain i to domain r", {})
        OutputDirectory(args.out).save_image(image, args.out / "compare.png", {"compare"})
        print(f"Wrote {args.out / 'compare.png'}")


if __name__ == "__main__":
    main()
