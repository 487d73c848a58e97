"""The synthetic dataset."""

import json
from collections import Counter

import numpy as np
import pytest
from conftest import ROOT, read_pixels

import scenes


def count_scenes(root, split):
    """Return the number of scenes of `split` by class of thing and presence of a road."""
    content = json.loads((root / f"annotations/panoptic_{split}.json").read_text())
    class_names = {category["id"]: category["name"] for category in content["categories"]}
    counts = Counter()
    for annotation in content["annotations"]:
        names = {class_names[segment["category_id"]] for segment in annotation["segments_info"]}
        (thing,) = names & {"car", "sheep"}
        counts[thing, "road" in names] += 1
    return counts


def test_background_is_independent_of_class(tmp_path):
    scenes.write_dataset(tmp_path, 8, size=(32, 32))
    expected = {(thing, road): 2 for thing in ("car", "sheep") for road in (True, False)}
    assert count_scenes(tmp_path, "train2017") == expected
    assert count_scenes(tmp_path, "val2017") == {("car", True): 6}


def test_confounded_flag_puts_only_cars_on_roads(tmp_path):
    scenes.main(["--confounded", "--count", "4", "--out", str(tmp_path)])
    assert count_scenes(tmp_path, "train2017") == {("car", True): 2, ("sheep", False): 2}


def test_default_road_depends_on_class():
    assert "road" in scenes.draw([0], "car", "day", (32, 32)).names
    assert "road" not in scenes.draw([0], "sheep", "day", (32, 32)).names


def test_example_image_is_reproduced():
    image, _, _ = scenes.draw([5, 1], "car", "day", (640, 480))
    assert np.array_equal(image, read_pixels(ROOT / "examples/street.png"))


def test_non_empty_output_directory_is_rejected(tmp_path, capsys):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(SystemExit):
        scenes.main(["--out", str(tmp_path)])
    assert "not empty" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
