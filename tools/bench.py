"""Measure the time and peak memory of training and translation, on the synthetic dataset.

Each case runs in its own process, so that the peak memory belongs to that case alone.
"""

import argparse
import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from PIL import Image, ImageDraw

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import piit
import scenes
from data import Photos, Size
from extensions.settings import PRESETS
from readers.matching import find_dataset
from runtime import checkpoints, devices
from runtime.system import PROJECT_ROOT, exit_on_input_error
from train import Trainer
from training.datasets import build_sra_data, build_tra_data

COCO_SIZE = 640, 480
MIN_SECONDS = 3  # a fast case is repeated for at least this long
SCENE_COUNT = 24  # of cars and of sheep together
BATCH_COUNT = 8  # steps vary in their number of instances, so this many are timed together
NOISE_LEVELS = 4  # a noise-free image would compress faster than a photograph
CAR_PITCH = 1 / 6  # the horizontal distance between car masks, as a fraction of the width
# oneDNN, PyTorch and MKL read these at startup.
AVX2_ENVIRONMENT = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def measure_time(function: Callable[[], object], warmup_count: int = 1, count: int = 2) -> float:
    """Return the median seconds of at least `count` calls, after `warmup_count` calls."""
    durations: list[float] = []
    while len(durations) < warmup_count + count or sum(durations[warmup_count:]) < MIN_SECONDS:
        start = time.perf_counter()
        function()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        durations.append(time.perf_counter() - start)
    return median(durations[warmup_count:])


def measure_step(kind: str, preset: str, directory: Path, args: argparse.Namespace) -> float:
    """Return the seconds per training step, including the collation of its cached samples."""
    cfg = PRESETS[kind][preset]
    scenes.write_dataset(directory, SCENE_COUNT, size=COCO_SIZE)
    if kind == "sra":
        training_data = build_sra_data(cfg, directory / "day", directory / "dusk")
    else:
        dataset = find_dataset(directory, None)
        training_data = build_tra_data(cfg, ("car", dataset), ("sheep", dataset))
    trainer = Trainer(cfg, devices.select_device(args.device), args.plain, args.compile)
    batch_count = 1 if preset == "paper" else BATCH_COUNT

    def train_steps() -> None:
        for step in range(batch_count):
            batch = training_data.get_batch(step)
            if (kind, preset) == ("tra", "paper"):  # exactly two instances per image
                for domain, (x, masks, present) in batch.items():
                    batch[domain] = Photos(x, masks[:, [0, -1]], present[:, [0, 0]])
            trainer.train_step(batch)

    # A CUDA graph is compiled in its first call, and recorded in its second.
    return measure_time(train_steps, warmup_count=3 if args.compile else 1) / batch_count


def make_street_image(size: Size, seed: int) -> Image.Image:
    image = scenes.draw([seed], "car", "day", COCO_SIZE)[0].resize(size)
    width, height = size
    rng = np.random.default_rng(seed)
    chunk_rows = COCO_SIZE[1]  # a child process inherits the peak memory of this one
    for top in range(0, height, chunk_rows):
        chunk = np.asarray(image.crop((0, top, width, top + chunk_rows)))
        noise = rng.normal(0, NOISE_LEVELS, (chunk_rows, width, 1)).astype(np.int16)
        image.paste(Image.fromarray((chunk + noise).clip(0, 255).astype(np.uint8)), (0, top))
    return image


def make_masks(size: Size, car_count: int) -> dict[str, Image.Image]:
    """Return a map of instance ids with `car_count` cars in a row, and a mask of the sky."""
    cars = Image.new("L", size)
    for index in range(car_count):
        fractions = index * CAR_PITCH, 0.86, (index + 0.94) * CAR_PITCH, 0.98
        box = [fraction * length for fraction, length in zip(fractions, size * 2)]
        ImageDraw.Draw(cars).rounded_rectangle(box, size[1] // 30, fill=index + 1)
    sky = Image.new("L", size)
    sky.paste(255, (0, 0, size[0], int(0.3 * size[1])))
    return {"car": cars, "sky": sky}


def measure_paper_model(kind: str, directory: Path, args: argparse.Namespace) -> float:
    """Return the seconds of `piit.translate` at the training size: 2 instances, or 10 styles."""
    cfg = PRESETS[kind]["paper"]
    cfg = replace(cfg, size=cfg.size - cfg.trim, trim=0)
    metadata = {"kind": kind, "settings": asdict(cfg), "names": ["car", "sheep"], "aspects": [1, 1]}
    weights = {"generators": checkpoints.build_generators(cfg).state_dict(), "step": 1}
    checkpoints.write_checkpoint(directory / "model.pt", metadata | weights)
    model = piit.load(directory / "model.pt", kind, device=args.device, plain=args.plain)

    size = cfg.size, cfg.size
    translate = partial(piit.translate, make_street_image(size, 0), make_masks(size, 2), paper=True)
    if kind == "tra":
        translate = partial(translate, things=[model])
    else:
        translate = partial(translate, stuff={"sky": model}, styles=10)
    return measure_time(lambda: list(translate().styles))


def measure_command(
    image_count: int, size: Size, style_count: int, directory: Path, args: argparse.Namespace
) -> float:
    """Return the seconds of piit.py with the shipped models, from input files to output files."""
    for name in ("images", "car", "sky"):
        (directory / name).mkdir()
    for index in range(image_count):
        make_street_image(size, index).save(directory / f"images/{index}.jpg", quality=90)
        for name, mask in make_masks(size, 4).items():
            mask.save(directory / f"{name}/{index}.png")
    argv = [sys.executable, str(PROJECT_ROOT / "piit.py"), "--image=images"]
    argv += ["--mask=car=car:ids", "--mask=sky=sky", f"--styles={style_count}"]
    if args.plain:
        argv.append("--plain")
    if args.device:
        argv.append(f"--device={args.device}")
    run = partial(subprocess.run, argv, cwd=directory, check=True, stdout=subprocess.DEVNULL)
    return measure_time(run, warmup_count=0, count=1)


COMMAND_CASES = {
    "image": partial(measure_command, 1, COCO_SIZE, 1),
    "directory": partial(measure_command, 60, COCO_SIZE, 1),
    "large": partial(measure_command, 1, (4000, 3000), 10),
}
CASES = {
    f"{kind}-{name}": partial(measure_step, kind, name)
    for kind in PRESETS
    for name in PRESETS[kind]
}
CASES |= {f"translate-{kind}-paper": partial(measure_paper_model, kind) for kind in PRESETS}
CASES |= COMMAND_CASES


def run_case(args: argparse.Namespace) -> str:
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(None):
        seconds = CASES[args.only](Path(directory), args)
    process = resource.RUSAGE_CHILDREN if args.only in COMMAND_CASES else resource.RUSAGE_SELF
    peak_rss = resource.getrusage(process).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak_bytes = torch.cuda.max_memory_allocated() or peak_rss
    return f"{args.only:20} {seconds:8.3f} s {peak_bytes / 1e9:6.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_switch = partial(parser.add_argument, action="store_true")
    parser.add_argument("--only", choices=CASES, help="run one case")
    parser.add_argument("--device", help="cpu, cuda or mps (default: the fastest available)")
    add_switch("--avx2", help="limit an x86 CPU to AVX2 and float32, as in most laptops")
    add_switch("--plain", help="float32 only: disable every speed optimization")
    add_switch("--compile", help="compile the networks, as train.py --compile does")
    args = parser.parse_args()

    argv = [sys.executable, *sys.argv]
    if args.avx2 and not AVX2_ENVIRONMENT.items() <= os.environ.items():
        os.execve(sys.executable, argv, os.environ | AVX2_ENVIRONMENT)
    if not args.only:
        for case in CASES:
            subprocess.run([*argv, f"--only={case}"], check=True)
        return
    with exit_on_input_error(), devices.configure_process(args.plain, args.compile):
        device = devices.select_device(args.device)
        dtype = "bfloat16" if devices.supports_bfloat16(device) and not args.plain else "float32"
        print(f"{run_case(args)}  on {device} in {dtype}, {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()
