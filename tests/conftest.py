"""Shared test helpers: command runners, small input files, and tiny trained models."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import piit
import scenes
import train
from data import Photos, Sample, build_union_mask

ROOT = Path(__file__).parents[1]
SHARED_DATA = ROOT.parent / "shared/data"
needs_shared = pytest.mark.skipif(
    not SHARED_DATA.is_dir(), reason="the real images in ../shared/data are not available"
)
CPU = torch.device("cpu")

NARROW_FLAGS = "--width 2 --d-width 2 --blocks 1 --device cpu"
TINY_FLAGS = {
    "tra": f"--preset demo {NARROW_FLAGS} --size 36 --history 2".split(),
    "sra": f"--preset demo {NARROW_FLAGS}".split(),
    "redraw": f"--preset redraw {NARROW_FLAGS} --size 32 --depth 2 --d-depth 3 --batch 2".split(),
    "standard": f"{NARROW_FLAGS} --size 32 --depth 2 --d-depth 3".split(),
}

# ---- Commands


def build_argv(*parts):
    """Return a flat list of strings. Each of `parts` is an argument, or a list of arguments."""
    groups = [part if isinstance(part, list) else [part] for part in parts]
    return [str(argument) for group in groups for argument in group]


def run_train(*parts):
    train.main(build_argv(*parts))


def run_piit(*parts):
    piit.main(build_argv(*parts, "--device", "cpu"))


def get_error_message(command, *parts):
    """Run `command`, which must exit with a message of at most two lines, and return that."""
    with pytest.raises(SystemExit) as exit_info:
        command(*parts)
    message = exit_info.value.code
    assert isinstance(message, str) and len(message.splitlines()) <= 2
    return message


# ---- Images, masks and annotations


def read_pixels(path):
    with Image.open(path) as image:
        return np.asarray(image)


def make_noise_image(width, height, seed=0):
    rng = np.random.default_rng(seed)
    return Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))


def make_box_mask(size, box):
    left, top, right, bottom = box
    mask = np.zeros(size[::-1], bool)
    mask[top:bottom, left:right] = True
    return mask


def render_mask(segments, size):
    return build_union_mask(segments, (0, 0, *size)).numpy()


def make_box_polygon(left, top, right, bottom):
    return [[left, top, right, top, right, bottom, left, bottom]]


def write_coco(path, shapes_by_image, classes=("car", "sheep")):
    """`shapes_by_image` maps a 64x48 image's name to (class, segmentation, extra keys) tuples."""
    images = [
        {"id": image_id, "file_name": name, "width": 64, "height": 48}
        for image_id, name in enumerate(shapes_by_image)
    ]
    annotations = [
        {"image_id": image_id, "category_id": classes.index(name), "segmentation": segmentation}
        | dict(*extra_keys)
        for image_id, shapes in enumerate(shapes_by_image.values())
        for name, segmentation, *extra_keys in shapes
    ]
    categories = [{"id": index, "name": name} for index, name in enumerate(classes)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def make_random_batch(*instance_counts, size=32):
    """Return a batch of noise, with one image for each of `instance_counts`."""

    def make_channels(count):
        return torch.randint(256, (count, size, size), dtype=torch.uint8)

    return Photos.of([Sample(make_channels(3), make_channels(count)) for count in instance_counts])


# ---- Runs


def are_equal(first, second):
    """Compare nested dicts, lists and tensors exactly."""
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(are_equal(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    return torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second


def read_run_checkpoint(run_directory):
    return torch.load(run_directory / "checkpoint.pt", weights_only=True)


def read_files(directory):
    """Return the bytes of every file under `directory`, by relative path."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def synthetic_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("synthetic")
    scenes.write_dataset(root, 24, size=(96, 96))
    return root


@pytest.fixture(scope="session")
def train_commands(synthetic_root):
    """The train.py arguments of a tiny model, for each key of TINY_FLAGS."""
    tra_data = ["tra", "--data", synthetic_root]
    sra_data = ["sra", "--source", synthetic_root / "day", "--target", synthetic_root / "dusk"]
    return {
        name: (sra_data if name == "sra" else tra_data) + flags
        for name, flags in TINY_FLAGS.items()
    }


@pytest.fixture(scope="session")
def tiny_runs(train_commands, tmp_path_factory):
    """A run directory at step 2, for each key of TINY_FLAGS."""
    root = tmp_path_factory.mktemp("tiny")
    for name, command in train_commands.items():
        run_train(command, "--steps", 2, "--out", root / name)
    return {name: root / name for name in train_commands}
