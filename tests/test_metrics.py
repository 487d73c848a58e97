"""metrics.csv and the previews, checked with generators whose errors are known."""

import csv
import shutil
from types import SimpleNamespace

import pytest
import torch
from conftest import CPU, are_equal, read_run_checkpoint, run_train

import sra
from data import Photos
from extensions.settings import PRESETS
from training import metrics

TRA_METRICS = ["background_l1", "mask_iou", "cycle_l1", "identity_l1"]
SRA_METRICS = ["image_l1", "content_l1", "style_l1", "style_diversity"]


def read_metrics(run_directory):
    rows = csv.DictReader((run_directory / "metrics.csv").read_text().splitlines())
    return [{name: float(cell) for name, cell in row.items()} for row in rows]


def make_training_data(kind, batch_i, batch_r):
    return SimpleNamespace(
        i=SimpleNamespace(name="car", cfg=PRESETS[kind]["demo"]),
        r=SimpleNamespace(name="sheep"),
        get_batch=lambda *arguments, **options: {"i": batch_i, "r": batch_r},
    )


@pytest.fixture
def preview_rows(monkeypatch):
    """The batch of each row of the next preview, by label."""
    rows = {}
    draw_labeled_rows = metrics.draw_labeled_rows

    def record_rows(labeled_rows):
        rows.update(labeled_rows)
        return draw_labeled_rows(labeled_rows)

    monkeypatch.setattr(metrics, "draw_labeled_rows", record_rows)
    return rows


def test_tra_metrics_and_preview_match_known_errors(tmp_path, preview_rows):
    masks = -torch.ones(1, 2, 8, 8)
    masks[0, 0, :, :2] = 1  # one instance in columns 0 and 1, and one padding slot
    batch = Photos(torch.zeros(1, 3, 8, 8), masks, torch.tensor([[True, False]]))

    def generate_r(x, a, present):
        """Shift the mask by one column. Add 0.5 inside the new mask, and 0.1 elsewhere."""
        b = a.roll(1, 3)
        return x + torch.where(b[:, :1] > 0, 0.5, 0.1), b

    G = {"r": generate_r, "i": lambda x, a, present: (x - 0.04, a)}
    training_data = make_training_data("tra", batch, batch._replace(x=batch.x + 0.3))
    metrics.save_evaluation(tmp_path, 7, G, training_data, CPU)

    shift_error = 2 * 2 / 8  # two of eight columns differ by 2
    expected = {
        "step": 7,
        "background_l1_r": 0.1,
        "mask_iou_r": 1 / 3,
        "cycle_l1_r": (3 * (0.2 - 0.04) + shift_error) / 4,  # generate_r adds 0.2 on average
        "identity_l1_r": 3 * 0.04 / 4,
        "background_l1_i": 0.04,
        "mask_iou_i": 1,
        "cycle_l1_i": (3 * (0.2 - 0.04) + shift_error) / 4,
        "identity_l1_i": (3 * 0.2 + shift_error) / 4,
    }
    assert read_metrics(tmp_path) == [pytest.approx(expected, abs=1e-6)]
    assert preview_rows["input: sheep"].x.mean() == pytest.approx(0.3)
    assert preview_rows["translation: car to sheep"].x.mean() == pytest.approx(0.2)
    assert preview_rows["cycle: car to sheep to car"].mean() == pytest.approx(0.16)
    assert preview_rows["identity: car to car"].mean() == pytest.approx(-0.04)


def make_autoencoder(style_gain, offset):
    """Its content code is the image, its style code is 0, and its decoder adds a constant."""
    return SimpleNamespace(
        content=lambda x: x,
        style=lambda x: torch.zeros(len(x), 8),
        decode=lambda c, s: c + style_gain * s[:, :1, None, None] + offset,
    )


def test_sra_metrics_and_preview_match_known_errors(tmp_path, preview_rows):
    x = torch.zeros(2, 3, 8, 8)
    G = {"i": make_autoencoder(0, 0.25), "r": make_autoencoder(0.1, 0)}
    metrics.save_evaluation(tmp_path, 1, G, make_training_data("sra", x, x), CPU)

    styles = torch.cat([sra.random_style(seed) for seed in range(3)])
    first, second, third = (0.1 * styles[:, 0]).tolist()
    expected = {
        "step": 1,
        "image_l1_r": 0.25,
        "content_l1_r": (abs(first) + abs(second) + abs(third)) / 3,
        "style_l1_r": styles.abs().mean().item(),
        "style_diversity_r": (abs(first - second) + abs(first - third) + abs(second - third)) / 3,
        "image_l1_i": 0,
        "content_l1_i": 0.25,
        "style_l1_i": styles.abs().mean().item(),
        "style_diversity_i": 0,
    }
    assert read_metrics(tmp_path) == [pytest.approx(expected, abs=1e-6)]
    assert preview_rows["reconstruction: car to car"].mean() == pytest.approx(0.25)
    assert preview_rows["translation: car to sheep, style 2"].mean() == pytest.approx(second)


@pytest.mark.parametrize(
    "name, metric_names, domains",
    [
        ("tra", TRA_METRICS, "ri"),
        ("standard", TRA_METRICS, "ri"),
        ("redraw", TRA_METRICS[:2], "r"),
        ("sra", SRA_METRICS, "ri"),
    ],
)
def test_each_preset_writes_its_metrics(name, metric_names, domains, tiny_runs):
    (row,) = read_metrics(tiny_runs[name])
    assert row.pop("step") == 2
    assert row.keys() == {f"{metric}_{domain}" for metric in metric_names for domain in domains}
    assert all(0 <= value < 10 for value in row.values())


def test_metrics_include_losses_of_weight_zero(train_commands, tmp_path):
    weights = ["--lambda-cycle", 0, "--lambda-identity", 0, "--lambda-context", 0]
    run_train(train_commands["tra"], weights, "--steps", 1, "--out", tmp_path)
    (row,) = read_metrics(tmp_path)
    assert min(row["cycle_l1_r"], row["identity_l1_r"], row["background_l1_r"]) > 0


@pytest.mark.parametrize("name", ["tra", "sra", "redraw"])
def test_evaluation_does_not_change_training(name, train_commands, tmp_path, monkeypatch):
    command = [*train_commands[name], "--steps", 2, "--snapshot-every", 1]
    run_train(command, "--out", tmp_path / "evaluated")
    monkeypatch.setattr(metrics, "save_evaluation", lambda *arguments: None)
    run_train(command, "--out", tmp_path / "unevaluated")
    assert are_equal(*map(read_run_checkpoint, tmp_path.iterdir()))


def test_resumed_run_has_the_metrics_of_an_uninterrupted_run(train_commands, tiny_runs, tmp_path):
    shutil.copytree(tiny_runs["tra"], tmp_path / "resumed")
    for name in ("resumed", "uninterrupted"):
        flags = ["--steps", 3, "--snapshot-every", 2, "--out", tmp_path / name]
        run_train(train_commands["tra"], flags)
    rows = read_metrics(tmp_path / "resumed")
    assert [row["step"] for row in rows] == [2, 3]
    assert rows == read_metrics(tmp_path / "uninterrupted")
