"""Decoding image files, and finding them in directories."""

import json
import shutil
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from conftest import (
    ROOT,
    TINY_FLAGS,
    get_error_message,
    make_box_mask,
    make_box_polygon,
    make_noise_image,
    read_pixels,
    run_piit,
    run_train,
    write_coco,
)
from PIL import Image, ImageCms, ImageOps, features

import piit
from extensions.settings import PRESETS
from readers.errors import InputError
from readers.images import (
    MANIFEST_NAME,
    compute_checksum,
    find_images,
    normalize_image,
    open_image,
    to_image,
    to_tensor,
)
from readers.matching import find_dataset
from training.datasets import build_sra_data, build_tra_data

SIZE = (64, 48)
CAR_MASK = make_box_mask(SIZE, (2, 2, 12, 8))
FAR_FROM_CAR = np.s_[36:, 48:]


@pytest.fixture
def translate_file(tmp_path):
    """Return a function that translates an image file with a car in its corner."""

    def translate_file(image_path):
        mask = tmp_path / "mask.png"
        Image.fromarray(CAR_MASK).save(mask)
        output_directory = tmp_path / "out"
        run_piit(
            "--image", image_path, f"--mask=car={mask}", "--thing", "car", "--out", output_directory
        )
        return open_image(output_directory / image_path.with_suffix(".png").name)

    return translate_file


@pytest.fixture
def things(tiny_runs):
    return [piit.load(tiny_runs["redraw"], "tra", device="cpu")]


# ---- Decoding


@pytest.mark.parametrize("mode", ["L", "P", "CMYK", "RGBA", "LA", "1", "I;16"])
def test_every_mode_decodes_as_in_a_viewer(mode, translate_file, things, tmp_path):
    path = tmp_path / ("a.tif" if mode == "CMYK" else "a.png")
    image = make_noise_image(*SIZE).convert("L" if mode == "I;16" else mode)
    expected = np.asarray(image.convert("RGB"))
    if mode == "I;16":
        image = Image.fromarray(np.asarray(image).astype(np.uint16) * 257)
    if "A" in mode:
        image.putalpha(make_noise_image(*SIZE, seed=1).convert("L"))
    image.save(path)

    for result in (
        translate_file(path),
        piit.translate(image, {"car": CAR_MASK}, things).styles[0],
    ):
        assert np.array_equal(np.asarray(result)[FAR_FROM_CAR][..., :3], expected[FAR_FROM_CAR])
        if "A" in mode:
            alpha = np.asarray(result.getchannel("A"))
            assert np.array_equal(alpha[FAR_FROM_CAR], np.asarray(image)[..., -1][FAR_FROM_CAR])
        else:
            assert result.mode == "RGB"

    domain = tmp_path / "domain"
    domain.mkdir()
    shutil.copy(path, domain)
    sample = build_sra_data(PRESETS["sra"]["demo"], domain, domain).i.get_sample(0)
    assert sample.x.float().mean().item() == pytest.approx(expected.mean(), abs=2)


def test_16_bit_image_keeps_its_transparent_value(translate_file, tmp_path):
    values = np.full(SIZE[::-1], 100 * 257, np.uint16)
    values[-1] += 1  # in 8 bits this is the same gray
    Image.fromarray(values).save(tmp_path / "a.png", transparency=100 * 257 + 1)
    result = np.asarray(translate_file(tmp_path / "a.png"))
    assert result[-2:, -1].tolist() == [[100, 100, 100, 255], [100, 100, 100, 0]]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_float_and_32_bit_images_are_rejected(dtype, things, tmp_path):
    image = Image.fromarray(np.ones(SIZE[::-1], dtype))
    image.save(tmp_path / "a.tif")
    with pytest.raises(InputError, match="a.tif: unsupported float, 32-bit"):
        open_image(tmp_path / "a.tif")
    with pytest.raises(InputError, match="float, 32-bit"):
        piit.translate(image, {"car": CAR_MASK}, things)


@pytest.mark.parametrize(
    "tag, old_value, new_value", [(258, 16, 12), (262, 1, 0)], ids=["12-bit", "white-is-zero"]
)
def test_tiff_that_pillow_does_not_normalize_is_rejected(tag, old_value, new_value, tmp_path):
    path = tmp_path / "a.tif"
    Image.fromarray(np.full((4, 4), 15 * 257, np.uint16)).save(path)
    assert to_tensor(open_image(path)).unique().tolist() == [15]
    old_tag, new_tag = (struct.pack("<HHIH", tag, 3, 1, value) for value in (old_value, new_value))
    path.write_bytes(path.read_bytes().replace(old_tag, new_tag))
    with pytest.raises(InputError, match="a.tif: unsupported .*12-bit or white-is-zero"):
        open_image(path)


def test_icc_profile_is_preserved(translate_file, tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    make_noise_image(*SIZE).save(tmp_path / "a.jpg", icc_profile=profile)
    assert translate_file(tmp_path / "a.jpg").info["icc_profile"] == profile


def make_cmyk_profile():
    """Return an ICC profile that maps pure cyan to L* = 50, and any other ink to black."""
    ramp = bytes(range(256))
    identity = (np.eye(3) * 65536).astype(">i4").tobytes()
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity
    lightness = [255, *[0] * 7, 128, *[0] * 7]  # per ink combination; index 8 is cyan
    table += ramp * 4 + b"".join(bytes([L, 128, 128]) for L in lightness) + ramp * 3
    tags = struct.pack(">I4sII", 1, b"A2B0", 144, len(table))
    header = struct.pack(">III", 144 + len(table), 0, 0x02100000) + b"prtrCMYKLab "
    return (header + bytes(12) + b"acsp").ljust(128, b"\0") + tags + table


def test_cmyk_is_converted_with_its_profile(tmp_path):
    path = tmp_path / "a.tif"
    Image.new("CMYK", SIZE, (255, 0, 0, 0)).save(path, icc_profile=make_cmyk_profile())
    assert np.abs(to_tensor(open_image(path)).numpy().astype(int) - 119).max() <= 2
    Image.new("CMYK", SIZE).save(path, icc_profile=make_cmyk_profile()[:200])
    with pytest.raises(InputError, match="a.tif: cannot be read"):
        open_image(path)


def make_exif(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


def test_exif_orientation_applies_to_image_and_labels(translate_file, tiny_runs, tmp_path, capsys):
    rotated = make_noise_image(*SIZE).transpose(Image.Transpose.ROTATE_90)
    rotated.save(tmp_path / "a.png", exif=make_exif(6))
    result = np.asarray(translate_file(tmp_path / "a.png"))
    assert np.array_equal(result[FAR_FROM_CAR], np.asarray(make_noise_image(*SIZE))[FAR_FROM_CAR])

    make_noise_image(*SIZE).save(tmp_path / "b.jpg", exif=make_exif(6))
    write_coco(tmp_path / "b.json", {"b.jpg": [("car", make_box_polygon(2, 2, 20, 20))]})
    with pytest.raises(SystemExit):
        run_piit(
            "--image", tmp_path / "b.jpg", "--thing", tiny_runs["tra"], "--out", tmp_path / "out"
        )
    assert "EXIF" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("value", range(1, 9))
def test_every_orientation_is_applied_once(value, suffix, tmp_path):
    path = tmp_path / f"a{suffix}"
    make_noise_image(*SIZE).save(path, exif=make_exif(value))
    with open(path, "rb") as file:
        expected = ImageOps.exif_transpose(Image.open(file))
    assert np.array_equal(normalize_image(open_image(path)), expected)


def test_orientation_is_applied_despite_mistyped_tag(things, tmp_path):
    orientation_tag = struct.pack("<HHI4s", 274, 3, 1, b"\6\0\0\0")
    resolution_as_text = struct.pack("<HHI4s", 282, 2, 3, b"72\0\0")
    exif = b"Exif\0\0II*\0\10\0\0\0\2\0" + orientation_tag + resolution_as_text + bytes(4)
    make_noise_image(48, 64).save(tmp_path / "a.jpg", exif=exif)
    assert open_image(tmp_path / "a.jpg").size == SIZE
    with Image.open(tmp_path / "a.jpg") as original:
        assert piit.translate(original, {"car": CAR_MASK}, things).styles[0].size == SIZE
        assert original.size == (48, 64) and original.getexif()[274] == 6


@pytest.mark.filterwarnings("ignore:Corrupt EXIF data")
@pytest.mark.parametrize("suffix", [".png", ".webp", ".jpg"])
@pytest.mark.parametrize("exif", [b"X" * 16, b"I", b"II*\0\xff\xff\0\0"])
def test_corrupt_exif_is_ignored(exif, suffix, tmp_path):
    path = tmp_path / f"a{suffix}"
    make_noise_image(*SIZE).save(path, exif=b"Exif\0\0" + exif)
    with Image.open(path) as image:
        assert np.array_equal(normalize_image(image), read_pixels(path))
    assert np.array_equal(open_image(path), read_pixels(path))


def test_translate_rejects_array_as_image(things):
    with pytest.raises(InputError, match="PIL image, not ndarray"):
        piit.translate(np.asarray(make_noise_image(*SIZE)), {"car": CAR_MASK}, things)


def test_48_megapixel_image_keeps_its_size(tmp_path):
    Image.new("L", (8000, 6000), 128).save(tmp_path / "phone.jpg")
    assert open_image(tmp_path / "phone.jpg").size == (8000, 6000)


@pytest.mark.parametrize("value, dpi", [(1, (300, 150)), (3, (300, 150)), (6, (150, 300))])
@pytest.mark.parametrize("mode, suffix", [("RGB", ".jpg"), ("I;16", ".png")])
def test_dpi_is_preserved(mode, suffix, value, dpi, things, tmp_path):
    path = tmp_path / f"a{suffix}"
    Image.new(mode, (48, 48)).save(path, dpi=(300, 150), exif=make_exif(value))
    result = piit.translate(open_image(path), {"car": CAR_MASK[:, :48]}, things).styles[0]
    assert result.info["dpi"] == pytest.approx(dpi, abs=0.1)


def test_dpi_is_written_only_if_input_has_it(translate_file, tmp_path):
    make_noise_image(*SIZE).save(tmp_path / "a.jpg", dpi=(300, 300))
    assert translate_file(tmp_path / "a.jpg").info["dpi"] == pytest.approx((300, 300), abs=0.1)
    make_noise_image(*SIZE).save(tmp_path / "b.tif")
    image = open_image(tmp_path / "b.tif")
    assert "dpi" not in to_image(to_tensor(image), image).info


def test_videos_and_animations_are_rejected(tmp_path, capsys):
    (tmp_path / "a.MP4").write_bytes(b"\0\0\0\x18ftypmp42" + bytes(200))
    frames = {"save_all": True, "append_images": [make_noise_image(*SIZE, seed=1)]}
    for name in ("b.gif", "c.webp", "phone.mpo"):
        make_noise_image(*SIZE).save(tmp_path / name, **frames)
    for name in ("a.MP4", "b.gif", "c.webp"):
        message = get_error_message(run_piit, "--image", tmp_path / name)
        assert name in message and "split it into frames" in message

    assert list_image_names(tmp_path) == ["b.gif", "c.webp", "phone.mpo"]
    assert "a.MP4: a video; split it into frames" in capsys.readouterr().err
    with pytest.raises(InputError, match="b.gif: .*frames"):
        open_image(tmp_path / "b.gif")
    assert open_image(tmp_path / "phone.mpo").size == SIZE  # a JPEG with an embedded preview
    with Image.open(tmp_path / "b.gif") as animation:
        assert normalize_image(animation).size == SIZE  # from Python, the current frame


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    "size, cause", [(10900, "truncated"), (11000, "120 megapixels"), (60000, "120 megapixels")]
)
def test_over_120_megapixels_is_rejected_before_decoding(size, cause, tmp_path):
    def make_chunk(kind, body):
        checksum = struct.pack(">I", zlib.crc32(kind + body))
        return struct.pack(">I", len(body)) + kind + body + checksum

    header = make_chunk(b"IHDR", struct.pack(">IIBBBBB", size, size, 8, 0, 0, 0, 0))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + make_chunk(b"IDAT", b""))
    with pytest.raises(InputError, match=cause):
        open_image(tmp_path / "a.png")


def test_avif_over_pillow_limit_is_rejected_with_the_limit(tmp_path, monkeypatch):
    if "avif" not in features.get_supported_modules():
        pytest.skip("this Pillow cannot write AVIF")
    Image.new("RGB", (1000, 1001)).save(tmp_path / "a.avif", speed=10)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2_002_000)
    assert open_image(tmp_path / "a.avif").size == (1000, 1001)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2_001_998)
    with pytest.raises(InputError, match="a.avif: .*AVIF limit of 1 megapixels"):
        open_image(tmp_path / "a.avif")


def test_reading_preserves_pillow_limit_and_warning_filters():
    script = """if True:
        import warnings, numpy, torch, pycocotools.mask, PIL.Image, pathlib
        before = PIL.Image.MAX_IMAGE_PIXELS, list(warnings.filters)
        warnings.catch_warnings = None  # not thread-safe, and the loader uses threads
        import readers.images, readers.matching
        readers.images.open_image(pathlib.Path("examples/street.png"))
        assert (PIL.Image.MAX_IMAGE_PIXELS, warnings.filters) == before
    """
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


# ---- Directories


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def list_image_names(root):
    return [path.relative_to(root).as_posix() for path in find_images(root)]


@pytest.mark.parametrize("suffix", [".jfif", ".avif", ".GIF", ".ppm", ".jp2"])
def test_uncommon_extensions_are_found(suffix, tmp_path):
    if suffix == ".avif" and "avif" not in features.get_supported_modules():
        pytest.skip("this Pillow cannot write AVIF")
    make_noise_image(*SIZE).save(tmp_path / f"a{suffix}")
    assert [open_image(path).size for path in find_images(tmp_path)] == [SIZE]


def test_directory_with_mixed_and_corrupt_files(tiny_runs, tmp_path, capsys):
    for name in ["a.jpg", "a.png", "B.JPG", "é v1.2 {0}.jpeg", "x/c.webp", "y/c.tif"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        make_noise_image(*SIZE).save(tmp_path / name)
    for name in (".DS_Store", "._a.jpg", "Thumbs.db", "notes.txt", "phone.HEIC"):
        (tmp_path / name).write_bytes(b"junk")
    (tmp_path / "half.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:1500])
    (tmp_path / "empty.png").touch()
    damaged = ("half.jpg", "empty.png", "phone.HEIC")

    output_directory = tmp_path / "out"
    arguments = ["--image", tmp_path, f"--stuff=all={tiny_runs['sra']}", "--out", output_directory]
    for _ in range(2):  # in the second run, the results are under the input directory
        assert "3 could not" in get_error_message(run_piit, arguments)
        output = capsys.readouterr()
        assert all(name in output.err for name in damaged)
    results = {
        path.relative_to(output_directory).as_posix() for path in output_directory.rglob("*.png")
    }
    assert results == {"a.jpg.png", "a.png.png", "B.png", "é v1.2 {0}.png", "x/c.png", "y/c.png"}

    domains = ["--source", tmp_path, "--target", tmp_path]
    run_train("sra", domains, TINY_FLAGS["sra"], "--steps", 5, "--out", tmp_path / ".run")
    output = capsys.readouterr()
    assert "step 5/5" in output.out and all(name in output.err for name in damaged)


def test_symlinks_yield_each_image_once(tmp_path):
    create_files(tmp_path, "beside.jpg", "elsewhere/c.jpg", "photos/a.jpg", "photos/x/b.jpg")
    root = tmp_path / "photos"
    links = {"x/up": "photos", "above": "", "alias": "photos/x", "y": "elsewhere", "z": "elsewhere"}
    for name, target in links.items():
        try:
            (root / name).symlink_to(tmp_path / target, target_is_directory=True)
        except OSError:
            pytest.skip("this user may not make symbolic links")
    assert list_image_names(root) == ["a.jpg", "x/b.jpg", "y/c.jpg"]


def test_results_and_previews_are_excluded(tmp_path):
    create_files(tmp_path, "a.jpg", "out/a.png", "out/figures/a.jpg", "out/mine.png")
    create_files(tmp_path / "run", "checkpoint.pt", "losses.png", "previews/1.jpg", "scenes/b.png")
    lines = [
        f"{name}\0owner\0{compute_checksum(b'')}" for name in ("a.png", "figures/a.jpg", "gone.png")
    ]
    (tmp_path / "out" / MANIFEST_NAME).write_bytes("\n".join(lines).encode())
    assert list_image_names(tmp_path) == ["a.jpg", "out/mine.png"]
    assert list_image_names(tmp_path / "run/scenes") == ["b.png"]
    assert list_image_names(tmp_path / "run") == ["scenes/b.png"]
    make_noise_image(*SIZE).save(
        tmp_path / "out/a.png"
    )  # an input with the name of an earlier result
    assert list_image_names(tmp_path) == ["a.jpg", "out/a.png", "out/mine.png"]


def test_directory_with_only_results_is_rejected_with_the_cause(translate_file, tmp_path):
    make_noise_image(*SIZE).save(tmp_path / "a.png")
    translate_file(tmp_path / "a.png")
    with pytest.raises(InputError, match="out: contains only PIIT's own results"):
        find_images(tmp_path / "out")
    create_files(tmp_path, "empty/notes.txt")
    with pytest.raises(InputError, match="empty: no images"):
        find_images(tmp_path / "empty")


def test_results_never_overwrite_user_files(tiny_runs, tmp_path):
    make_noise_image(*SIZE).save(tmp_path / "a.png")
    make_noise_image(*SIZE).save(tmp_path / "a.jpg")
    for name in ("a.png", "a.jpg"):
        arguments = [
            "--image",
            tmp_path / name,
            f"--stuff=all={tiny_runs['sra']}",
            "--out",
            tmp_path,
        ]
        assert "overwrite" in get_error_message(run_piit, arguments)
    assert np.array_equal(read_pixels(tmp_path / "a.png"), make_noise_image(*SIZE))


def test_missing_masks_error_shows_segment_command(tmp_path):
    image_path = tmp_path / "my car.jpg"
    make_noise_image(*SIZE).save(image_path)
    quote = '"' if sys.platform == "win32" else "'"
    assert get_error_message(run_piit, "--image", image_path).endswith(
        f"segment.py {quote}{image_path}{quote}"
    )


def test_dataset_roots_yield_only_images(tmp_path):
    create_files(tmp_path / "c", "leftImg8bit/train/x/1.png", "leftImg8bit/val/x/2.png")
    create_files(tmp_path / "c", "gtFine/train/x/3.png")
    create_files(tmp_path / "s", "RGB/4.png", "GT/5.png", "Depth/6.png")
    create_files(tmp_path / "h", "photos/7.jpg", "masks/7.png")
    create_files(tmp_path / "unzipped", "gtFine/train/x/8.png")
    create_files(tmp_path / "extra", "leftImg8bit/train_extra/x/9.png", "leftImg8bit/val/x/0.png")
    for root, stems in {"c": "1", "s": "4", "h": "7", "": "1974", "c/leftImg8bit": "12"}.items():
        assert [path.stem for path in find_images(tmp_path / root)] == list(stems)


# ---- Training data


def test_crop_without_instances_is_never_sampled(tmp_path):
    for name in ("corner.png", "speck.png"):
        make_noise_image(*SIZE).save(tmp_path / name)
    corner = [(name, make_box_polygon(0, 0, 5, 4)) for name in ("car", "sheep")]
    speck = [("car", make_box_polygon(9, 9, 9.4, 9.4))]
    write_coco(tmp_path / "labels.json", {"corner.png": corner, "speck.png": speck})
    dataset = find_dataset(tmp_path, None)
    domain = build_tra_data(PRESETS["tra"]["demo"], ("car", dataset), ("sheep", dataset)).i
    assert all(domain.get_sample(k).masks[0].max() > 127 for k in range(40))


def test_check_reports_dropped_data_and_does_not_train(synthetic_root, tmp_path, capsys):
    data = tmp_path / "data"
    shutil.copytree(synthetic_root, data)
    (data / "train2017/0001.png").write_bytes(b"")
    (data / "train2017/0002.png").unlink()
    path = data / "annotations/instances_train2017.json"
    labels = json.loads(path.read_text())
    labels["annotations"][-1]["segmentation"] = []
    path.write_text(json.dumps(labels))

    run_train("tra", "--data", data, "--preset", "demo", "--check", "--out", tmp_path / "run")
    output = capsys.readouterr().out
    for fragment in (
        "1 dropped as unreadable",
        "11 kept",
        "1 listed images not found",
        "1 annotations",
    ):
        assert fragment in output
    assert to_tensor(open_image(tmp_path / "run/check.jpg")).float().std() > 10
    assert not (tmp_path / "run/checkpoint.pt").exists()
