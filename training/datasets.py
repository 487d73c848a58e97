"""Training data: from directories and annotations to a deterministic sequence of batches."""

import math
import os
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import tra
from data import Photos, Sample, Size, get_size, instances, random_crop, squash
from extensions import crops, inpainting, placement, redraw, styles
from extensions.settings import AnySettings, SRASettings, TRASettings
from panoptic import translate_things
from readers.errors import InputError, report_skipped
from readers.images import find_images, open_image, to_tensor
from readers.labels import find_class, normalize_name
from readers.matching import LabeledDataset
from runtime.system import trim_heap

Batch = dict[str, Any]  # by domain: `Photos` for TRA, or a tensor of images for SRA

# ---- One domain

CACHE_SIZE = 2048  # images per domain whose samples stay in memory, at the networks' input size
MAX_CROP_ATTEMPTS = 4  # per image, to find a random crop that contains an instance
SHUFFLE_STREAM = 1  # seed components that make the random streams independent
SAMPLING_STREAM = 2
LARGE_IMAGE_PIXELS = 4_000_000
PROGRESS_INTERVAL = 5  # seconds between progress lines, while many images are read


def select_subset(paths: list[Path], limit: int, seed: list[int]) -> list[Path]:
    """Return `limit` random `paths`, or all for 0. Sec. 4.1 samples 6,196 images of SYNTHIA."""
    indices = np.random.default_rng(seed).permutation(len(paths))[: limit or None]
    return [paths[index] for index in sorted(indices)]


def report_progress(paths: list[Path], name: str) -> Iterator[Path]:
    """Yield `paths`, and print the number done every PROGRESS_INTERVAL seconds."""
    report_time = time.monotonic()
    for index, path in enumerate(paths):
        if time.monotonic() - report_time >= PROGRESS_INTERVAL:
            print(f"{name}: read {index} of {len(paths)} images")
            report_time = time.monotonic()
        yield path


def release_memory(image_size: Size) -> None:
    """Cached samples fragment the heap, so it would grow with each large image. Trim it."""
    if math.prod(image_size) > LARGE_IMAGE_PIXELS:
        trim_heap()


def read_image(path: Path) -> Tensor:
    """Return the image at `path`. A cut-out is composited on gray, without its hidden colors."""
    image = open_image(path)
    release_memory(image.size)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
        max_alpha = int(np.array(alpha).max()) or 1  # the most opaque pixels keep their color
        alpha = alpha.point(lambda value: 255 * value // max_alpha)
        image = Image.composite(image, Image.new("RGBA", image.size, "gray"), alpha)
    return to_tensor(image)


def dither_constant_image(x: Tensor, rng: np.random.Generator) -> Tensor:
    """Add noise to `x` if it is constant: each instance norm would scale its gradient by 316."""
    is_constant = torch.equal(x[:, 0], x[:, -1]) and (x == x[:, :1, :1]).all()
    if not is_constant:
        return x
    return x ^ torch.from_numpy(rng.integers(4, size=x.shape, dtype=np.uint8))


class Domain:
    """The images of one domain. A sample depends only on its index, so a run resumes exactly."""

    def __init__(
        self,
        name: str,
        paths: list[Path],
        read_samples: Callable[[Path], list[Sample]],  # the resized image, or its instance crops
        cfg: AnySettings,
        stream: int,  # domains with the same paths and stream sample the same instances
        unreadable_paths: set[Path],  # the domain skips these, and adds those that it finds
    ) -> None:
        if not paths:
            raise InputError(f"no image has a usable instance of '{name}'")
        self.name = name
        self.read_samples = read_samples
        self.cfg = cfg
        self.seed = [cfg.seed, stream]
        self.all_paths = paths
        self.paths = select_subset(paths, cfg.limit, self.seed)
        self.unreadable_paths = unreadable_paths
        self.load_samples = lru_cache(CACHE_SIZE)(self.read_or_skip)
        self.get_epoch_order = lru_cache(2)(self.shuffle_indices)

    def shuffle_indices(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([*self.seed, SHUFFLE_STREAM, epoch])
        return rng.permutation(len(self.paths))

    def read_or_skip(self, path: Path) -> list[Sample]:
        try:
            return [] if path in self.unreadable_paths else self.read_samples(path)
        except InputError as error:
            report_skipped(error)
            self.unreadable_paths.add(path)
            return []

    def load_all_samples(self, paths: list[Path]) -> list[Sample]:
        return list(chain.from_iterable(map(self.load_samples, report_progress(paths, self.name))))

    def get_sample(self, index: int) -> Sample:
        """Return an augmented sample of the image at `index`, or of the next usable image."""
        rng = np.random.default_rng([*self.seed, SAMPLING_STREAM, index])
        epoch, start = divmod(index, len(self.paths))
        order = self.get_epoch_order(epoch)
        for offset in range(len(order)):
            path = self.paths[order[(start + offset) % len(order)]]
            sample = self.crop_random_sample(self.load_samples(path), rng)
            if sample is None:
                continue
            sample = sample._replace(x=dither_constant_image(sample.x, rng))
            if self.cfg.flip and rng.random() < 0.5:
                return sample.flip_horizontally()
            return sample
        raise InputError(f"{self.name}: none of the {len(order)} images yields a training sample")

    def crop_random_sample(self, samples: list[Sample], rng: np.random.Generator) -> Sample | None:
        """Return a random crop of one of `samples`. For TRA, it must contain an instance."""
        for _ in range(MAX_CROP_ATTEMPTS if samples else 0):
            crop = random_crop(samples[rng.integers(len(samples))], self.cfg.trim, rng)
            if isinstance(self.cfg, SRASettings):
                return crop
            if len(crop.masks):
                return crop._replace(masks=crop.masks[: self.cfg.instances])
        return None

    def get_batch(self, indices: range) -> Photos:
        return Photos.of([self.get_sample(index) for index in indices])

    def check_images(self, limit: int) -> str:
        """Read `limit` images, or all for 0. Return the number of images with each status."""
        paths = select_subset(self.all_paths, limit, self.seed)
        status_counts = Counter(map(self.get_sample_status, report_progress(paths, self.name)))
        return ", ".join(f"{count} {status}" for status, count in status_counts.items())

    def get_sample_status(self, path: Path) -> str:
        samples = self.load_samples(path)
        if path in self.unreadable_paths:
            return "dropped as unreadable"
        if isinstance(self.cfg, SRASettings) or any(masks.max() > 127 for _, masks in samples):
            return "kept"
        return f"dropped with no visible instance at --size {self.cfg.size}"


# ---- Both domains


@dataclass
class TrainingData:
    i: Domain
    r: Domain
    all_targets: Domain | None = None  # only if `r` is reduced to its representative instances
    label_fingerprint: dict[str, str] = field(default_factory=dict)
    mask_files: list[tuple[Path, Path]] = field(default_factory=list)  # (image, its label file)
    source_flags: tuple[str, ...] = ()  # the flags that pass the source's labels to piit.py
    aspects: tuple[float, float] = (1.0, 1.0)  # the median width / height in domains i and r
    representatives: dict[str, Domain] = field(default_factory=dict)  # for the first of two passes
    pca_encoder: redraw.PCAEncoder | None = None
    style_paths: dict[str, list[Path]] = field(default_factory=dict)  # by subdirectory of domain r

    def __post_init__(self) -> None:
        self.get_file_size = cache(os.path.getsize)  # deleting a file must not make a save fail

    def get_unreadable_names(self) -> set[str]:
        paths = self.i.unreadable_paths | (self.all_targets or self.r).unreadable_paths
        return {path.name for path in paths}

    def compute_fingerprint(self, excluded_names: Collection[str] = ()) -> dict[str, str]:
        """Return a description of the data. A run resumes only if it is unchanged.

        The images with `excluded_names` are omitted, so unreadable ones may be deleted or repaired.
        """

        def hash_files(pairs: Iterable[tuple[Path, Path]]) -> str:
            paths = [path for image, path in pairs if image.name not in excluded_names]
            files = sorted((path.name, self.get_file_size(path)) for path in paths)  # relocatable
            return f"{len(files)} files, CRC-32 {zlib.crc32(ascii(files).encode()):08x}"

        return self.label_fingerprint | {
            "source": f"{self.i.name} ({hash_files(zip(self.i.paths, self.i.paths))})",
            "target": f"{self.r.name} ({hash_files(zip(self.r.paths, self.r.paths))})",
            "masks": hash_files(self.mask_files),
        }

    def get_batch(self, step: int, batch_size: int = 0, with_codes: bool = True) -> Batch:
        """Return the batch of `step`, of the run's batch size unless `batch_size` is given."""
        cfg = self.i.cfg
        batch_size = batch_size or cfg.batch
        indices = range(step * batch_size, (step + 1) * batch_size)
        batch = {"i": self.i.get_batch(indices), "r": self.r.get_batch(indices)}
        if isinstance(cfg, SRASettings):
            return {domain: images.x for domain, images in batch.items()}

        if cfg.mode == "redraw":
            real = crops.composite_on_background(batch["i"], batch["r"])
            if self.pca_encoder and with_codes:
                rng = np.random.default_rng([cfg.seed, SAMPLING_STREAM, step])
                real_codes = self.pca_encoder(batch["r"])
                batch["i"] = redraw.replace_masks_with_codes(batch["i"], real_codes, rng)
            return batch | {"r": real}

        for domain, representatives in self.representatives.items():
            batch[f"representative_{domain}"] = representatives.get_batch(indices)
        return crops.composite_real_instances(batch) if cfg.mode == "composited" else batch

    def load_style_images(self) -> dict[str, Tensor]:
        """Return the training images (P, 3, H, W) of each named style."""
        style_images = {}
        for name, paths in self.style_paths.items():
            if samples := self.r.load_all_samples(paths):
                style_images[name] = Photos.of(samples).x
        return style_images


# ---- SRA

IMAGES_PER_STYLE = 200  # enough to estimate the style codes of a named style
MAX_NAMED_STYLES = 16  # more subdirectories are probably cities or dates


def build_sra_data(cfg: SRASettings, source: Path, target: Path) -> TrainingData:
    """Return the training data of the image directories `source` and `target`."""

    def read_samples(path: Path) -> list[Sample]:
        x = styles.crop_top(read_image(path), cfg)
        return [Sample(x, masks=x[:0])]

    i = Domain(source.resolve().name, find_images(source), read_samples, cfg, 0, set())
    r = Domain(target.resolve().name, find_images(target), read_samples, cfg, 1, set())
    if cfg.top == 1:  # a model of full images samples its styles from N(0, I), as in the paper
        return TrainingData(i, r)
    return TrainingData(i, r, style_paths=group_by_style(r.paths, target, cfg.seed))


def group_by_style(paths: list[Path], root: Path, seed: int) -> dict[str, list[Path]]:
    """Return `paths` by subdirectory of `root`, if there are several that hold all paths."""
    groups = defaultdict(list)
    for path in paths:
        parts = path.relative_to(root).parts
        if len(parts) < 2:
            return {}
        groups[normalize_name(parts[0])].append(path)
    if not 2 <= len(groups) <= MAX_NAMED_STYLES:
        return {}
    return {name: select_subset(group, IMAGES_PER_STYLE, [seed]) for name, group in groups.items()}


# ---- TRA

ASPECT_IMAGE_COUNT = 100  # enough to estimate the median aspect ratio of a class
CANDIDATE_IMAGE_COUNT = 2000  # enough to find its representative instances
MAX_CROPS_PER_IMAGE = 8
MAX_DRAWING_FRACTION = 0.2  # if more instances are on white, the class was photographed on white
SPECK_SIZE = 32  # a speck is smaller than this many pixels in both dimensions,
SPECK_FRACTION = 0.25  # and than this fraction of the largest instance of its class


class InstanceReader:
    """Reads the instances of the class `name` in `dataset` as TRA's training samples."""

    def __init__(
        self, name: str, dataset: LabeledDataset, cfg: TRASettings, after: Sequence[tra.Model]
    ) -> None:
        self.name = find_class(name, dataset.classes)
        self.entries = dataset.entries
        self.paths = sorted(
            key for key, entry in self.entries.items() if self.name in entry.classes
        )
        self.cfg = cfg
        self.after = after  # the earlier TRA models of Fig. 2
        self.unreadable_paths: set[Path] = set()  # shared by the domains of this class

    def read_candidates(self, limit: int) -> dict[tuple[Path, int], crops.Candidate]:
        """Return the statistics of the instances in `limit` images, by path and instance index."""
        candidates = {}
        for path in report_progress(select_subset(self.paths, limit, [self.cfg.seed]), self.name):
            try:
                x = read_image(path)
                segments = self.entries[path].read(get_size(x))
            except InputError as error:
                report_skipped(error)
                self.unreadable_paths.add(path)
                continue
            for index, instance in enumerate(instances(segments, self.name)):
                candidates[path, index] = crops.describe_candidate(x, instance)
        if not candidates:
            raise InputError(f"no image has a usable instance of '{self.name}'")
        return candidates

    def estimate_aspect(self) -> float:
        candidates = self.read_candidates(ASPECT_IMAGE_COUNT).values()
        return median(candidate.aspect for candidate in candidates)

    def build_domain(self, stream: int, **options: Any) -> Domain:
        """Return the domain whose samples are `read_samples(path, **options)`."""
        paths = sorted(options.get("selection", self.paths))
        read_samples = partial(self.read_samples, **options)
        return Domain(self.name, paths, read_samples, self.cfg, stream, self.unreadable_paths)

    def build_representative_domain(
        self, stream: int, aspect: float | None, light_heads: bool = False
    ) -> tuple[Domain, float]:
        """Return the domain of the `cfg.typical` best instances, and their median aspect ratio."""
        cfg = self.cfg
        candidates = self.read_candidates(cfg.limit or CANDIDATE_IMAGE_COUNT)
        max_size = max(candidate.size for candidate in candidates.values())
        min_size = min(SPECK_SIZE, SPECK_FRACTION * max_size)
        specks = {key for key in candidates if candidates[key].size < min_size}
        drawings = {key for key in candidates if candidates[key].is_drawing}
        drawing_fraction = len(drawings) / (len(candidates) - len(specks))
        if cfg.keep_drawings or drawing_fraction > MAX_DRAWING_FRACTION:
            drawings = set()

        # Specks count in the statistics of the class, unless one of them would then be selected.
        for excluded in (drawings, drawings | specks):
            keys = [key for key in candidates if key not in excluded]
            eligible = [candidates[key] for key in keys]
            ranking = crops.select_representatives(eligible, cfg.typical, aspect, light_heads)
            if specks.isdisjoint(keys[index] for index in ranking):
                break
        print(
            f"{self.name}: selected {len(ranking)} representative instances of {len(candidates)}, "
            f"excluding {len(drawings)} on white and {len(specks)} under {min_size:.0f} pixels"
        )

        selection = defaultdict(list)
        for path, instance_index in (keys[index] for index in ranking):
            selection[path].append(instance_index)
        median_aspect = median(eligible[index].aspect for index in ranking)
        return self.build_domain(stream, selection=selection), median_aspect

    def read_samples(
        self, path: Path, inpaint: bool = False, selection: dict[Path, list[int]] | None = None
    ) -> list[Sample]:
        """Return the image at `path`, or its crops. `selection` limits the instance indices."""
        cfg = self.cfg
        x = read_image(path)
        segments = self.entries[path].read(get_size(x))
        if selection:
            segments = [instances(segments, self.name)[index] for index in sorted(selection[path])]
        # Sec. 3.2: model k + 1 is trained on the output of models 1 to k.
        x, segments = translate_things(x, segments, self.after, placement.replace_instances)
        sources = instances(segments, self.name)
        if not sources:
            return []
        if cfg.mode == "images":
            return [squash(x, sources[: 2 * cfg.instances], cfg.size)]  # a random crop loses some

        if inpaint:
            x = inpainting.remove_instances(x, sources, segments)
            release_memory(get_size(x))
        largest, *others = sources[:MAX_CROPS_PER_IMAGE]
        large_sources = [largest, *(source for source in others if source.area >= cfg.min_area)]
        return [crops.crop_instance(x, source, cfg) for source in large_sources]


def build_tra_data(
    cfg: TRASettings,
    source: tuple[str, LabeledDataset],
    target: tuple[str, LabeledDataset],
    after: Sequence[tra.Model] = (),
) -> TrainingData:
    """Return the training data of `source` and `target`, each a class name and its dataset."""
    sources = InstanceReader(*source, cfg, after)
    targets = InstanceReader(*target, cfg, after)
    training_data = TrainingData(
        i=sources.build_domain(0, inpaint=cfg.mode == "redraw"),
        r=targets.build_domain(1),
        label_fingerprint=fingerprint_labels([source[1], target[1]], after),
        mask_files=list_mask_files(source[1]) + list_mask_files(target[1]),
        source_flags=source[1].flags,
    )
    if cfg.mode == "images":
        return training_data

    if not cfg.typical:
        source_aspect = sources.estimate_aspect()
        target_aspect = targets.estimate_aspect()
    elif cfg.mode in ("two-pass", "composited"):
        representatives = training_data.representatives
        representatives["i"], source_aspect = sources.build_representative_domain(2, None)
        representatives["r"], target_aspect = targets.build_representative_domain(
            3, None, light_heads=cfg.mode == "composited"
        )
    else:
        source_aspect = sources.estimate_aspect()
        training_data.all_targets = training_data.r
        training_data.r, target_aspect = targets.build_representative_domain(1, source_aspect)
    training_data.aspects = source_aspect, target_aspect

    if cfg.mode == "redraw" and cfg.code:
        samples = training_data.r.load_all_samples(training_data.r.paths)
        training_data.pca_encoder = redraw.PCAEncoder(Photos.of(samples), cfg.code)
    return training_data


def list_mask_files(dataset: LabeledDataset) -> list[tuple[Path, Path]]:
    entries = dataset.entries if dataset.labels.is_dir() else {}
    return [(image, path) for image, entry in entries.items() for path in entry.files]


def fingerprint_labels(
    datasets: list[LabeledDataset], after: Sequence[tra.Model]
) -> dict[str, str]:
    """Return the part of the fingerprint that describes labels and earlier models."""
    model_digests = []
    for model in after:
        weight_sum = sum(weight.double().sum() for weight in model.G.parameters())
        model_digests.append(f"{model.source} to {model.target} ({weight_sum:.6f})")
    label_files = dict.fromkeys(dataset.labels for dataset in datasets if dataset.labels.is_file())
    checksums = " ".join(f"{zlib.crc32(path.read_bytes()):08x}" for path in label_files)
    return {
        "after": ", ".join(model_digests) or "none",
        "labels": f"CRC-32 {checksums}",
        "mask values": ", ".join(dataset.selected_values for dataset in datasets),
    }
