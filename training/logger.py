"""A run's CSV tables, its progress line, and plots of the tables' columns."""

import re
import time
import zlib
from collections import defaultdict
from contextlib import suppress
from datetime import timedelta
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from runtime.figures import draw_grid
from runtime.system import write_atomically

PROGRESS_INTERVAL = 10  # seconds between progress lines
MAX_PLOT_ROWS = 20000  # a longer table is subsampled
MAX_PLOT_POINTS = 60  # per curve; each point is the mean of consecutive rows
COLORS = ["black", "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "gray"]


class Table:
    """A CSV file of numbers by step. The rows are buffered, because Excel locks an open file.

    Rows in our format are loaded, up to `max_step`. A file with any other content, as a spreadsheet
    may save it, is copied to NAME-edited-CHECKSUM.csv before it is rewritten.
    """

    def __init__(self, path: Path, max_step: int) -> None:
        self.path = path
        content = path.read_bytes() if path.exists() else b""
        header, *lines = content.decode("utf-8-sig", "replace").splitlines() or [""]
        self.columns = header.split(",") if header.startswith("step,") else ["step"]
        row_pattern = re.compile("[0-9]+" + ",(?:[-+.0-9eE]*|nan|-?inf)" * (len(self.columns) - 1))
        self.rows = sorted(filter(row_pattern.fullmatch, lines), key=get_step)
        self.expected_size = len(content) if content == self.encode_rows() else 0

        self.rows = [row for row in self.rows if get_step(row) <= max_step]
        self.columns = self.columns if self.rows else ["step"]
        self.flushed_count = 0  # rows that are in the file; with 0, it is rewritten

    def add_row(self, step: int, values: dict[str, float]) -> None:
        if new_columns := sorted(values.keys() - self.columns):  # also after adding a loss
            self.columns += new_columns
            self.rows = [row + "," * len(new_columns) for row in self.rows]
            self.flushed_count = 0
        cells = [f"{values[name]:.7g}" if name in values else "" for name in self.columns[1:]]
        self.rows.append(",".join([str(step), *cells]))

    def encode_rows(self) -> bytes:
        return "\n".join([",".join(self.columns), *self.rows, ""]).encode()

    def flush_rows(self) -> None:
        """Write the buffered rows. If the file is locked, `open` fails and they stay buffered."""
        with suppress(PermissionError):
            with open(self.path, "ab") as file:
                is_modified = file.tell() != self.expected_size
                if self.flushed_count and not is_modified:
                    file.writelines(f"{row}\n".encode() for row in self.rows[self.flushed_count :])
            if is_modified and (content := self.path.read_bytes()):
                self.save_copy(f"edited-{zlib.crc32(content):08x}", content, "has been edited")
            if is_modified or not self.flushed_count:
                write_atomically(self.path, lambda file: file.write(self.encode_rows()))
            self.flushed_count = len(self.rows)
            self.expected_size = self.path.stat().st_size

    def save_copy(self, suffix: str, content: bytes, reason: str) -> None:
        copy_path = self.path.with_stem(f"{self.path.stem}-{suffix}")
        write_atomically(copy_path, lambda file: file.write(content))
        print(f"{self.path} {reason}, so its content is saved as {copy_path}.")

    def close(self) -> None:
        self.flush_rows()
        if self.flushed_count < len(self.rows):
            self.save_copy(f"to-step-{get_step(self.rows[-1])}", self.encode_rows(), "is locked")

    def get_curves(self) -> dict[str, np.ndarray]:
        """Return the finite points of each column that has any, as (K, 2): step and value."""
        rows = self.rows[:: 1 + len(self.rows) // MAX_PLOT_ROWS]
        columns = np.genfromtxt(rows, delimiter=",", ndmin=2).T if rows else np.empty(0)
        curves = {}
        for name, values in zip(self.columns[1:], columns[1:]):
            if (is_finite := np.isfinite(values)).any():
                curves[name] = np.column_stack([columns[0], values])[is_finite]
        return curves


def get_step(row: str) -> int:
    return int(row.partition(",")[0])


class Logger(Table):
    """The table log.csv of a run that trains from `step` to `last_step`, and its progress line."""

    def __init__(self, path: Path, step: int, last_step: int) -> None:
        super().__init__(path, step)
        self.first_step = step + 1
        self.last_step = last_step
        self.print_time = time.monotonic()
        self.recent_values: dict[str, list[float]] = defaultdict(list)  # since the last line
        self.skipped_count = 0  # steps with non-finite gradients

    def add_row(self, step: int, values: dict[str, float]) -> None:
        super().add_row(step, values)
        for name, value in values.items():
            self.recent_values[name].append(value)
        self.skipped_count += bool(values["skipped"])
        elapsed = time.monotonic() - self.print_time
        if step in (self.first_step, self.last_step) or elapsed >= PROGRESS_INTERVAL:
            self.print_progress(step, elapsed / len(self.recent_values["skipped"]))
            self.flush_rows()

    def print_progress(self, step: int, step_time: float) -> None:
        """Print the mean losses of the direction i to r since the previous line."""
        remaining = timedelta(seconds=round(step_time * (self.last_step - step)))
        line = f"step {step}/{self.last_step}  {step_time:.3g} s/step  {remaining} left "
        for name, values in self.recent_values.items():
            if name.endswith("_r"):
                line += f" {name} {sum(values) / len(values):.2f}"
        print(f"{line}  {self.skipped_count} skipped" if self.skipped_count else line, flush=True)
        self.print_time = time.monotonic()
        self.recent_values.clear()

    def save_plot(self, path: Path) -> None:
        panels = [draw_plot(name, {0: points}) for name, points in self.get_curves().items()]
        draw_grid(list(batched(panels, 4, strict=False))).save(path)


def compute_ticks(values: np.ndarray) -> np.ndarray:
    """Return ticks that cover 0 and `values`, spaced by 1, 2 or 5 times a power of 10."""
    low, high = min(values.min(), 0), max(values.max(), 0)
    min_spacing = (high - low or 1) / 5
    spacings = np.array([1, 2, 5, 10]) * 10 ** np.floor(np.log10(min_spacing))
    spacing = spacings[spacings >= min_spacing][0]
    return spacing * np.arange(low // spacing, np.ceil(high / spacing) + 1 + (high == low))


def draw_plot(title: str, curves: dict[int, np.ndarray]) -> Image.Image:
    """Return a plot of `curves`: points (K, 2) of step and value, by index into COLORS."""
    smoothed = {}
    for index, points in curves.items():
        chunks = np.array_split(points, min(len(points), MAX_PLOT_POINTS))
        smoothed[index] = np.array([chunk.mean(0) for chunk in chunks])
    x_ticks, y_ticks = map(compute_ticks, np.vstack(list(smoothed.values())).T)
    left, top, right, bottom = 48, 26, 306, 176  # the axes, in pixels

    panel = Image.new("RGB", (330, 200), "white")
    draw = ImageDraw.Draw(panel)
    draw.text((left, 4), f"{title} by step", "black", font_size=15)
    for tick, x in zip(x_ticks, np.linspace(left, right, len(x_ticks))):
        draw.line([(x, top), (x, bottom + 3)], "lightgray")
        draw.text((x, bottom + 7), f"{tick:g}", "black", anchor="mt", font_size=12)
    for tick, y in zip(y_ticks, np.linspace(bottom, top, len(y_ticks))):
        draw.line([(left - 3, y), (right, y)], "lightgray")
        draw.text((left - 6, y), f"{tick:g}", "black", anchor="rm", font_size=12)
    for index, points in smoothed.items():
        xs = np.interp(points[:, 0], x_ticks[[0, -1]], [left, right])
        ys = np.interp(points[:, 1], y_ticks[[0, -1]], [bottom, top])
        draw.line(list(zip(xs, ys)), COLORS[index % len(COLORS)], 2)
        draw.circle((xs[-1], ys[-1]), 3, COLORS[index % len(COLORS)])
    return panel
