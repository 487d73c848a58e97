"""Matching labels to images: for a job of piit.py, and for a training dataset."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from data import Segment, Size
from readers import labels
from readers.annotations import UnrelatedJSONError, read_labels, reject_unsupported_formats
from readers.errors import InputError, report_skipped
from readers.images import IMAGE_DIRS, MASK_DIRS, find_images, has_alpha, is_image_name
from readers.labels import Entry, has_class, normalize_name, remove_number
from readers.masks import read_mask, split_selector

# ---- Matching by path. The paths in the labels may be those of another machine.

Parts = tuple[str, ...]  # path components in reverse order: ("a.jpg", "day1", "images")


def split_path(path: object) -> Parts:
    """Return the parts of a Windows or POSIX path in NFC, because macOS decomposes accents."""
    parts = re.split(r"[/\\]", unicodedata.normalize("NFC", str(path)))
    return tuple(part for part in reversed(parts) if part not in ("", "."))


def list_tails(parts: Parts) -> list[Parts]:
    """Return the tails of a path, longest first: day1/a.jpg, and then a.jpg."""
    return [parts[:length] for length in range(len(parts), 0, -1)]


def match_entries(
    entries: list[Entry], images: list[Path], source: Path, image_root: Path | None = None
) -> dict[Path, Entry]:
    """Return, for each image, the entry of `source` with the longest common tail. A tie raises.

    The paths in an annotation file are relative to `image_root`. Masks have none, and may omit the
    image's extension. The tails are dictionary keys, so the time is linear in the image count.
    """
    names = [split_path(entry.file_name) for entry in entries]
    max_length = max(map(len, names), default=0)
    image_tails = {}
    images_by_tail = defaultdict(list)
    for image in images:
        path = split_path(os.path.abspath(image))
        forms = [path] if image_root else [path, (os.path.splitext(path[0])[0], *path[1:])]
        tails = [tail for form in forms for tail in [form, *list_tails(form[:max_length])]]
        image_tails[image] = sorted(dict.fromkeys(tails), key=len, reverse=True)
        for tail in image_tails[image]:
            images_by_tail[tail].append(image)

    # Each entry is indexed by one tail. Then each image looks up its tails, longest first.
    entries_by_tail = defaultdict(list)
    root_parts = split_path(os.path.abspath(image_root or ""))
    listed_directories = {tail[1:] for name in names for tail in list_tails(name)}
    for entry, name in zip(entries, names):
        if image_root and name + root_parts in images_by_tail:
            entries_by_tail[name + root_parts].append(entry)
        elif tail := next((tail for tail in list_tails(name) if tail in images_by_tail), ()):
            image = images_by_tail[tail][0]
            if not is_other_image(image, name, len(tail), image_root, listed_directories):
                entries_by_tail[tail].append(entry)

    matches = {}
    parents = [os.path.abspath(image.parent) for image in images]
    common_parts = split_path(os.path.commonpath(parents or ["."]))
    for image in images:
        for tail in image_tails[image]:
            # Of several images with this tail, the one in the top directory has priority.
            targets = images_by_tail.get(tail + common_parts, images_by_tail[tail])
            if image in targets and (candidates := entries_by_tail.get(tail)):
                exact = [entry for entry in candidates if split_path(entry.file_name) == tail]
                candidates = exact or candidates
                if len(candidates) > 1 or any(other.parent != image.parent for other in targets):
                    raise InputError(f"{source}: a tie: several images or entries match {image}")
                matches[image] = candidates[0]
                break
    return matches


def is_other_image(image: Path, name: Parts, length: int, root: Path | None, listed: set) -> bool:
    """Return whether `name` is another image than `image`, despite `length` common parts."""
    image = Path(os.path.abspath(image))
    if root:
        root = Path(os.path.abspath(root))
        listed_path = root.joinpath(*reversed(name))
        export_root = root.parent if root.parent.name == "images" else root  # CVAT has subsets
        if image.is_relative_to(export_root) and listed_path.is_file():  # outside, it is a copy
            return listed_path.resolve() != image.resolve()
    if length == len(name) or length >= len(image.parents):
        return False

    # The paths diverge at a directory. It was renamed, unless the disk or the labels have both.
    directory = image.parents[length - 1]
    if root and root.is_relative_to(directory):
        return False
    other_path = directory.parent / name[length] / image.relative_to(directory)
    is_on_disk = other_path.is_file() and other_path.resolve() != image.resolve()
    return is_on_disk or split_path(image)[1 : length + 1] in listed


LABEL_DIRS = ("annotations", "gtFine", "gtCoarse")  # in COCO, CVAT and Cityscapes


def find_subset_directory(file: Path) -> Path:
    """Return the image directory of `instances_SUBSET.json`, in COCO, CVAT or Cityscapes layout."""
    parent = file.absolute().parent
    root = parent.parent if parent.name in LABEL_DIRS else parent
    subsets = [file.stem.split("_", 1)[-1], file.stem.split("_")[-1]]
    paths = [root / base / subset for subset in subsets for base in ("", "images", "leftImg8bit")]
    paths.append(root / "images")
    id_maps = parent / file.stem  # those of a panoptic JSON are named like its images
    return next((path for path in paths if path.is_dir() and path != id_maps), root)


def get_image_root(source: Path) -> Path:
    """Return the default directory to which the image paths in `source` are relative."""
    if source.is_dir():
        return source
    is_separate = source.absolute().parent.name in LABEL_DIRS
    return find_subset_directory(source) if is_separate else source.parent


# ---- Directories of masks

# A mask's name may append these words, or its class, to the image's name. Any other suffix could be
# another class or a visualization, so it is accepted only for the sole candidate.
MASK_WORDS = "masks?|seg|segmentation|labels?|gt|ground.?truth|matte|alpha|object|instance"
MaskFiles = dict[Path, bool]  # the masks of one image. A numbered one (True) is a single instance


def match_class_masks(images: list[Path], name: str, argument: str) -> dict[Path, Entry]:
    """Return the entry of each image that has a mask in `--mask name=argument`."""
    path, selector = split_selector(argument)

    def build_entry(file_name: object, files: MaskFiles) -> Entry:
        return Entry(str(file_name), {name}, partial(read_masks, name, files, selector), (*files,))

    if not path.exists():
        raise InputError(f"{path}: no such mask")
    if path.is_file():
        reject_unsupported_formats([path])
        if len(images) > 1:
            raise InputError(f"{path}: one mask for {len(images)} images; pass a mask directory")
        return {images[0]: build_entry(path.name, {path: False})}
    if not any(is_image_name(file.name) for file in path.rglob("*")):
        reject_unsupported_formats(path.rglob("[!.]*"))

    word = rf"[-_. ](?:{MASK_WORDS}|{re.escape(name)}s?)"
    files = {resolve_parent(file): file for file in find_images(path)}
    cutouts = []
    if (inputs := set(map(resolve_parent, images))) <= set(files):
        # Among the images, a mask needs a word in its name, and a cutout is its own mask.
        cutouts = list(filter(has_alpha, images))
        has_word = re.compile(rf"{word}[-_ ]?\d*$", re.IGNORECASE).search
        ambiguous = set(files) if cutouts else inputs
        files = {key: files[key] for key in files if key not in ambiguous or has_word(key.stem)}
    images = [image for image in images if resolve_parent(image) not in files]

    # Images outside the job count too: `a_1.png` is the mask of `a_1.jpg`, if that exists.
    parents = {image.parent.resolve() for image in images}
    siblings = {file for parent in parents for file in parent.glob("*") if is_image_name(file.name)}
    groups = group_masks([*files.values()], [*images, *(siblings - set(files))], name, word)
    entries = [build_entry(key.relative_to(path), group) for key, group in groups.items()]
    used = {resolve_parent(file) for entry in entries for file in entry.files}
    cutouts = [image for image in cutouts if resolve_parent(image) not in used]
    own_masks = {image: build_entry(image.name, {image: False}) for image in cutouts}
    return own_masks | match_entries(entries, images, path)


def group_masks(files: list[Path], images: list[Path], name: str, word: str) -> dict:
    """Return the `files` that are masks of the class `name`, by their path without the suffix."""
    image_names = {split_path(form)[0] for image in images for form in (image.name, image.stem)}
    candidates: dict[Path, dict[Path, str]] = defaultdict(dict)
    for file in files:
        stem = split_path(file.stem)[0]
        for length in range(len(stem), 0, -1):  # the longest image name before a separator
            if stem[:length] in image_names and stem[length : length + 1] in "-_. ":
                candidates[file.parent / stem[:length]][file] = stem[length:].casefold()
                break

    known_suffix = re.compile(rf"(?:{word})*(?:(?:{word}|[-_ ])(\d+)(?:{word})*)?")
    class_suffix = re.compile(rf"[-_. ]({'|'.join(labels.COMMON_CLASSES - {name})})s?(?![a-z])")
    if any(text[1:].startswith(name) for group in candidates.values() for text in group.values()):
        class_suffix = re.compile(".")  # the suffixes are class names, so an unknown one is too
    groups: dict[Path, MaskFiles] = {}
    for key, suffixes in candidates.items():
        matches = {file: known_suffix.fullmatch(suffix) for file, suffix in suffixes.items()}
        if any(matches.values()):
            groups[key] = {file: bool(match[1]) for file, match in matches.items() if match}
        elif len(suffixes) == 1 and not class_suffix.search("".join(suffixes.values())):
            groups[key] = dict.fromkeys(suffixes, False)
    return groups


def resolve_parent(path: Path) -> Path:
    return path.parent.resolve() / path.name


def read_masks(name: str, files: MaskFiles, selector: str, size: Size) -> list[Segment]:
    if len(files) > 1 and not all(files.values()):
        paths = " and ".join(map(str, files))
        raise InputError(f"{paths} are masks of the same image: keep one, or number them all")
    masks = [read_mask(name, file, selector, size, files[file]) for file in files]
    return [segment for segments in masks for segment in segments]


def match_masks(images: list[Path], masks: list[tuple[str, str]]) -> dict[Path, Entry]:
    """Return one entry per image with the masks of every --mask. Raise if no image has any."""
    entries: dict[Path, Entry] = {}
    for name, argument in masks:
        for image, entry in match_class_masks(images, normalize_name(name), argument).items():
            entries[image] = merge_entries(entries[image], entry) if image in entries else entry
    if masks and not entries:
        suffixes = ".png", "_mask.png", "_0.png", "_mask001.png"
        hint = f"for {images[0].name}, expected {', '.join(images[0].stem + s for s in suffixes)}"
        raise InputError(f"{masks[0][1]}: no mask name matches an image; {hint}")
    return entries


def merge_entries(first: Entry, second: Entry) -> Entry:
    def read(size: Size) -> list[Segment]:
        return first.read(size) + second.read(size)

    return Entry(first.file_name, first.classes | second.classes, read, first.files + second.files)


# ---- A job of piit.py

FOLDER_JSON = "_annotations.coco.json"  # written by Roboflow and by tools/segment.py


class LabelIndex:
    """The labels of `images`: from `masks` and `annotations`, which default to sidecar files."""

    def __init__(
        self, images: list[Path], annotations: list[Path], masks: list[tuple[str, str]]
    ) -> None:
        self.mask_classes = {normalize_name(name) for name, _ in masks}
        self.classes = set(self.mask_classes)
        self.entries: dict[Path, list[Entry]] = defaultdict(list)
        self.errors: dict[Path, str] = {}  # of the images whose sidecar file is invalid
        for path in dict.fromkeys(annotations):
            self.add_annotations(path, images)
        if not annotations:
            self.add_sidecar_files(images)
        for image, entry in match_masks(images, masks).items():
            self.entries[image].insert(0, entry)
        self.labeled_images = {*self.entries, *self.errors}
        entries = [entry for image_entries in self.entries.values() for entry in image_entries]
        self.files = {file for entry in entries for file in entry.files}

    def add_annotations(self, path: Path, images: list[Path]) -> None:
        image_root = get_image_root(path)
        if not path.exists() and "=" in str(path):  # FILE=DIR sets the image root
            path, image_root = map(Path, str(path).split("=", 1))
        classes, entries = read_labels(path)
        self.classes |= classes | set(map(remove_number, classes))
        if len(images) == 1 and path.suffix.lower() == ".png":  # the user has paired the two files
            matches = {images[0]: entries[0]}
        else:
            matches = match_entries(entries, images, path, image_root)
        for image, entry in matches.items():
            self.entries[image].append(entry)

    def add_sidecar_files(self, images: list[Path]) -> None:
        """Add each image's own JSON, or else its directory's. An error affects only its images."""
        for find_json in (lambda image: image.with_suffix(".json"), find_directory_json):
            images_by_json = defaultdict(list)
            for image in images:
                if image not in self.entries and image not in self.errors:
                    images_by_json[find_json(image)].append(image)
            for path in filter(Path.is_file, images_by_json):
                try:
                    self.add_annotations(path, images_by_json[path])
                except InputError as error:
                    if self.mask_classes or isinstance(error, UnrelatedJSONError):
                        report_skipped(error)  # the job does not depend on this file
                    else:
                        self.errors |= dict.fromkeys(images_by_json[path], str(error))
        if not self.classes and self.errors:
            raise InputError(next(iter(self.errors.values())))
        if not self.classes:
            report_unsupported_sidecar(images[0].absolute())

    def read_segments(self, image: Path, size: Size, selected: Sequence[str] = ()) -> list[Segment]:
        """Return the segments of `image`. A numbered class in `selected` keeps its number."""
        if image in self.errors:
            raise InputError(self.errors[image])
        segments = []
        seen: set[str] = set()  # a class comes only from its first source, to avoid duplicates
        for entry in self.entries.get(image, []):
            entry = labels.merge_numbered_classes(entry, {*selected, *self.mask_classes})
            duplicates = {new for new in entry.classes for old in seen if has_class(old, {new})}
            segments += [segment for segment in entry.read(size) if segment.name not in duplicates]
            seen |= entry.classes
        return segments


def find_directory_json(image: Path) -> Path:
    """Return the nearest JSON above `image`. A CVAT export has one per subset, or one for all."""
    for child in [image.absolute(), *image.absolute().parents]:
        if (child.parent / FOLDER_JSON).is_file():
            return child.parent / FOLDER_JSON
        if child.parent.name == "images":
            paths = list(child.parent.parent.glob("annotations/instances_*.json"))
            for path in paths:
                if len(paths) == 1 or path.stem == f"instances_{child.name}":
                    return path
    return image.with_name(FOLDER_JSON)


def report_unsupported_sidecar(image: Path) -> None:
    """Print a message if `image` has a label file in the YOLO or Pascal VOC layout."""
    yolo_path = Path(*("labels" if part == "images" else part for part in image.parts))
    paths = [image, yolo_path, image.parent.parent / "Annotations" / image.name]
    try:
        reject_unsupported_formats(path.with_suffix(s) for path in paths for s in (".txt", ".xml"))
    except InputError as error:
        report_skipped(error)


# ---- A training dataset

PREFERRED_WORDS = ("train", "instances", "coco", "panoptic")  # they select one JSON of several


class LabeledDataset(NamedTuple):
    labels: Path  # the annotation file, or the directory of annotation files or masks
    classes: set[str]
    entries: dict[Path, Entry]  # by image path
    flags: tuple[str, ...]  # the arguments with which piit.py reads the same labels
    selected_values: str = ""  # the selectors of the masks, such as the 26 of DIR:26


def find_dataset(
    data: Path,
    images: Path | None,
    masks: tuple[tuple[str, str], ...] = (),
    name: str | None = None,
) -> LabeledDataset:
    """Return the dataset at `data`: an annotation file, a root or, with `masks`, the images.

    `images` overrides the image directory. `name` is the class to train on.
    """
    if masks:
        return load_mask_dataset(images or data, list(masks))
    paths = find_annotations(data, images or data) if data.is_dir() else [data]
    if len(paths) == 1:
        default_root = data if paths[0].is_dir() else find_subset_directory(paths[0])
        return load_annotated_dataset(paths[0], images or default_root, name or "")

    children = {path.name.lower(): path for path in data.iterdir() if path.is_dir()}
    image_roots = [images] if images else [children[key] for key in IMAGE_DIRS & {*children}]
    mask_roots = [children[key] for key in MASK_DIRS & {*children}]
    if name and not paths and len(image_roots) == len(mask_roots) == 1:
        return load_mask_dataset(image_roots[0], [(name, str(mask_roots[0]))])
    reject_unsupported_formats([] if paths else data.rglob("[!.]*"))
    candidates = ", ".join(map(str, paths)) or "none (python tools/segment.py writes one)"
    raise InputError(f"{data}: pass one COCO JSON as --data, or --mask; found {candidates}")


def find_annotations(root: Path, image_root: Path) -> list[Path]:
    """Return the best candidates for the annotation file or directory of a dataset's `root`."""
    for cityscapes in ("gtFine/train", "gtFine", "gtCoarse"):
        if (root / cityscapes).is_dir():
            return [root / cityscapes]
    if has_json_per_image(root, image_root, "[!.]*"):
        return [root]
    directories = [root, root / "annotations", root / "train"]
    files = sorted(file for directory in directories for file in directory.glob("[!.]*.json"))
    for word in PREFERRED_WORDS:
        files = [file for file in files if word in str(file.relative_to(root)).lower()] or files
    return [root] if len(files) != 1 and has_json_per_image(root, image_root, "**/[!.]*") else files


def has_json_per_image(root: Path, image_root: Path, pattern: str) -> bool:
    """Return whether most JSON files that match `pattern` have an image's stem, as in labelme."""
    image_stems = {path.stem for path in image_root.glob(pattern) if is_image_name(path.name)}
    json_stems = {path.stem for path in root.glob(f"{pattern}.json")}
    return len(json_stems & image_stems) > len(json_stems) / 2


def load_annotated_dataset(path: Path, image_root: Path, name: str) -> LabeledDataset:
    classes, entries = read_labels(path)
    # `car-2` is an instance of `car`, unless the requested name shows that numbers are classes.
    if remove_number(name) == name and set(map(remove_number, classes)) != classes:
        classes = set(map(remove_number, classes))
        entries = list(map(labels.merge_numbered_classes, entries))
    image_root = image_root.resolve()
    matches = match_entries(entries, find_images(image_root), path, image_root)
    if len(matches) < len(entries):
        print(f"{path}: {len(entries) - len(matches)} listed images not found")
    argument = str(path) if get_image_root(path).resolve() == image_root else f"{path}={image_root}"
    return LabeledDataset(path, classes, matches, ("--annotations", argument))


def load_mask_dataset(image_root: Path, masks: list[tuple[str, str]]) -> LabeledDataset:
    images = find_images(image_root.resolve())
    entries = match_masks(images, masks)
    paths, selectors = zip(*(split_selector(argument) for _, argument in masks))
    used = {*entries, *(resolve_parent(file) for entry in entries.values() for file in entry.files)}
    if unlabeled := [image for image in images if not used & {image, resolve_parent(image)}]:
        print(f"{paths[0]}: {len(unlabeled)} images have no mask, such as {unlabeled[0].name}")
    flags = tuple(word for name, argument in masks for word in ("--mask", f"{name}={argument}"))
    classes = {normalize_name(name) for name, _ in masks}
    return LabeledDataset(paths[0], classes, entries, flags, " ".join(selectors).strip())
