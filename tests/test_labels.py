"""Reading annotation files, and matching their entries to images."""

import base64
import io
import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    SHARED_DATA,
    get_error_message,
    make_box_mask,
    make_box_polygon,
    make_noise_image,
    needs_shared,
    read_pixels,
    render_mask,
    run_piit,
    run_train,
    write_coco,
)
from PIL import Image
from pycocotools import mask as coco
from pycocotools.coco import COCO

import piit
from data import instances
from readers.annotations import read_labels
from readers.errors import InputError
from readers.images import find_images, open_image
from readers.labels import find_class, has_class
from readers.masks import read_class_masks
from readers.matching import LabelIndex, find_dataset

SIZE = (64, 48)
BOX_A = (4, 10, 24, 22)
BOX_B = (40, 20, 60, 40)
MASK_A = make_box_mask(SIZE, BOX_A)
MASK_B = make_box_mask(SIZE, BOX_B)
CAR = [("car", make_box_polygon(*BOX_A))]
OTHER_CAR = [("car", make_box_polygon(*BOX_B))]


def get_boxes(segments):
    return sorted(segment.box for segment in segments)


def read_first_entry(path, size=SIZE):
    return read_labels(path)[1][0].read(size)


def save_image(path, image=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or make_noise_image(*SIZE)).save(path)
    return path


def edit_json(path, modify):
    labels = json.loads(path.read_text())
    modify(labels)
    path.write_text(json.dumps(labels))
    return path


def find_boxes(image_paths, *annotations):
    """Return the boxes of the segments of each image."""
    index = LabelIndex(image_paths, list(annotations), [])
    return [get_boxes(index.read_segments(image_path, SIZE)) for image_path in image_paths]


# ---- Polygons and RLE


def encode_rle(mask, compressed=True):
    if compressed:
        counts = coco.encode(np.asfortranarray(mask))["counts"].decode()
    else:
        changes = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False))
        counts = np.diff([0, *changes, mask.size]).tolist()
    return {"size": list(mask.shape), "counts": counts}


@pytest.mark.parametrize(
    "shape",
    [
        make_box_polygon(*BOX_A),
        make_box_polygon(*BOX_A)[0],
        [*make_box_polygon(*BOX_A), [1, 1, 5, 5]],
        encode_rle(MASK_A),
        encode_rle(MASK_A, False),
    ],
)
@pytest.mark.parametrize("crowd", [{}, {"iscrowd": 0}, {"iscrowd": 1}])
def test_every_segmentation_encoding_gives_the_same_mask(shape, crowd, tmp_path):
    path = write_coco(tmp_path / "a.json", {"a.jpg": [("car", shape, crowd)]})
    assert np.array_equal(render_mask(instances(read_first_entry(path), "car"), SIZE), MASK_A)


@pytest.mark.parametrize("seed", range(6))
def test_random_segmentations_match_pycocotools(seed, tmp_path):
    rng = np.random.default_rng(seed)
    centers = rng.uniform(0, 50, rng.integers(1, 4))
    polygons = [rng.normal(center, 12, 2 * rng.integers(3, 9)).tolist() for center in centers]
    polygon_mask = coco.decode(coco.merge(coco.frPyObjects(polygons, 48, 64))).astype(bool)
    scattered = rng.random((48, 64)) < rng.choice([0.002, 0.5, 0.998, 1])
    for shape, mask in [
        (polygons, polygon_mask),
        (encode_rle(polygon_mask), polygon_mask),
        (encode_rle(scattered), scattered),
        (encode_rle(scattered, compressed=False), scattered),
    ]:
        path = write_coco(tmp_path / "a.json", {"a.jpg": [("car", shape)]})
        assert np.array_equal(render_mask(read_first_entry(path), SIZE), mask)
        tripled = mask.repeat(3, 0).repeat(3, 1)
        assert np.array_equal(render_mask(read_first_entry(path, (192, 144)), (192, 144)), tripled)


def test_small_segmentation_does_not_allocate_full_image(tmp_path):
    (encoded,) = coco.frPyObjects(make_box_polygon(7000, 5000, 7040, 5030), 6000, 8000)
    encoded["counts"] = encoded["counts"].decode()
    path = write_coco(tmp_path / "a.json", {"a.jpg": [*CAR, ("car", encoded)]})
    edit_json(path, lambda labels: labels["images"][0].update(width=8000, height=6000))
    tracemalloc.start()
    segments = read_first_entry(path, (8000, 6000))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert get_boxes(segments) == [BOX_A, (7000, 5000, 7040, 5030)] and peak < 1e6


def test_invalid_segmentations_and_crowds_are_counted(tmp_path, capsys):
    invalid = [("car", shape) for shape in ([], None, [[1, 1, 5, 5]], [[]])]
    crowd = ("car", encode_rle(MASK_B), {"iscrowd": 1})
    path = write_coco(tmp_path / "a.json", {"a.jpg": [*invalid, *CAR, crowd]})
    assert get_boxes(instances(read_first_entry(path), "car")) == [BOX_A]
    output = capsys.readouterr().out
    assert (
        "4 annotations without a valid segmentation" in output and "1 crowd annotations" in output
    )
    with pytest.raises(InputError, match="boxes only"):
        read_labels(write_coco(path, {"a.jpg": invalid}))


def test_cvat_brush_mask_is_not_a_crowd(tmp_path):
    brush = ("car", encode_rle(MASK_B, False), {"iscrowd": 1, "attributes": {"occluded": False}})
    path = write_coco(tmp_path / "a.json", {"a.jpg": [*CAR, brush]})
    assert get_boxes(instances(read_first_entry(path), "car")) == [BOX_A, BOX_B]


@pytest.mark.parametrize(
    "shape",
    [
        {"size": [48, 64], "counts": [5, 5]},
        {"size": [48, 64], "counts": [3000, -8, 80]},
        {"size": [48, 64], "counts": encode_rle(MASK_A)["counts"][:-3]},
        {"size": [48, 64], "counts": encode_rle(MASK_A)["counts"][:-1]},
        {"size": [48, 64], "counts": encode_rle(MASK_A)["counts"] + "55"},
        {"size": [48, 64], "counts": "not RLE"},
        {"size": [480000, 640000], "counts": [0, 480000 * 640000]},
        {"size": [48], "counts": [48]},
        [[1, 1, 5, "x", 9, 9]],
        [[1, 1, 5, None, 9, 9]],
        [[1, 1, 5, 1e30, 9, 9]],
        [[0.1, 0.1, 0.9, 0.1, 0.5, 0.8]],
    ],
)
def test_corrupt_segmentation_is_rejected(shape, tmp_path):
    with pytest.raises(InputError, match="a.json: a.jpg: invalid segmentation"):
        read_first_entry(write_coco(tmp_path / "a.json", {"a.jpg": [("car", shape)]}))


# ---- Files


@pytest.mark.parametrize("text", ["", "{", "[]", '{"shapes": []}', "[" * 100_000], ids=len)
def test_unrelated_json_is_rejected(text, tmp_path):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match="a.json: not COCO JSON"):
        read_labels(tmp_path / "a.json")


def test_missing_key_is_reported(tmp_path):
    path = write_coco(tmp_path / "a.json", {"a.jpg": CAR})
    with pytest.raises(InputError, match="a.json: .*a record has no 'file_name'"):
        read_labels(edit_json(path, lambda labels: labels["images"][0].pop("file_name")))


def test_annotations_with_unknown_ids_are_counted(tmp_path, capsys):
    orphans = [{"image_id": 0}, {"category_id": 0}, {"image_id": 0, "category_id": 9}]
    orphans = [orphan | {"segmentation": make_box_polygon(*BOX_B)} for orphan in orphans]
    path = write_coco(tmp_path / "a.json", {"a.jpg": CAR})
    edit_json(path, lambda labels: labels["annotations"].extend(orphans))
    assert get_boxes(read_first_entry(path)) == [BOX_A]
    assert "3 annotations with an unknown image_id" in capsys.readouterr().out


def test_ids_and_flags_may_be_floats_or_strings(tmp_path):
    def change_types(labels):
        labels["annotations"][0].update(image_id=0.0, category_id=0.0, iscrowd="0")
        labels["categories"][0]["isthing"] = "0"
        counts = [str(count) for count in encode_rle(MASK_A, compressed=False)["counts"]]
        labels["annotations"][0]["segmentation"] = {"size": ["48", "64"], "counts": counts}

    (car,) = read_first_entry(
        edit_json(write_coco(tmp_path / "a.json", {"a.jpg": CAR}), change_types)
    )
    assert car.box == BOX_A and not car.thing and not car.frozen


@pytest.mark.parametrize("part", ["images", "categories"])
def test_duplicate_ids_are_rejected(part, tmp_path):
    path = write_coco(tmp_path / "a.json", {"a.jpg": CAR, "b.jpg": []})
    with pytest.raises(InputError, match="have the same id"):
        read_labels(edit_json(path, lambda labels: labels[part][1].update(id=0)))


def test_invalid_sidecar_affects_only_its_image(tiny_runs, tmp_path, capsys):
    for name in ("good", "huge", "nested", "notes"):
        save_image(tmp_path / f"{name}.png")
        write_coco(tmp_path / f"{name}.json", {f"{name}.png": CAR})
    size = {"width": 640000, "height": 480000}
    edit_json(tmp_path / "huge.json", lambda labels: labels["images"][0].update(size))
    (tmp_path / "nested.json").write_text("[" * 100_000)
    (tmp_path / "notes.json").write_text('{"title": "my holiday"}')

    arguments = ["--thing", tiny_runs["tra"], "--out", tmp_path / "out"]
    assert "2 could not be read" in get_error_message(run_piit, "--image", tmp_path, arguments)
    output = capsys.readouterr()
    assert "good.png: 1 car" in output.out and "120 megapixels" in output.err
    assert "nested.json: not COCO" in output.err and "notes.json: not COCO" in output.err
    assert "nested.json: not COCO" in get_error_message(
        run_piit, "--image", tmp_path / "nested.png", arguments
    )

    write_coco(tmp_path / "_annotations.coco.json", {"notes.png": OTHER_CAR})
    assert find_boxes([tmp_path / "notes.png"]) == [[BOX_B]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unusual_ids_paths_and_encodings(encoding, tmp_path):
    labels = {
        "images": [
            {"id": k, "file_name": f"C:\\work\\{k}\\a.jpg", "width": 0, "height": 0}
            for k in ("x", "0")
        ],
        "categories": [{"id": 0, "name": "Car"}, {"id": 1, "name": "car"}, {"id": 2, "name": "羊"}],
        "annotations": [
            {"id": 1, "image_id": "x", "category_id": 1, "segmentation": make_box_polygon(*BOX_A)},
            {"id": 1, "image_id": 0, "category_id": "2", "segmentation": make_box_polygon(*BOX_B)},
        ],
    }
    (tmp_path / "a.json").write_text(json.dumps(labels, ensure_ascii=False), encoding)
    image_paths = [tmp_path / "x/a.jpg", tmp_path / "0/a.jpg", tmp_path / "other/a.jpg"]
    index = LabelIndex(image_paths, [tmp_path / "a.json"], [])
    contents = [
        [(segment.name, segment.box) for segment in index.read_segments(image_path, SIZE)]
        for image_path in image_paths
    ]
    assert contents == [[("car", BOX_A)], [("羊", BOX_B)], []]
    with pytest.raises(InputError, match="a tie"):
        LabelIndex(image_paths[2:], [tmp_path / "a.json"], [])


def make_labelme_shape(label, shape_type, group_id, box):
    """Return the four corners of `box`. In labelme, they are inclusive pixel coordinates."""
    left, top, right, bottom = box
    points = np.reshape(make_box_polygon(left, top, right - 1, bottom - 1), (4, 2)).tolist()
    return {"label": label, "shape_type": shape_type, "group_id": group_id, "points": points}


def write_labelme(path, shapes):
    """Each of `shapes` is a labelme record, or the arguments of `make_labelme_shape`."""
    records = [shape if isinstance(shape, dict) else make_labelme_shape(*shape) for shape in shapes]
    image = {"imagePath": f"..\\old\\{path.stem}.png", "imageWidth": 64, "imageHeight": 48}
    path.write_text(json.dumps({"shapes": records, **image}))
    return path


def encode_png(mask):
    png = io.BytesIO()
    Image.fromarray(np.uint8(mask)).save(png, "PNG")
    return base64.b64encode(png.getvalue()).decode()


def test_labelme_polygons_and_groups(tmp_path, capsys):
    image_paths = [save_image(tmp_path / name) for name in ("a.png", "train.png")]
    ungrouped = [
        ("Car", "polygon", None, BOX_A),
        ("car", "polygon", None, BOX_B),
        ("car", "line", None, BOX_B),
    ]
    write_labelme(tmp_path / "a.json", ungrouped)
    write_labelme(
        tmp_path / "train.json", [("car", "polygon", 0, BOX_A), ("car", "polygon", 0, BOX_B)]
    )
    assert (
        find_boxes(image_paths)
        == find_boxes(image_paths, tmp_path)
        == [[BOX_A, BOX_B], [(4, 10, 60, 40)]]
    )
    assert "1 annotations without a valid segmentation" in capsys.readouterr().out
    assert list(find_dataset(tmp_path, None).entries) == image_paths

    write_labelme(tmp_path / "a.json", [("car", "rectangle", None, BOX_A)])
    with pytest.raises(InputError, match="boxes only"):
        find_boxes(image_paths[:1])


def test_labelme_masks_with_and_without_group(tmp_path):
    image_path = save_image(tmp_path / "a.png")
    ring = MASK_A & ~make_box_mask(SIZE, (8, 12, 12, 16))
    mask_shape = {"label": "car", "shape_type": "mask", "points": [[4.0, 10.0], [23.0, 21.0]]}
    mask_shape["mask"] = encode_png(ring[10:22, 4:24])

    for group, expected in ((None, [MASK_B, ring]), (3, [MASK_B | ring])):
        write_labelme(tmp_path / "a.json", [("car", "polygon", 3, BOX_B)])
        shape = mask_shape | {"group_id": group}
        edit_json(tmp_path / "a.json", lambda labels, shape=shape: labels["shapes"].append(shape))
        segments = LabelIndex([image_path], [], []).read_segments(image_path, SIZE)
        assert np.array_equal([render_mask([segment], SIZE) for segment in segments], expected)

    edit_json(tmp_path / "a.json", lambda labels: labels["shapes"][1].update(mask="AAAA"))
    with pytest.raises(InputError, match="a.json: a.png: invalid segmentation"):
        find_boxes([image_path])


@pytest.mark.parametrize("x, y, left, top", [(4.6, 10.4, 5, 10), (-2.7, 40.6, -3, 41)])
def test_labelme_mask_origin_is_rounded(x, y, left, top, tmp_path):
    shape = {"label": "car", "shape_type": "mask", "points": [[x, y], [x + 19, y + 11]]}
    shape["mask"] = encode_png(np.ones((12, 20)))
    segments = read_first_entry(write_labelme(tmp_path / "a.json", [shape]))
    expected = make_box_mask(SIZE, (max(left, 0), top, left + 20, top + 12))
    assert np.array_equal(render_mask(segments, SIZE), expected)


def test_labelme_circle(tmp_path):
    shape = {"label": "car", "shape_type": "circle", "points": [[30, 20], [36, 28]]}
    (car,) = read_first_entry(write_labelme(tmp_path / "a.json", [shape]))
    rows, columns = np.indices(SIZE[::-1])
    distances = np.hypot(columns - 30, rows - 20)
    mask = render_mask([car], SIZE)
    assert (
        car.box == (20, 10, 41, 31)
        and mask[distances <= 10].all()
        and not mask[distances > 11].any()
    )


@pytest.mark.parametrize("label", [None, ""])
def test_labelme_shape_without_label_is_counted(label, tmp_path, capsys):
    shapes = [("ＣＡＲ", "polygon", None, BOX_A), (label, "polygon", None, BOX_B)]
    (car,) = read_first_entry(write_labelme(tmp_path / "a.json", shapes))
    assert car.name == "car" and "1 annotations" in capsys.readouterr().out


def test_labelme_shape_outside_the_image_is_empty(tmp_path):
    shapes = [("car", "polygon", None, box) for box in (BOX_A, (70, 0, 90, 9))]
    assert get_boxes(read_first_entry(write_labelme(tmp_path / "a.json", shapes))) == [BOX_A]


def test_labelme_in_subdirectories_and_after_renaming(tmp_path):
    image_paths = [save_image(tmp_path / name) for name in ("x/a.JPG", "x/b.png", "y/a.png")]
    corner = (0, 0, 9, 9)
    for image_path, old, box in zip(
        image_paths, ("b", "a", "IMG_1"), (BOX_A, BOX_B, corner)
    ):  # a and b swap
        write_labelme(tmp_path / f"{old}.json", [("car", "polygon", None, box)])
        (tmp_path / f"{old}.json").rename(image_path.with_suffix(".json"))
    assert (
        find_boxes(image_paths) == find_boxes(image_paths, tmp_path) == [[BOX_A], [BOX_B], [corner]]
    )
    entries = find_dataset(tmp_path, None).entries
    assert [get_boxes(entries[image_path].read(SIZE)) for image_path in image_paths] == [
        [BOX_A],
        [BOX_B],
        [corner],
    ]


@pytest.mark.parametrize(
    "name, text, format_name",
    [
        ("labels/a.txt", "2 0.5 0.5 0.2 0.1\n", "YOLO"),
        ("Annotations/a.xml", "<annotation/>", "Pascal"),
    ],
)
def test_unsupported_formats_are_named(name, text, format_name, tmp_path, capsys):
    image_path = save_image(tmp_path / "images/a.jpg")
    path = tmp_path / name
    path.parent.mkdir()
    path.write_text(text)
    for flag in (f"--annotations={path}", f"--annotations={path.parent}", f"--mask=car={path}"):
        assert format_name in get_error_message(run_piit, "--image", image_path, flag)
    assert format_name in get_error_message(
        run_train, "tra", "--data", tmp_path, "--out", tmp_path / "run"
    )
    assert "has no masks" in get_error_message(run_piit, "--image", image_path)
    assert format_name in capsys.readouterr().err


def test_find_class():
    classes = {"car", "carrot", "sky-other-merged", "grass-merged"}
    classes |= {"wall-brick", "wall-other-merged"}
    matches = [find_class(name, classes) for name in ("Car", "sky", "grass")]
    assert matches == ["car", "sky-other-merged", "grass-merged"]
    assert has_class("Sky", classes) and not has_class("car", {"carrot", "car-seat"})
    for name, available, cause in [
        ("cra", classes, "nearest: car"),
        ("car", {"carrot", "car-seat"}, "no class 'car'"),
        ("wall", classes, "wall-brick, wall-other-merged"),
        ("sky", {"car"}, "panoptic JSON"),
    ]:
        with pytest.raises(InputError, match=cause):
            find_class(name, available)


def test_stuff_requires_an_exact_class_name(tmp_path):
    is_thing_by_name = {
        "sea-lion": True,
        "street-sign": True,
        "sea": False,
        "sky-other-merged": False,
    }
    path = write_coco(
        tmp_path / "a.json",
        {"a.png": [(name, make_box_polygon(*BOX_A)) for name in is_thing_by_name]},
        [*is_thing_by_name],
    )
    assert {segment.name: segment.thing for segment in read_first_entry(path)} == is_thing_by_name
    assert {
        segment.name: segment.thing
        for segment in read_class_masks(dict.fromkeys(is_thing_by_name, MASK_A), SIZE)
    } == is_thing_by_name


@pytest.mark.parametrize(
    "label", ["car-2", "Car_02", "car 2", "car2", "car#2", "car.001", "car (2)"]
)
@pytest.mark.parametrize("format_name", ["COCO", "labelme"])
def test_instance_number_is_ignored(format_name, label, tmp_path):
    image_path = save_image(tmp_path / "a.png")
    boxes = {"car-1": BOX_A, label: BOX_B, "carrot-1": (0, 0, 9, 9), "sky-1": (20, 0, 64, 9)}
    if format_name == "COCO":
        shapes = [(name, make_box_polygon(*box)) for name, box in boxes.items()]
        write_coco(tmp_path / "a.json", {"a.png": shapes}, [*boxes])
    else:
        write_labelme(tmp_path / "a.json", [(name, "polygon", None, boxes[name]) for name in boxes])

    index = LabelIndex([image_path], [], [])
    dataset = find_dataset(tmp_path, None, name="car")
    assert "car" in index.classes & dataset.classes & dataset.entries[image_path].classes
    for segments in index.read_segments(image_path, SIZE), dataset.entries[image_path].read(SIZE):
        assert get_boxes(instances(segments, "car")) == [BOX_A, BOX_B]
        assert [segment.name for segment in segments if not segment.thing] == ["sky"]


def test_numbered_class_can_be_selected_by_its_full_name(tmp_path):
    image_path = save_image(tmp_path / "a.png")
    shapes = [("class_1", make_box_polygon(*BOX_A)), ("class_2", make_box_polygon(*BOX_B))]
    write_coco(tmp_path / "a.json", {"a.png": shapes}, ["class_1", "class_2"])
    mask_path = save_image(tmp_path / ".mask.png", Image.fromarray(MASK_B))
    index = LabelIndex([image_path], [], [])
    assert find_class("Class_2", index.classes) == "class_2"
    for segments in (
        index.read_segments(image_path, SIZE, ["class_2"]),
        find_dataset(tmp_path, None, name="class_1").entries[image_path].read(SIZE),
        LabelIndex([image_path], [], [("class_2", str(mask_path))]).read_segments(image_path, SIZE),
    ):
        assert get_boxes(instances(segments, "class_2")) == [BOX_B]


def test_command_translates_requested_numbered_class(tmp_path, capsys):
    shapes = [("class_1", make_box_polygon(*BOX_A)), ("class_2", make_box_polygon(*BOX_B))]
    write_coco(tmp_path / "a.json", {"a.png": shapes}, ["class_1", "class_2"])
    image_path = save_image(tmp_path / "a.png")
    run_piit("--image", image_path, "--thing", "class_2=sheep", "--out", tmp_path / "out")
    assert ": 1 class_2" in capsys.readouterr().out


def test_misspelled_class_is_reported_with_default_models(tmp_path):
    write_coco(tmp_path / "a.json", {"a.png": [("cra", make_box_polygon(*BOX_A))]}, ["cra"])
    assert "nearest: cra" in get_error_message(run_piit, "--image", save_image(tmp_path / "a.png"))


# ---- Matching entries to images


def test_sidecar_json(tiny_runs, tmp_path):
    arguments = [
        "--image",
        save_image(tmp_path / "a.png"),
        f"--stuff=grass={tiny_runs['sra']}",
        "--stages",
    ]
    arguments += ["--out", tmp_path / "out"]
    write_coco(
        tmp_path / "a.json",
        {"a.png": [("grass", make_box_polygon(*BOX_A)), ("grass", make_box_polygon(*BOX_B))]},
        ["grass"],
    )
    run_piit(arguments)
    assert np.array_equal(read_pixels(tmp_path / "out/masks/a.png") > 0, MASK_A | MASK_B)
    write_coco(tmp_path / "a.json", {"b.png": [("grass", make_box_polygon(*BOX_A))]}, ["grass"])
    assert "do not list" in get_error_message(run_piit, arguments)
    write_coco(tmp_path / "a.json", {"a.png": CAR})
    assert "no class 'grass'" in get_error_message(run_piit, arguments)


@pytest.mark.parametrize("sidecar", ["a.json", "_annotations.coco.json"])
def test_mask_adds_to_sidecar_and_overrides_its_own_class(sidecar, tmp_path):
    image_path = save_image(tmp_path / "a.png")
    sky = ("sky-other-merged", make_box_polygon(0, 0, 64, 8))
    write_coco(tmp_path / sidecar, {"a.png": [*CAR, sky]}, ["car", sky[0]])

    def read_boxes(name, mask):
        mask_path = save_image(tmp_path / "mask.png", Image.fromarray(mask))
        index = LabelIndex([image_path], [], [(name, str(mask_path))])
        return sorted((item.name, item.box) for item in index.read_segments(image_path, SIZE))

    labeled_sky = (sky[0], (0, 0, 64, 8))
    assert read_boxes("building", MASK_B) == [("building", BOX_B), ("car", BOX_A), labeled_sky]
    assert read_boxes("car", MASK_B) == [("car", BOX_B), labeled_sky]
    assert read_boxes("car", MASK_A & MASK_B) == [labeled_sky]
    assert read_boxes("sky", MASK_B) == [("car", BOX_A), ("sky", BOX_B)]
    write_coco(tmp_path / sidecar, {"a.png": [("car", [])]})  # boxes only
    assert read_boxes("car", MASK_B) == [("car", BOX_B)]


@pytest.mark.parametrize(
    "listed, existing",
    [
        (["day1/a.png"], "day1/a.png"),
        (["a.png"], "a.png"),
        (["D:\\mine\\day1\\a.png"], "day1/a.png"),
        (["day1/a.png", "day2/b.png"], "day2/b.png"),
    ],
)
def test_image_never_gets_labels_of_same_named_image(listed, existing, tmp_path):
    image_path = save_image(tmp_path / "day2/a.png")
    other = save_image(tmp_path / existing)
    write_coco(tmp_path / "_annotations.coco.json", dict.fromkeys(listed, CAR))
    assert find_boxes([image_path]) == [[]]
    assert find_boxes([image_path, other]) == [[], [BOX_A]]
    assert list(find_dataset(tmp_path, None).entries) == [other]


@pytest.mark.parametrize("listed", ["a.png", "../images/a.png", "C:\\Pictures\\a.png"])
def test_renamed_directory_still_matches(listed, tmp_path):
    path = write_coco(tmp_path / "labels.json", {listed: CAR})
    assert find_boxes([save_image(tmp_path / "renamed/a.png")], path) == [[BOX_A]]


def test_copies_get_labels_of_their_originals(tmp_path):
    path = write_coco(tmp_path / "set/labels.json", {"images/a.png": CAR})
    save_image(tmp_path / "set/images/a.png")
    assert find_boxes([save_image(tmp_path / "copies/a.png")], path) == [[BOX_A]]
    resized = save_image(tmp_path / "set/resized/a.png")
    assert list(find_dataset(path, resized.parent).entries) == [resized]


def test_longest_tail_wins_and_then_top_directory(tmp_path):
    path = write_coco(tmp_path / "labels/a.json", {"a.png": CAR, "x/a.png": OTHER_CAR})
    top, x, y, z = (tmp_path / directory / "a.png" for directory in ("", "x", "y", "z"))
    assert find_boxes([top, x, y], path) == [[BOX_A], [BOX_B], []]
    with pytest.raises(InputError, match="a tie"):
        find_boxes([y, z], path)


def test_exact_name_wins_over_tail_of_longer_name(tmp_path):
    path = write_coco(tmp_path / "labels/a.json", {"x/a.png": OTHER_CAR, "a.png": CAR})
    assert find_boxes([tmp_path / "y/a.png"], path) == [[BOX_A]]


def test_many_images_with_one_name_get_their_own_labels(tmp_path):
    boxes = [(0, 0, 2 + width, 9) for width in range(50)]
    cars = {f"old/{box[2]}/frame.jpg": [("car", make_box_polygon(*box))] for box in boxes}
    image_paths = [tmp_path / f"{box[2]}/frame.jpg" for box in boxes]
    path = write_coco(tmp_path / "labels.json", cars)
    assert find_boxes(image_paths, path) == [[box] for box in boxes]


# ---- Datasets and exports


def test_instances_and_panoptic_agree_without_duplicates(synthetic_root):
    image_path = synthetic_root / "val2017/0001.png"
    files = [
        synthetic_root / f"annotations/{task}_val2017.json" for task in ("instances", "panoptic")
    ]
    indices = [
        LabelIndex([image_path], annotations, []) for annotations in (files[:1], files[1:], files)
    ]
    cars = [instances(index.read_segments(image_path, (96, 96)), "car") for index in indices]
    assert cars[0] and get_boxes(cars[0]) == get_boxes(cars[1]) == get_boxes(cars[2])
    assert indices[2].files >= {*files, synthetic_root / "annotations/panoptic_val2017/0001.png"}


@pytest.mark.parametrize(
    "labels, directory",
    [
        ("train/_annotations.coco.json", "train"),
        ("annotations/instances_default.json", "images/default"),
        ("result.json", "images"),
    ],
    ids=["Roboflow", "CVAT", "Label Studio"],
)
def test_export_root_is_found(labels, directory, tmp_path):
    write_coco(tmp_path / labels, {"a.jpg": CAR}, ["car"])
    write_coco(tmp_path / "valid/_annotations.coco.json", {"b.jpg": []})
    image_path = save_image(tmp_path / directory / "a.jpg")
    dataset = find_dataset(tmp_path, None)
    assert dataset.labels == tmp_path / labels and dataset.selected_values == ""
    assert dataset.entries[image_path].files == (tmp_path / labels,)
    assert find_boxes_with_flags(dataset) == {image_path: [BOX_A]}
    assert find_boxes([image_path]) == [[] if labels == "result.json" else [BOX_A]]


def find_boxes_with_flags(dataset):
    """Return the car boxes of each image, as read by the command that train.py prints."""
    cars = {}
    for image_path, entry in dataset.entries.items():
        args = piit.parse_arguments(["--image", str(image_path), *dataset.flags])
        segments = LabelIndex(find_images(args.image), args.annotations, args.mask).read_segments(
            image_path, SIZE
        )
        assert get_boxes(segments) == get_boxes(entry.read(SIZE))
        cars[image_path] = get_boxes(instances(segments, "car"))
    return cars


def write_format(format_name, root):
    """Write labels for x/a.png and y/a.png in `root`. Return the values of --data and --mask."""
    if format_name == "COCO":
        return write_coco(root / "labels.json", {"x/a.png": CAR, "y/a.png": OTHER_CAR}), ()
    panoptic = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "car"}]}
    for name, box in (("x/a.png", BOX_A), ("y/a.png", BOX_B)):
        mask = np.uint8(26 * make_box_mask(SIZE, box))
        if format_name == "labelme":
            write_labelme((root / name).with_suffix(".json"), [("car", "polygon", None, box)])
            continue
        save_image(root.parent / "maps" / name, Image.fromarray(mask))
        panoptic["images"].append({"id": name, "file_name": name})
        car = {"id": 26, "category_id": 1}
        panoptic["annotations"].append(
            {"image_id": name, "file_name": name, "segments_info": [car]}
        )
    if format_name == "panoptic":
        (root.parent / "maps.json").write_text(json.dumps(panoptic))
        return root.parent / "maps.json", ()
    return root, (("car", f"{root.parent / 'maps'}:26"),) if format_name == "masks" else ()


@pytest.mark.parametrize("images", ["set", "elsewhere", "set/resized"])
@pytest.mark.parametrize("format_name", ["COCO", "panoptic", "labelme", "masks"])
def test_dataset_flags_give_piit_the_same_labels(format_name, images, tmp_path, monkeypatch):
    for directory in {"set", images}:
        save_image(tmp_path / directory / "x/a.png")
        save_image(tmp_path / directory / "y/a.png")
    monkeypatch.chdir(tmp_path)
    data, masks = write_format(format_name, Path("set"))
    dataset = find_dataset(data, Path(images), masks)
    directory = tmp_path.resolve() / images
    assert find_boxes_with_flags(dataset) == {
        directory / "x/a.png": [BOX_A],
        directory / "y/a.png": [BOX_B],
    }
    assert dataset.selected_values == ("26" if masks else "")


def test_each_cvat_subset_uses_its_own_json(tmp_path):
    image_paths = [
        save_image(tmp_path / f"images/{subset}/a.png") for subset in ("Train", "my_test")
    ]
    train = write_coco(tmp_path / "annotations/instances_Train.json", {"a.png": CAR})
    test = write_coco(tmp_path / "annotations/instances_my_test.json", {"a.png": OTHER_CAR})
    assert find_boxes(image_paths) == find_boxes(image_paths, train, test) == [[BOX_A], [BOX_B]]
    assert find_boxes(image_paths[1:], train) == [[]]
    assert list(find_dataset(tmp_path, None).entries) == image_paths[:1]


def test_json_with_separate_image_directory(synthetic_root, tmp_path):
    shutil.copy(synthetic_root / "annotations/instances_train2017.json", tmp_path / "mine.json")
    assert len(find_dataset(tmp_path / "mine.json", synthetic_root / "train2017").entries) == 24
    panoptic = synthetic_root / "annotations/panoptic_day.json"
    assert set(find_dataset(panoptic, None).entries) == set((synthetic_root / "day").iterdir())

    shutil.copytree(synthetic_root / "annotations/panoptic_day", tmp_path / "panoptic_day")
    shutil.copytree(synthetic_root / "day", tmp_path, dirs_exist_ok=True)
    colocated = find_dataset(shutil.copy(panoptic, tmp_path / "panoptic_day.json"), None)
    assert set(colocated.entries) == set(tmp_path.glob("*.png"))


@pytest.mark.parametrize("quality", ["gtFine", "gtCoarse"])
def test_cityscapes(quality, tmp_path):
    ids = np.where(make_box_mask(SIZE, (0, 0, 64, 8)), 23, 7).astype(np.uint16)
    ids[MASK_A] = 26000
    ids[MASK_B] = 26005
    ids[44:, :9] = 26
    image_path = save_image(tmp_path / "leftImg8bit/train/x/x_1_leftImg8bit.png")
    png = save_image(
        tmp_path / f"{quality}/train/x/x_1_{quality}_instanceIds.png", Image.fromarray(ids)
    )
    for annotations in (png, tmp_path / quality, shutil.copy(png, tmp_path / "renamed.png")):
        segments = LabelIndex([image_path], [annotations], []).read_segments(image_path, SIZE)
        assert get_boxes(instances(segments, "car")) == [BOX_A, BOX_B]
        assert {segment.name for segment in segments if not segment.thing} == {"sky", "road"}
    assert find_boxes_with_flags(find_dataset(tmp_path, None)) == {image_path: [BOX_A, BOX_B]}
    copy = save_image(tmp_path / "small" / image_path.name)
    assert find_boxes_with_flags(find_dataset(tmp_path, copy.parent)) == {copy: [BOX_A, BOX_B]}


def test_cityscapes_fine_labels_override_coarse_labels(tmp_path):
    image_paths = [save_image(tmp_path / f"leftImg8bit/{name}_leftImg8bit.png") for name in "xy"]
    masks = {
        "gtFine/x_gtFine": MASK_A,
        "gtCoarse/x_gtCoarse": MASK_B,
        "gtCoarse/y_gtCoarse": MASK_B,
    }
    for name, mask in masks.items():
        save_image(tmp_path / f"{name}_instanceIds.png", Image.fromarray(np.uint16(26000 * mask)))
    assert find_boxes(image_paths, tmp_path) == [[BOX_A], [BOX_B]]


@pytest.mark.parametrize(
    "name, road, car",
    [
        ("kitti.png", 7 * 256, 26 * 256 + 1),
        ("x_gtFine_labelTrainIds.png", 0, 13),
        ("x_gtFine_labelIds.png", 7, 26),
        ("x_gtFine_instanceTrainIds.png", 0, 13001),
    ],
)
def test_other_id_maps_are_not_read_as_cityscapes(name, road, car, tmp_path):
    png = save_image(
        tmp_path / name, Image.fromarray(np.where(MASK_A, car, road).astype(np.uint16))
    )
    with pytest.raises(InputError, match="not a Cityscapes instanceIds PNG.*--mask"):
        find_boxes([tmp_path / "a.png"], png)


def test_cityscapes_panoptic_json(tmp_path):
    image_path = save_image(tmp_path / "leftImg8bit/val/x/x_1_leftImg8bit.png")
    png = tmp_path / "gtFine/cityscapes_panoptic_val/x_1_gtFine_panoptic.png"
    save_image(png, Image.fromarray(np.uint8(MASK_A[..., None] * [26001 % 256, 26001 // 256, 0])))
    car = {"id": 26001, "category_id": 26, "iscrowd": 0}
    labels = {
        "images": [{"id": "x_1", "file_name": "x_1_gtFine_leftImg8bit.png"}],
        "annotations": [{"image_id": "x_1", "file_name": png.name, "segments_info": [car]}],
        "categories": [{"id": 26, "name": "car", "isthing": 1}],
    }
    path = png.parent.with_suffix(".json")
    path.write_text(json.dumps(labels))
    assert find_boxes([image_path], path) == [[BOX_A]]
    assert list(find_dataset(path, None).entries) == [image_path]

    save_image(png, Image.new("RGB", SIZE, "red"))
    with pytest.raises(InputError, match="none of the IDs"):
        find_boxes([image_path], path)


@needs_shared
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_original_coco_matches_pycocotools():
    path, _, entries, *_ = find_dataset(SHARED_DATA / "originals/coco-instances", None)
    reference = COCO(path)
    assert len(entries) == 8
    for image_path, entry in entries.items():
        size = open_image(image_path).size
        annotations = reference.imgToAnns[int(image_path.stem)]
        for segment, annotation in zip(entry.read(size), annotations, strict=True):
            assert np.array_equal(render_mask([segment], size), reference.annToMask(annotation))
            assert segment.name == reference.cats[annotation["category_id"]]["name"]
            assert segment.frozen == annotation["iscrowd"]


@needs_shared
def test_original_panoptic_and_cityscapes():
    path, _, entries, *_ = find_dataset(SHARED_DATA / "originals/coco-panoptic", None)
    annotations = json.loads(path.read_text())["annotations"]
    for (image_path, entry), annotation in zip(sorted(entries.items()), annotations, strict=True):
        areas = [segment.area for segment in entry.read(open_image(image_path).size)]
        assert areas == [segment["area"] for segment in annotation["segments_info"]]

    root = SHARED_DATA / "originals/cityscapes"
    size = (2048, 1024)
    (image_path,) = find_images(root)
    classes = next(root.rglob("*labelIds.png"))
    segments = LabelIndex([image_path], [root / "gtFine"], []).read_segments(image_path, size)
    for name, label in (("car", 26), ("sky", 23), ("road", 7)):
        class_segments = [segment for segment in segments if segment.name == name]
        assert np.array_equal(render_mask(class_segments, size), read_pixels(classes) == label)
    for png in (root / "gtFine").rglob("*.png"):
        for name in ("car", "sky"):
            with pytest.raises(InputError, match="class map"):
                LabelIndex([image_path], [], [(name, str(png))]).read_segments(image_path, size)
