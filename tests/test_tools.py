"""The tools that draw figures, compare runs, and ablate losses."""

import shutil
from dataclasses import dataclass, replace

import ablate
import compare
import numpy as np
import pictures
import pytest
from conftest import ROOT, build_argv, get_error_message, read_pixels, run_piit, run_train
from PIL import ImageColor

import train
from extensions.settings import PRESETS, TRASettings
from readers.errors import InputError
from training.logger import COLORS

# ---- pictures.py


def test_demo_sheet_shows_every_figure(synthetic_root, tiny_runs, tmp_path):
    assert "has no figures" in get_error_message(pictures.main, ["sheet", str(tmp_path)])
    flags = ["--image", synthetic_root / "val2017", "--stuff", f"all={tiny_runs['sra']}"]
    for seed in (0, 1):  # a second demo replaces the sheet
        run_piit(flags, "--seed", seed, "--out", tmp_path)
        pictures.main(["sheet", str(tmp_path)])
        # piit.py's own contact sheet has the same figures, as a JPEG.
        expected = read_pixels(tmp_path / "sheet.jpg").astype(float)
        assert np.abs(read_pixels(tmp_path / "sheet.png") - expected).mean() < 2


def test_docs_figures_and_example_are_reproducible(tiny_runs, tmp_path, monkeypatch):
    for name in ("docs", "examples"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(pictures, "PROJECT_ROOT", tmp_path)
    pictures.main(build_argv("docs", tiny_runs["tra"], "--confounded", tiny_runs["tra"]))

    for name in ("street", "walk", "rounds", "green-road"):
        path = f"docs/{name}.jpg"
        assert read_pixels(tmp_path / path).shape == read_pixels(ROOT / path).shape
    image_path, labels_path = "examples/street.png", "examples/street.json"
    assert np.array_equal(read_pixels(tmp_path / image_path), read_pixels(ROOT / image_path))
    assert (tmp_path / labels_path).read_text() == (ROOT / labels_path).read_text()


# ---- compare.py


def parse_table(text):
    return {name: cells for name, *cells in map(str.split, text.splitlines())}


def test_compare_shows_differences_at_common_step(train_commands, tiny_runs, tmp_path, capsys):
    edited = tmp_path / "edited"
    flags = ["--lambda-cycle", 0, "--steps", 3, "--snapshot-every", 2]
    run_train(train_commands["tra"], flags, "--out", edited)
    capsys.readouterr()
    compare.main(build_argv(tiny_runs["tra"], edited, "--out", tmp_path))

    table = parse_table(capsys.readouterr().out)
    assert table["step"] == ["2", "tra", "edited"]
    assert table["lambda_cycle"] == ["10.0", "0.0"] and "lambda_context" not in table
    pixels = read_pixels(tmp_path / "compare.png")
    for index, run in enumerate([tiny_runs["tra"], edited]):
        metrics = np.genfromtxt(run / "metrics.csv", delimiter=",", names=True, ndmin=1)
        assert table["cycle_l1_r"][index] == f"{metrics['cycle_l1_r'][0]:.3f}"
        translations = read_pixels(run / "previews/0000002.jpg")[260:390, 130:500]
        assert translations[60].tobytes() in pixels.tobytes()
    assert (pixels[-200:] == ImageColor.getrgb(COLORS[1])).all(2).any()  # the second run's curves


def test_compare_accepts_different_modes_and_no_metrics(tiny_runs, tmp_path, capsys):
    old_run = shutil.copytree(tiny_runs["standard"], tmp_path / "old")
    (old_run / "metrics.csv").unlink()
    compare.main(build_argv(tiny_runs["redraw"], old_run, tiny_runs["sra"], "--out", tmp_path))
    table = parse_table(capsys.readouterr().out)
    assert table["mode"][0] == "redraw"
    assert [cell == "-" for cell in table["mask_iou_r"]] == [False, True, True]


def test_compare_requires_a_common_step(tiny_runs, tmp_path):
    message = get_error_message(compare.main, build_argv(tiny_runs["tra"], tmp_path))
    assert f"{tiny_runs['tra']} has [2]" in message and f"{tmp_path} has none" in message


# ---- ablate.py


@pytest.mark.parametrize(
    "kind, losses",
    [("tra", "adversarial cycle identity context"), ("sra", "adversarial image content style")],
)
def test_ablation_zeroes_each_loss_once(kind, losses, tmp_path):
    baseline, *ablations = ablate.plan_runs(kind, tmp_path, 3, 10).values()
    baseline_args = vars(train.parse_arguments(baseline))
    assert (baseline_args["seed"], baseline_args["steps"]) == (3, 10)
    for loss, arguments in zip(losses.split(), ablations, strict=True):
        assert vars(train.parse_arguments(arguments)) == baseline_args | {f"lambda_{loss}": 0}


def test_ablation_finds_a_new_loss_and_retrains_the_baseline(tmp_path, monkeypatch):
    @dataclass(frozen=True)
    class EditedSettings(TRASettings):
        lambda_total_variation: float = 1.0

    old_plan = ablate.plan_runs("tra", tmp_path, 0, 10)
    assert old_plan.keys() == ablate.plan_runs("tra", tmp_path, 0, 20).keys()
    assert old_plan.keys().isdisjoint(ablate.plan_runs("tra", tmp_path, 1, 10))
    monkeypatch.setitem(PRESETS["tra"], "demo", EditedSettings(**vars(PRESETS["tra"]["demo"])))
    plan = ablate.plan_runs("tra", tmp_path, 0, 10)
    assert list(plan.values())[-1][-2:] == ["--lambda-total-variation", "0"]
    assert plan.keys().isdisjoint(old_plan)


def test_ablation_trains_resumes_and_draws(tmp_path, monkeypatch, capsys):
    # With one loss to ablate, the test starts only two processes per call.
    weights = dict.fromkeys(["lambda_adversarial", "lambda_image", "lambda_content"], 0)
    monkeypatch.setitem(PRESETS["sra"], "demo", replace(PRESETS["sra"]["demo"], **weights))
    ablate.main(build_argv("sra", "--steps", 1, "--out", tmp_path))
    first_figure = read_pixels(tmp_path / "ablation.png")
    capsys.readouterr()
    ablate.main(build_argv("sra", "--steps", 2, "--out", tmp_path))

    output = capsys.readouterr().out
    assert "no-style: step 2/2" in output and "step 1/2" not in output
    assert parse_table(output)["lambda_style"] == ["4.0", "0.0"]
    assert not np.array_equal(read_pixels(tmp_path / "ablation.png"), first_figure)


def test_ablation_reports_a_failed_run(tmp_path):
    with pytest.raises(InputError, match="exited with status 1"):
        ablate.train_run(tmp_path, ["sra", "--lr", "-1"])
