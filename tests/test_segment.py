"""tools/segment.py and tools/detect.py, with mocks for the pretrained networks."""

import json
from unittest.mock import MagicMock

import detect
import numpy as np
import segment
import torch
from conftest import get_error_message, make_noise_image, read_pixels, run_piit

BLUE = 125, 160, 210


def test_detect_returns_only_the_80_classes_of_coco(monkeypatch):
    pretrained = MagicMock()  # both DETR and its processor
    pretrained.config.id2label = {index: f"class {index}" for index in range(91)}
    pretrained.return_value = {}
    labels = torch.tensor([0, 3, 12, 68, 90])  # N/A, car, street sign, window, toothbrush
    result = {"labels": labels, "scores": torch.ones(5), "boxes": torch.zeros(5, 4)}
    pretrained.post_process_object_detection.return_value = [result]
    monkeypatch.setattr(detect, "load_pretrained", lambda *_: pretrained)

    detections = detect.detect(make_noise_image(8, 8), 0.5, resize=False)
    assert [detection.name for detection in detections] == ["class 3", "class 90"]
    assert len(detect.get_classes()) == 80


def test_sky_prompts_select_only_confident_open_sky():
    logits = torch.full((1, 16, 16), -8.0)
    x = torch.tensor(BLUE).float()[:, None, None].expand(3, 64, 64)
    grass = torch.tensor([90.0, 160, 60])[:, None, None].expand(3, 64, 64)
    no_things = torch.zeros(1, 16, 16)
    logits[0, 10, 10] = 9  # an isolated artifact token
    assert segment.select_sky_prompts(logits, x, no_things) == []

    logits[0, :4] = 5
    prompts = segment.select_sky_prompts(logits, x, no_things)
    assert 3 <= len(prompts) <= 5 and all(prompt.y < 0.25 for prompt in prompts)
    assert segment.select_sky_prompts(logits, grass, no_things) == []
    assert segment.select_sky_prompts(logits, x, 1 - no_things) == []


def test_merge_sky_masks_excludes_building_between_sky_components():
    left, right, full_image = torch.full((3, 40, 60), -5.0)
    left[:20, :20] = right[:20, 40:] = full_image[:] = 5
    patch_logits = 2 * left.maximum(right)[None]
    sky = segment.merge_sky_masks(torch.stack([full_image, left, right]), patch_logits)
    assert torch.equal(sky > 0, (left > 0) | (right > 0))


def test_labels_are_read_by_piit_and_never_overwritten(tmp_path, monkeypatch):
    sky, car = torch.full((2, 48, 64), -5.0)
    sky[:20] = car[30:40, 10:30] = 5
    predictions = [segment.Prediction("car", True, car), segment.Prediction("sky", False, sky)]
    monkeypatch.setattr(segment, "get_classes", lambda: {3: "car"})
    monkeypatch.setattr(segment, "segment_image", lambda *_: predictions)
    image_path = tmp_path / "a.png"
    make_noise_image(64, 48).save(image_path)

    segment.main([str(image_path)])
    labels = json.loads((tmp_path / "a.json").read_text())
    boxes = [annotation["bbox"] for annotation in labels["annotations"]]
    assert boxes == [[10, 30, 20, 10], [0, 0, 64, 20]]
    assert [category["isthing"] for category in labels["categories"]] == [1, 0]
    run_piit("--image", image_path, "--stuff", "car=storm", "--stages", "--out", tmp_path / "out")
    assert np.array_equal(read_pixels(tmp_path / "out/masks/a.png") > 0, car > 0)
    assert "never overwritten" in get_error_message(segment.main, [str(image_path)])
