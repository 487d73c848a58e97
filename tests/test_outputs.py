"""The output directory: no file is deleted, and no file of the user's is overwritten."""

import errno
import os
import shlex
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import (
    get_error_message,
    make_box_mask,
    make_box_polygon,
    make_noise_image,
    read_files,
    read_pixels,
    run_piit,
    write_coco,
)
from PIL import Image

import panoptic
import piit
from readers.images import MANIFEST_NAME
from runtime import figures, system

SIZE = (64, 48)
ONE_CAR = [("car", make_box_polygon(10, 20, 40, 40))]


@pytest.fixture(autouse=True)
def temporary_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_restyle(tiny_runs):
    """A command that restyles the region `all` of an image or directory, into out/."""
    return lambda *arguments: run_piit("--stuff", f"all={tiny_runs['sra']}", "--image", *arguments)


def write_image(name, seed=0):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    make_noise_image(*SIZE, seed).save(name)
    return Path(name)


def read_outputs(directory="out"):
    """Return the bytes of every file except the manifest, by relative path."""
    files = read_files(Path(directory))
    return {name: content for name, content in files.items() if not name.endswith(MANIFEST_NAME)}


# ---- A second job with the same --out


def test_moved_image_replaces_its_results(run_restyle):
    run_restyle(write_image("trip/street.png"))
    before = read_outputs()
    os.rename("trip", "moved")
    run_restyle("moved/street.png", "--seed", 1)
    after = read_outputs()
    assert before.keys() == after.keys() and all(before[name] != after[name] for name in before)


def test_edited_image_replaces_its_results(run_restyle):
    run_restyle(write_image("a.png"), "--styles", 2, "--stages")
    before = read_outputs()
    run_restyle(write_image("a.png", seed=1), "--styles", 2, "--stages")
    assert read_outputs()["styles/a-2.png"] != before["styles/a-2.png"]


@pytest.mark.parametrize("image_argument", ["trip2/street.png", "trip2"])
def test_result_of_another_image_with_the_same_name_is_kept(image_argument, run_restyle):
    run_restyle(write_image("trip1/street.png", seed=1))
    before = read_outputs()
    write_image("trip2/avenue.png")  # conflicts are checked before the first image is written
    write_image("trip2/street.png", seed=2)
    message = get_error_message(run_restyle, image_argument)
    assert f"{Path('out/street.png')} (not a result of the same input)" in message
    assert read_outputs() == before


@pytest.mark.parametrize("name", ["street.png", "figures/street.jpg", "styles/street-2.png"])
def test_edited_result_is_kept(name, run_restyle):
    run_restyle(write_image("street.png"), "--styles", 2)
    write_image(f"out/{name}", seed=9)
    before = read_outputs()
    message = get_error_message(run_restyle, "street.png", "--styles", 2, "--seed", 7)
    assert f"{Path('out', name)} (edited" in message
    assert read_outputs() == before


def test_deleted_result_is_regenerated(run_restyle):
    run_restyle(write_image("street.png"))
    before = read_outputs()
    os.remove("out/street.png")
    run_restyle("street.png")
    assert read_outputs() == before


def test_result_that_is_an_input_is_kept(run_restyle):
    run_restyle(write_image("street.png"))
    before = read_outputs()
    for arguments in (["street.png", "--style-from", "all=out/street.png"], ["out/street.png"]):
        assert "an input" in get_error_message(run_restyle, arguments)
    assert read_outputs() == before


def test_result_in_a_version_0_1_manifest_is_kept_because_it_has_no_owner(run_restyle):
    write_image("out/street.png", seed=9)
    Path("out", MANIFEST_NAME).write_text("street.png\nfigures/street.jpg\n")
    before = read_outputs()
    assert "not a result of" in get_error_message(run_restyle, write_image("street.png"))
    assert read_outputs() == before


@pytest.mark.parametrize("cause", ["unlisted", "damaged"])
def test_skipped_image_does_not_own_its_output_path(cause, tiny_runs, capsys):
    write_image("images/a.png")
    write_image("images/b.png", seed=1)
    full_labels = write_coco(Path("both.json"), {"a.png": ONE_CAR, "b.png": ONE_CAR})
    arguments = ["--image", "images", "--thing", tiny_runs["tra"], "--annotations"]
    if cause == "unlisted":
        run_piit(arguments, write_coco(Path("one.json"), {"a.png": ONE_CAR}))
    else:
        Path("images/b.png").write_bytes(b"")
        with pytest.raises(SystemExit, match="^1$"):
            run_piit(arguments, full_labels)
        write_image("images/b.png", seed=1)
    assert "b.png" in capsys.readouterr().err and "b.png" not in read_outputs()

    user_content = write_image("out/b.png", seed=9).read_bytes()
    assert "overwrite" in get_error_message(run_piit, arguments, full_labels)
    assert Path("out/b.png").read_bytes() == user_content


def test_job_with_fewer_styles_and_no_stages_deletes_nothing(run_restyle):
    run_restyle(write_image("a.png"), "--styles", 4, "--stages")
    before = read_outputs()
    run_restyle("a.png", "--seed", 2)
    after = read_outputs()
    assert after.keys() == before.keys()
    assert {name for name in after if after[name] != before[name]} == {"a.png", "figures/a.jpg"}


def test_all_conflicts_are_reported_in_one_message(run_restyle):
    conflicts = [write_image(f"out/{name}") for name in ("a.png", "styles/a-2.png", "masks/b.png")]
    write_image("images/a.png")
    write_image("images/b.png", seed=1)
    message = get_error_message(run_restyle, "images", "--styles", 2, "--stages")
    assert all(str(path) in message for path in conflicts)


@pytest.mark.parametrize("out", ["images", "images/out", "images/x/out"])
def test_results_inside_the_input_directory_are_not_inputs(out, run_restyle, capsys):
    write_image("images/a.jpg")
    write_image("images/x/b.jpg", seed=1)
    run_restyle("images", "--styles", 2, "--stages", "--out", out)
    first_run = capsys.readouterr().out, read_outputs("images")
    run_restyle("images", "--styles", 2, "--stages", "--out", out)
    assert (capsys.readouterr().out, read_outputs("images")) == first_run

    run_restyle("images", "--out", "other")
    assert {name for name in read_outputs("other") if ".png" in name} == {"a.png", "x/b.png"}


# ---- File names


def test_images_with_the_same_stem_or_content_have_separate_results(run_restyle):
    for name in ("a.jpg", "a.png", "copy.png", "x/copy.png"):
        write_image(f"images/{name}")
    run_restyle("images")
    results = {name for name in read_outputs() if name.endswith(".png")}
    assert results == {"a.jpg.png", "a.png.png", "copy.png", "x/copy.png"}


def test_colliding_results_are_rejected_before_any_write(run_restyle):
    write_image("images/a.png")
    write_image("images/things/a.png", seed=1)
    message = get_error_message(run_restyle, "images", "--stages")
    assert str(Path("out/things/a.png")) in message and not Path("out").exists()


def test_name_of_255_bytes_is_written(run_restyle):
    stem = "x" * 251
    run_restyle(write_image(f"{stem}.jpg"), "--stages")
    assert {f"{stem}.png", f"masks/{stem}.png", f"figures/{stem}.jpg"} < read_outputs().keys()


def test_image_whose_output_name_is_too_long_is_skipped(run_restyle, capsys):
    long_path = write_image(f"images/{'x' * 251}.png")  # styles/ appends -1 to the stem
    write_image("images/z.png", seed=1)
    with pytest.raises(SystemExit, match="^1$"):
        run_restyle("images", "--styles", 2)
    assert f"error: {long_path}: " in capsys.readouterr().err
    expected = {"z.png", "styles/z-1.png", "styles/z-2.png", "figures/z.jpg", "sheet.jpg"}
    assert read_outputs().keys() == expected


# ---- Images with nothing to translate


@pytest.fixture
def run_video(tiny_runs):
    """A command that writes and translates frames/0.png to 2.png. Only `car_indices` have a car."""

    def run_video(seed, car_indices, *arguments):
        for index in range(3):
            write_image(f"frames/{index}.png", seed + index)
        shapes = {f"{index}.png": ONE_CAR * (index in car_indices) for index in range(3)}
        labels = write_coco(Path("labels.json"), shapes)
        run_piit(
            "--image", "frames", "--annotations", labels, "--thing", tiny_runs["tra"], *arguments
        )

    return run_video


def test_empty_frame_has_one_unchanged_result(run_video, capsys):
    run_video(0, [1], "--styles", 2)
    assert capsys.readouterr().out.count("0 car: nothing to translate") == 2
    for name in ("0.png", "2.png"):
        assert np.array_equal(read_pixels(f"out/{name}"), read_pixels(f"frames/{name}"))
    assert read_outputs("out/styles").keys() == {"1-1.png", "1-2.png"}


def test_empty_frames_replace_all_results_of_an_earlier_video(run_video):
    run_video(0, [0, 1, 2], "--styles", 2, "--stages")
    run_video(10, [1], "--styles", 2, "--stages")
    for index in (0, 2):  # before and after the first translated frame
        for name in ("{}.png", "styles/{}-1.png", "styles/{}-2.png", "things/{}.png"):
            result = read_pixels(f"out/{name.format(index)}")
            assert np.array_equal(result, read_pixels(f"frames/{index}.png"))
        assert not read_pixels(f"out/masks/{index}.png").any()

    run_video(10, [1], "--styles", 2, "--stages", "--out", "fresh")
    assert read_outputs("fresh").items() <= read_outputs().items()  # the figures and the sheet too


def test_job_that_translates_nothing_fails_and_keeps_earlier_results(run_video, capsys):
    run_video(0, [0, 1, 2], "--stages")
    before = read_outputs()
    capsys.readouterr()
    message = get_error_message(run_video, 10, [], "--stages")
    assert "nothing was translated: the labels have no car" in message
    assert capsys.readouterr().out.count("nothing to translate") == 3
    assert read_outputs() == before


def test_single_image_with_nothing_to_translate_keeps_its_earlier_results():
    labels = write_coco(Path("labels.json"), {"a.png": ONE_CAR})
    arguments = ["--image", write_image("a.png"), "--annotations", labels]
    run_piit(arguments, "--stages")
    before = read_outputs()
    message = get_error_message(run_piit, arguments, "--thing", "sheep=horse")
    assert "nothing was translated" in message and read_outputs() == before


def test_job_fails_if_the_labels_list_no_image():
    write_image("images/a.png")
    write_image("images/b.png")
    labels = write_coco(Path("labels.json"), {"c.png": ONE_CAR})
    message = get_error_message(run_piit, "--image", "images", "--annotations", labels)
    assert "do not list any of these 2 images" in message


# ---- Failed reads and writes


def test_full_disk_leaves_the_earlier_result_intact(run_restyle, monkeypatch):
    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run_restyle(write_image("street.png"))
    before = read_outputs()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_no_space)
        message = get_error_message(run_restyle, "street.png", "--seed", 1)
    assert str(Path("out/street.png")) in message and "No space" in message
    assert read_outputs() == before

    run_restyle("street.png", "--seed", 1)
    assert read_outputs()["street.png"] != before["street.png"]


@pytest.mark.parametrize("is_renamed", [False, True])
def test_interrupt_around_the_atomic_rename_is_recoverable(is_renamed, run_restyle, monkeypatch):
    run_restyle(write_image("street.png"), "--seed", 1, "--out", "expected")
    run_restyle("street.png")
    before = read_outputs()
    replace_file = os.replace

    def interrupt_replace(source, destination):
        if is_renamed:
            replace_file(source, destination)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(os, "replace", interrupt_replace)
        run_restyle("street.png", "--seed", 1)
    expected = read_outputs("expected") if is_renamed else before
    assert read_outputs() == before | {"street.png": expected["street.png"]}

    run_restyle("street.png", "--seed", 1)
    assert read_outputs() == read_outputs("expected")


def test_truncated_manifest_line_does_not_corrupt_the_next(run_restyle):
    run_restyle(write_image("a.png"))
    with open(Path("out", MANIFEST_NAME), "ab") as file:
        file.write(b"\nb.png\x0012")
    run_restyle(write_image("c.png", seed=1))
    before = read_outputs()
    run_restyle("c.png", "--seed", 1)
    assert read_outputs()["c.png"] != before["c.png"]


def test_unreadable_image_is_reported_and_the_job_continues(run_restyle, monkeypatch, capsys):
    unreadable_path = write_image("images/a.png")
    write_image("images/b.png", seed=1)
    builtin_open = open

    def open_or_deny(path, *args, **kwargs):
        if isinstance(path, str | Path) and Path(path).absolute() == unreadable_path.absolute():
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return builtin_open(path, *args, **kwargs)

    monkeypatch.setattr("builtins.open", open_or_deny)
    with pytest.raises(SystemExit, match="^1$"):
        run_restyle("images")
    assert "a.png" in capsys.readouterr().err and "b.png" in read_outputs()


# ---- Contact sheets


def test_directory_job_writes_a_sheet_of_its_figures(run_restyle, monkeypatch, capsys):
    Path("images").mkdir()
    for seed in range(3):
        make_noise_image(4, 3, seed).resize(SIZE).save(f"images/{seed}.png")
    run_restyle("images/0.png", "--out", "single")
    assert "sheet.jpg" not in read_outputs("single")

    run_restyle("images", "--styles", 2)
    for seed, row in enumerate(np.split(read_pixels("out/sheet.jpg"), 3)):
        figure = read_pixels(f"out/figures/{seed}.jpg").astype(int)
        assert np.abs(row[1:-1, 1:-1] - figure).mean() < 5

    monkeypatch.setattr(figures, "MAX_SHEET_PIXELS", 2 * row[..., 0].size)
    run_restyle("images", "--styles", 2)
    assert len(read_pixels("out/sheet.jpg")) == 2 * len(row)
    assert "2 figures" in capsys.readouterr().out


def test_each_input_directory_has_its_own_sheet(run_restyle, capsys):
    write_image("first/a.png")
    write_image("second/b.png", seed=1)
    run_restyle("first")
    run_restyle("second")
    assert str(Path("out/sheet-2.jpg")) in capsys.readouterr().out
    for directory, own_sheet in (("second", "sheet-2.jpg"), ("first", "sheet.jpg")):
        before = read_outputs()
        run_restyle(directory, "--seed", 1)
        changed = {name for name, _ in read_outputs().items() - before.items()}
        assert {name for name in changed if name.startswith("sheet")} == {own_sheet}


def test_edited_sheet_is_kept(run_restyle):
    write_image("images/a.png")
    run_restyle("images")
    original_content = Path("out/sheet.jpg").read_bytes()
    edited_content = write_image("out/sheet.jpg").read_bytes()
    run_restyle("images")
    assert read_outputs()["sheet.jpg"] == edited_content
    assert read_outputs()["sheet-2.jpg"] == original_content


@pytest.mark.parametrize("row_count, row_width", [(12, 1400), (60, 1400), (200, 270)])
def test_sheet_has_every_row_and_the_shape_of_a_screen(row_count, row_width):
    colors = [(index, 0, 255 - index) for index in range(row_count)]
    sheet = figures.draw_sheet([Image.new("RGB", (row_width, 280), color) for color in colors])
    assert sheet.width <= 3840 and sheet.height <= 2160
    assert 1.2 < sheet.width / sheet.height < 2.5
    pixel_counts = {color: count for count, color in sheet.getcolors(2**24)}
    cell_area = sheet.width * sheet.height / row_count
    assert all(pixel_counts.get(color, 0) > 0.7 * cell_area for color in colors)


# ---- Memory


def test_memory_does_not_grow_with_the_number_of_styles(run_restyle, monkeypatch):
    references = []
    live_counts = []

    def track_results(function):
        def call_and_track(*args, **kwargs):
            live_counts.append(sum(reference() is not None for reference in references))
            result = function(*args, **kwargs)
            references.append(weakref.ref(result))
            return result

        return call_and_track

    monkeypatch.setattr(panoptic, "paste_regions", track_results(panoptic.paste_regions))
    monkeypatch.setattr(piit, "to_image", track_results(piit.to_image))
    run_restyle(write_image("street.png"), "--styles", 60)
    assert len(list(Path("out/styles").iterdir())) == 60
    assert len(references) >= 2 * 60 and max(live_counts) <= 3


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_lazy_styles_ignore_later_changes_to_the_arguments(mode, tiny_runs):
    image = make_noise_image(*SIZE).convert(mode)
    masks = {"sky": make_box_mask(SIZE, (0, 0, 64, 20))}
    stuff = {"sky": piit.load(tiny_runs["sra"], "sra")}
    expected = list(piit.translate(image, masks, stuff=stuff, styles=3).styles)

    styles = piit.translate(image, masks, stuff=stuff, styles=3).styles
    image.putalpha(7)
    masks["sky"][:] = False
    with torch.enable_grad():
        assert styles[::-1] == expected[::-1] and styles[-1] == expected[2] and len(styles) == 3
    with pytest.raises(IndexError):
        styles[3]


# ---- Printed commands


@pytest.mark.parametrize("name", ["my run", "it's", "R&D", "a;b(1)"])
def test_printed_command_is_quoted_for_the_platform(name, monkeypatch):
    monkeypatch.chdir(system.PROJECT_ROOT)
    arguments = ["--stuff", f"sky=runs\\{name}", "--thing", "C:\\runs\\tra-1", "--styles", "3"]

    def format_for_platform(platform):
        monkeypatch.setattr(system, "sys", SimpleNamespace(platform=platform))
        return system.format_command("piit", "piit.py", *arguments)

    assert shlex.split(format_for_platform("linux")) == ["python", "piit.py", *arguments]
    expected = f'python piit.py --stuff "sky=runs\\{name}" --thing C:\\runs\\tra-1 --styles 3'
    assert format_for_platform("win32") == expected
