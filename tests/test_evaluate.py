"""The metrics of tools/evaluate.py, on inputs with known values. DETR is mocked."""

import sys
from types import SimpleNamespace

import evaluate
import pytest
import torch
from conftest import make_box_polygon, make_noise_image, write_coco
from evaluate import compute_iou, correlate_detail, count_context_changes

import piit
from data import Segment, build_union_mask, get_full_box
from readers.images import to_image, to_tensor


def test_compute_iou():
    assert compute_iou((0, 0, 10, 10), (5, 0, 15, 10)) == pytest.approx(1 / 3)
    assert compute_iou((0, 0, 10, 10), (2, 2, 4, 7)) == pytest.approx(0.1)
    assert compute_iou((0, 0, 10, 10), (50, 50, 60, 60)) == 0


def test_context_counts_only_changes_far_from_sources():
    x = torch.zeros(3, 60, 80, dtype=torch.uint8)
    cars = Segment.of("car", torch.ones(6, 10, dtype=torch.bool), 30, 30)
    y = x.clone()
    y[1, [30, 30, 59], [21, 20, 79]] = 1
    assert count_context_changes(x, y, cars) == 2


def test_detail_correlation_is_one_after_offset_and_zero_for_unrelated_image():
    x = to_tensor(make_noise_image(60, 60)) // 2
    unrelated = to_tensor(make_noise_image(60, 60, seed=1))
    region = torch.ones(60, 60, dtype=torch.bool)
    assert correlate_detail(x, x + 50, region) == [pytest.approx(1, abs=1e-4)]
    assert correlate_detail(x, unrelated, region) == [pytest.approx(0, abs=0.1)]
    assert correlate_detail(x * 0, x, region) == []


def return_input(model, x, sources):
    return x, sources


def paste_fixed_noise(model, x, sources):
    noise = to_tensor(make_noise_image(64, 48, seed=1))
    return torch.where(build_union_mask(sources, get_full_box(x)), noise, x), sources


@pytest.mark.parametrize("translate, expected", [(return_input, 1), (paste_fixed_noise, 0)])
def test_relighting_score_is_one_for_input_and_zero_for_constant(translate, expected, monkeypatch):
    monkeypatch.setattr(evaluate, "replace_instances", translate)
    (car,) = Segment.of("car", torch.ones(20, 30, dtype=torch.bool), 10, 10)
    scores = dict(evaluate.score_relighting(None, to_tensor(make_noise_image(64, 48)), car))
    assert list(scores.values()) == pytest.approx(4 * [expected], abs=0.01)


def test_score_video_counts_flips(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate, "replace_instances", return_input)
    mask = torch.zeros(3, 48, 64, dtype=torch.uint8)
    mask[:, 20:30, 10:50] = 255
    mask[:, 10:20, 10:25] = 255
    for directory in ("frames", "masks"):
        (tmp_path / directory).mkdir()
        for index, frame in enumerate([mask, mask, mask.flip(2), mask]):
            to_image(frame).save(tmp_path / directory / f"{index}.png")
    metrics = evaluate.score_video(SimpleNamespace(source="car"), tmp_path)
    assert metrics["clip: flips"] == 2 and metrics["clip: largest difference"] > 50


# ---- The command


@pytest.fixture
def run_evaluate(tmp_path):
    """Evaluate an image with a large car, a small sheep and a sky, beside an unlabeled image."""
    (tmp_path / "images").mkdir()
    x = to_tensor(make_noise_image(64, 48)) // 8 + 170
    for name in ("a.png", "b.png"):
        to_image(x).save(tmp_path / "images" / name)
    boxes = {"car": (0, 22, 44, 48), "sheep": (46, 26, 64, 46), "sky": (0, 0, 64, 20)}
    shapes = [(name, make_box_polygon(*box)) for name, box in boxes.items()]
    labels = write_coco(tmp_path / "labels.json", {"a.png": shapes}, list(boxes))
    argv = ["--images", str(tmp_path / "images"), "--annotations", str(labels)]
    return lambda flags: evaluate.compute_metrics(evaluate.parse_arguments(argv + flags.split()))


def test_detection_rates_use_model_classes_and_iou_threshold(run_evaluate, monkeypatch):
    detections = [
        SimpleNamespace(name="sheep", box=[0, 22, 14, 48]),  # IoU 0.32 with the car
        SimpleNamespace(name="car", box=[0, 22, 12, 48]),  # IoU 0.27
        SimpleNamespace(name="sheep", box=[46, 26, 64, 46]),
    ]
    detector = SimpleNamespace(detect=lambda *args, **kwargs: detections)
    monkeypatch.setitem(sys.modules, "detect", detector)
    assert run_evaluate("--thing sheep") == {
        "large car seen as car": "0 of 1",
        "large car seen as sheep": "1 of 1",
        "context: pixels changed": 0,
    }
    reverse_metrics = run_evaluate("--thing instagan --paper --reverse")
    assert reverse_metrics["small sheep seen as car"] == "0 of 1"
    assert reverse_metrics["small sheep seen as sheep"] == "1 of 1"


def test_sky_metrics_count_style_fit_and_changes_in_things(run_evaluate, monkeypatch):
    def fill_with_orange(image, *args):
        orange = image.copy()
        orange.paste((250, 150, 50), (0, 0, 64, 48))
        return SimpleNamespace(things=image, styles=[orange, image])

    monkeypatch.setattr(piit, "translate", fill_with_orange)
    metrics = run_evaluate("--stuff sky=sunset --styles 2")
    assert metrics["fit sunset"] == "1 of 2"
    assert metrics["values changed in things"] == 3 * (43 * 25 + 17 * 18)  # without the boundaries
