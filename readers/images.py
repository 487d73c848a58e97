"""Image files: finding them in directories, and decoding them as an image viewer does."""

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms
from torch import Tensor

from readers.errors import InputError, report_skipped

# ---- Finding images

IMAGE_SUFFIXES = {
    *".jpg .jpeg .jpe .jfif .mpo .png .apng .webp .avif .tif .tiff .bmp .dib .gif".split(),
    *".jp2 .j2k .jpf .jpx .pbm .pgm .ppm .pnm .tga .pcx .psd .qoi .sgi .ras".split(),
    *".heic .heif".split(),  # Pillow cannot decode these; they are listed so that they are reported
}
VIDEO_SUFFIXES = tuple(".mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .wmv .mts .3gp".split())
ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")  # extra frames of a JPEG or TIFF are previews
VIDEO_HINT = "split it into frames first, for example with ffmpeg -i VIDEO frames/%05d.png"
MANIFEST_NAME = ".piit-results"  # lists the results in an output directory
RUN_FIGURES = {"previews", "losses.png", "check.jpg"}
# The usual names in a dataset that has a directory of images next to a directory of masks.
IMAGE_DIRS = {"photos", "images", "image", "imgs", "img", "jpegimages", "frames"}
MASK_DIRS = {"masks", "mask", "annotations", "labels", "segmentations", "gt"}


def is_image_name(name: str) -> bool:
    return not name.startswith(".") and os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def reject_video(path: Path) -> None:
    is_video = path.suffix.lower() in VIDEO_SUFFIXES
    with suppress(Exception), Image.open(path) as image:  # decoding reports a corrupt file
        is_video = image.format in ANIMATED_FORMATS and getattr(image, "is_animated", False)
    if is_video:
        raise InputError(f"{path}: a video or an animation; {VIDEO_HINT}")


def has_alpha(path: Path) -> bool:
    with suppress(Exception), Image.open(path) as image:  # reads only the header
        return image.has_transparency_data
    return False


def find_images(root: Path) -> list[Path]:
    """Return the file `root`, or the images under it without results, previews and label maps."""
    if root.is_file():
        reject_video(root)
        return [root]
    if not root.is_dir():
        raise InputError(f"{root}: no such image or directory")

    images: set[Path] = set()
    results: set[tuple[Path, str]] = set()
    for directory, names in walk_directories(root):
        images.update(directory / name for name in names if is_image_name(name))
        results.update((path, checksum) for path, _, checksum in read_manifest(directory))
        if videos := [name for name in names if name.lower().endswith(VIDEO_SUFFIXES)]:
            report_skipped(f"{directory / videos[0]}: a video; {VIDEO_HINT}")
    listed_images = images & {path for path, _ in results}
    for path in listed_images:
        if not path.is_file() or (path, compute_checksum(path.read_bytes())) in results:
            images.remove(path)
    if not images:
        cause = "contains only PIIT's own results; to use them as inputs, copy the images elsewhere"
        raise InputError(f"{root}: {cause if listed_images else 'no images in this directory'}")
    return sorted(images, key=str)


def compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def read_manifest(directory: Path) -> list[tuple[Path, str, str]]:
    """Return the path, input identifier and checksum of each result written to `directory`."""
    manifest = directory / MANIFEST_NAME
    lines = manifest.read_bytes().split(b"\n") if manifest.exists() else []
    rows = [os.fsdecode(line).split("\0") for line in lines]
    return [(directory / row[0], row[1], row[2]) for row in rows if len(row) == 3]


def walk_directories(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield each directory that may contain images, with its file names. Follow a symlink once."""
    real_root = root.resolve()
    visited = set()
    for directory, children, names in root.walk(on_error=report_skipped, follow_symlinks=True):
        real_path = directory.resolve()
        # A symlink into the root adds duplicates, and one to an ancestor adds unrelated images.
        is_related = real_root in real_path.parents or real_path in real_root.parents
        is_redundant = real_path in visited or (is_related and directory.is_symlink())
        is_run = "checkpoint.pt" in names
        if directory != root and (is_redundant or is_run):
            children.clear()
            continue
        visited.add(real_path)
        if directory != root and directory.name == "leftImg8bit":  # only the training split
            children[:] = sorted({"train", "train_extra"} & set(children))[:1] or children
        excluded = RUN_FIGURES if is_run else set()
        children[:] = sorted(select_image_directories(children) - excluded)
        yield directory, sorted(set(names) - excluded)


def select_image_directories(siblings: list[str]) -> set[str]:
    """Return the directory names in `siblings` that are neither hidden nor label or depth maps."""
    names = {name for name in siblings if not name.startswith(".")}
    if "leftImg8bit" in names:  # Cityscapes
        return {"leftImg8bit"}
    if "RGB" in names and ("GT" in names or "Depth" in names):  # SYNTHIA
        return {"RGB"}
    if any(name.lower() in IMAGE_DIRS for name in names):
        names = {name for name in names if name.lower() not in MASK_DIRS}
    return names - {"gtFine", "gtCoarse", "disparity"}


# ---- Decoding

MAX_PIXELS = 120_000_000  # the largest phone cameras have 108 megapixels
SIZE_LIMIT_MESSAGE = f"over the limit of {MAX_PIXELS // 10**6} megapixels"
MAX_DPI = 65535  # the limit of JPEG
# The transposition for each EXIF orientation from 2 to 8. `ImageOps.exif_transpose` also serializes
# the other tags again, and fails on any that a camera wrote with the wrong type.
METHODS = "FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_270 TRANSVERSE ROTATE_90"
TRANSPOSITIONS = {index: Image.Transpose[name] for index, name in enumerate(METHODS.split(), 2)}
PRESERVED_INFO = {"icc_profile", "transparency", "dpi"}  # other keys may repeat the orientation


def open_image(path: Path) -> Image.Image:
    """Return the image at `path` as a viewer shows it: upright, with 8 bits per channel."""
    reject_video(path)
    with prefix_errors(path), open(path, "rb") as file:
        return decode_image(Image.open(file))


def normalize_image(image: Image.Image) -> Image.Image:
    """Return `image` as `open_image` would. The argument is not modified."""
    if not isinstance(image, Image.Image):
        raise InputError(f"the image must be a PIL image, not {type(image).__name__}")
    with prefix_errors(getattr(image, "filename", "") or "the image"):
        return decode_image(image)


def open_label_map(path: Path) -> Image.Image:
    """Return the mask or ID map at `path`: upright, with its stored values."""
    with open(path, "rb") as file:
        return apply_orientation(Image.open(file))


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Raise every exception of the block as an InputError whose message starts with `source`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise InputError(f"{source}: {SIZE_LIMIT_MESSAGE}") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{source}: empty, or in an unknown format (save HEIC as JPEG)") from None
    except Exception as error:  # each decoder has its own exception types
        raise InputError(f"{source}: cannot be read: {error}") from None


def apply_orientation(image: Image.Image) -> Image.Image:
    """Return `image` decoded and transposed by its EXIF orientation. This is idempotent."""
    if image.width * image.height > MAX_PIXELS:
        raise InputError(SIZE_LIMIT_MESSAGE)
    avif_limit = (Image.MAX_IMAGE_PIXELS or 2 * MAX_PIXELS) // 2  # Pillow's error omits the cause
    if image.format == "AVIF" and image.width * image.height > avif_limit:
        raise InputError(f"over Pillow's AVIF limit of {avif_limit // 10**6} megapixels")
    image.load()
    orientation = None
    with suppress(Exception):  # as in a viewer, a corrupt EXIF block is ignored
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    if orientation not in TRANSPOSITIONS:
        return image
    upright = image.transpose(TRANSPOSITIONS[orientation])
    upright.info = {key: image.info[key] for key in image.info.keys() & PRESERVED_INFO}
    if orientation >= 5 and "dpi" in upright.info:  # orientations 5 to 8 swap the axes
        upright.info["dpi"] = upright.info["dpi"][::-1]
    return upright


def decode_image(image: Image.Image) -> Image.Image:
    is_16_bit = image.mode.startswith("I;16") or image.format in ("PNG", "PPM")
    if tags := getattr(image, "tag_v2", None):  # Pillow does not rescale or invert a deep TIFF
        is_black_zero = tags.get(ExifTags.Base.PhotometricInterpretation) != 0
        is_16_bit &= is_black_zero and tags.get(ExifTags.Base.BitsPerSample) == (16,)
    if image.mode.startswith(("F", "I")) and not is_16_bit:
        raise InputError("unsupported float, 32-bit, 12-bit or white-is-zero gray; save it as PNG")
    return convert_to_8_bits(apply_orientation(image))


def convert_to_8_bits(image: Image.Image) -> Image.Image:
    """Convert the modes that `Image.convert` gets wrong: it clips 16 bits and ignores profiles."""
    if image.mode.startswith("I"):
        values = np.asarray(image)
        converted = Image.fromarray((values / 257).round().astype(np.uint8))  # 65535 = 257 * 255
        if "transparency" in image.info:
            converted.putalpha(Image.fromarray(values != image.info["transparency"]))
    elif image.mode == "CMYK" and get_color_space(image) == b"CMYK":
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), "CMYK", "RGB")
        converted = transform.apply(image)
    else:
        return image
    converted.info |= get_dpi_info(image)
    return converted


def get_color_space(image: Image.Image) -> bytes:
    """Return the color space in the header of the ICC profile of `image`, or b""."""
    return (image.info.get("icc_profile") or b"")[16:20].strip()


def get_dpi_info(image: Image.Image) -> dict:
    """Return {"dpi": ...}, or {} if it is invalid. Pillow reports 1 for a TIFF that has no DPI."""
    dpi = tuple(map(float, image.info.get("dpi", (1, 1))))
    return {"dpi": dpi} if all(1 < value <= MAX_DPI for value in dpi) else {}


def to_tensor(image: Image.Image) -> Tensor:
    """Return the RGB channels of `image` as (3, H, W) uint8."""
    return torch.from_numpy(np.array(convert_to_8_bits(image).convert("RGB"))).permute(2, 0, 1)


def to_image(x: Tensor, like: Image.Image | None = None) -> Image.Image:
    """Return `x` (3, H, W) uint8 as a PIL image, with the alpha, RGB profile and DPI of `like`."""
    image = Image.fromarray(x.permute(1, 2, 0).contiguous().numpy())
    if like is None:
        return image
    if like.has_transparency_data:
        image.putalpha(convert_to_8_bits(like).convert("RGBA").getchannel("A").resize(image.size))
    if get_color_space(like) == b"RGB":
        image.info["icc_profile"] = like.info["icc_profile"]
    image.info |= get_dpi_info(like)
    return image
