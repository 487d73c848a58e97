"""The output directory. No file is ever deleted, and no file of the user's is overwritten.

The manifest `.piit-results` records each write as a line of three NUL-separated fields: the
relative path, an owner (an id of the input that produced it) and the checksum of the content.
A file may be replaced only by the same owner, and only while it has a recorded checksum.
"""

import hashlib
import io
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from PIL import Image

from readers.errors import InputError
from readers.images import MANIFEST_NAME, compute_checksum, read_manifest
from runtime.system import write_atomically


def compute_owners(image_path: Path, name: Path) -> set[str]:
    """Return two ids of an image, of its path and of its content: it may be edited, or moved."""
    digest = hashlib.sha256()
    with suppress(OSError), open(image_path, "rb") as file:  # open_image reports that error later
        digest = hashlib.file_digest(file, "sha256")
    digest.update(os.fsencode(name.as_posix()))  # two copies of an image are different owners
    return {compute_checksum(os.fsencode(image_path.resolve())), digest.hexdigest()[:16]}


def assign_output_names(image_paths: list[Path], root: Path) -> dict[Path, Path]:
    """Map each image to its path relative to `root`, without the suffix if that is unambiguous."""
    names = {path: path.relative_to(root if root.is_dir() else root.parent) for path in image_paths}
    stems = {path: name.with_suffix("") for path, name in names.items()}
    counts = Counter(str(name).casefold() for name in [*names.values(), *stems.values()])
    return names | {path: stem for path, stem in stems.items() if counts[str(stem).casefold()] == 1}


def validate_output_names(image_path: Path, output_paths: Iterable[Path]) -> None:
    """Raise if the file system rejects a name in `output_paths`, such as one that is too long."""
    for path in output_paths:
        existing_parent = next(filter(Path.exists, path.absolute().parents))
        try:
            with suppress(FileNotFoundError):
                (existing_parent / path.name).lstat()
        except OSError as error:
            raise InputError(f"{image_path}: cannot write {path}: {error.strerror}") from None


class OutputDirectory:
    """Writes images under `root`. It never overwrites `input_paths`, even if they are results."""

    def __init__(self, root: Path, input_paths: Iterable[Path] = ()) -> None:
        self.root = root
        self.input_paths = {path.resolve() for path in input_paths}
        self.manifest: dict[Path, set[tuple[str, str]]] = defaultdict(set)
        for path, owner, checksum in read_manifest(root):
            self.manifest[path].add((owner, checksum))

    def find_conflict(self, path: Path, owners: set[str]) -> str | None:
        """Return the reason why `owners` must not overwrite `path`, or None if they may."""
        if not path.exists():
            return None
        if path.resolve() in self.input_paths:
            return "an input"
        checksums = {checksum for owner, checksum in self.manifest[path] if owner in owners}
        if not checksums or not path.is_file():
            return "not a result of the same input"
        if compute_checksum(path.read_bytes()) not in checksums:
            return "edited since it was written"
        return None

    def check_overwrites(self, planned: list[tuple[Path, set[str]]]) -> None:
        """Raise if a (path, owners) of `planned` conflicts with an existing file, or another."""
        for path, write_count in Counter(path for path, _ in planned).items():
            if write_count > 1:
                raise InputError(f"{path}: the results of two images would overwrite each other")
        reasons = {path: self.find_conflict(path, owners) for path, owners in planned}
        conflicts = ", ".join(f"{path} ({reason})" for path, reason in reasons.items() if reason)
        if conflicts:
            advice = "move them, or choose another --out"
            raise InputError(f"the results would overwrite these files; {advice}:\n{conflicts}")

    def save_image(self, image: Image.Image, path: Path, owners: set[str]) -> None:
        """Write `image` to `path` atomically, as PNG or JPEG, and record it in the manifest."""
        self.check_overwrites([(path, owners)])
        buffer = io.BytesIO()
        metadata = {"dpi": image.info["dpi"]} if "dpi" in image.info else {}
        image_format = "PNG" if path.suffix == ".png" else "JPEG"
        image.save(buffer, image_format, compress_level=1, quality=90, **metadata)
        content = buffer.getvalue()

        # Write-ahead: if the process is killed, both the old and the new content are recorded.
        records = {(owner, compute_checksum(content)) for owner in owners} - self.manifest[path]
        name = path.relative_to(self.root).as_posix()
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with open(self.root / MANIFEST_NAME, "ab") as file:
                for owner, checksum in sorted(records):  # \n first: the last line may be truncated
                    file.write(os.fsencode(f"\n{name}\0{owner}\0{checksum}"))
        except OSError as error:
            raise OSError(f"{path}: could not be written, and is unchanged: {error}") from None
        self.manifest[path] |= records
        write_atomically(path, lambda file: file.write(content))

    def save_sheet(self, sheet: Image.Image, image_directory: Path) -> Path:
        """Write the first of sheet.jpg, sheet-2.jpg, ... that has no conflict. Return its path."""
        owners = {compute_checksum(os.fsencode(image_directory.resolve()))}
        paths = (self.root / (f"sheet-{n}.jpg" if n > 1 else "sheet.jpg") for n in count(1))
        path = next(path for path in paths if not self.find_conflict(path, owners))
        self.save_image(sheet, path, owners)
        return path
