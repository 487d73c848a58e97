"""Runs of formats 1 to 3 load, resume and generate as they did in the version that wrote them.

The record.py in each directory format-N describes its archive.
"""

import json
import shutil
import tarfile
from dataclasses import asdict

import numpy as np
import pytest
import torch
from conftest import CPU, ROOT, are_equal, read_pixels, read_run_checkpoint, run_piit, run_train

import piit
import tra
from data import Photos, get_size, instances, squash, to_uint8
from readers.images import open_image, to_tensor
from readers.matching import LabelIndex
from runtime.checkpoints import FORMAT_VERSION, read_checkpoint
from runtime.config import load_saved_config
from train import Trainer
from training.datasets import TrainingData

VERSIONS = 1, 2, 3
COMMANDS = {
    (version, name): command
    for version in VERSIONS
    for name, command in json.loads(
        (ROOT / f"tests/format-{version}/commands.json").read_text()
    ).items()
}
for_each_run = pytest.mark.parametrize("version, name", COMMANDS)

# Old name: new name, and a value that is not the default.
RENAMED_SETTINGS = {
    "average": ("ema_decay", 0.5),
    "smooth": ("resize_conv", True),
    "frame": ("crop_aspect", 1.75),
    "border": ("crop_margin", 0.25),
    "smallest": ("min_area", 77),
    "drawings": ("keep_drawings", False),
}
REMOVED_SETTINGS = {"closeup", "erase", "both_typical", "save_every"}
EXPECTED_MODES = {
    (1, "tra-standard"): "redraw",
    (2, "tra-small"): "crops",
    (2, "tra-standard"): "redraw",
    (3, "tra-small"): "two-pass",
    (3, "tra-standard"): "two-pass",
    (3, "tra-redraw"): "redraw",
}


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    """The root of each extracted archive, by format version."""
    roots = {version: tmp_path_factory.mktemp("archive") for version in VERSIONS}
    for version, root in roots.items():
        with tarfile.open(ROOT / f"tests/format-{version}/runs.tar.xz") as archive:
            archive.extractall(root)
    return roots


def read_columns(path):
    table = np.genfromtxt(path, delimiter=",", names=True)
    return {name: table[name].tolist() for name in table.dtype.names}


def get_command(version, name, archives):
    dataset = str(archives[version] / "scenes")
    return [argument.replace("SCENES", dataset) for argument in COMMANDS[version, name].split()]


def load_modified_checkpoint(run_directory, path, **settings):
    """Return the migrated checkpoint of `run_directory`, with its old `settings` replaced."""
    old = read_run_checkpoint(run_directory)
    torch.save(old | {"settings": old["settings"] | settings}, path)
    return read_checkpoint(path, old["kind"])


def assert_loads_completely(run_directory):
    """Compare the state of a Trainer that has loaded the run with the unmigrated file."""
    old = read_run_checkpoint(run_directory)
    checkpoint = read_checkpoint(run_directory / "checkpoint.pt", old["kind"])
    trainer = Trainer(load_saved_config(checkpoint), CPU)
    trainer.load_state_dict(checkpoint, run_directory)
    state = trainer.state_dict()

    assert state["step"] == old["step"] and are_equal(state["image_pools"], old["history"])
    for key in ("generators", "G", "D"):  # modules were renamed, but not reordered
        assert are_equal(list(state[key].values()), list(old[key].values()))
    for network in "GD":
        assert are_equal(state[f"optimizer_{network}"]["state"], old[f"adam_{network}"]["state"])
    assert are_equal(checkpoint.get("latent_codes"), old.get("real_codes"))
    assert are_equal(checkpoint.get("named_styles"), old.get("looks"))
    assert checkpoint["aspects"] == [old.get("source_aspect", old["aspect"]), old["aspect"]]

    removed_names = REMOVED_SETTINGS | ({"epochs"} if old["kind"] == "sra" else set())
    for old_name in old["settings"].keys() - removed_names:
        new_name = RENAMED_SETTINGS.get(old_name, [old_name])[0]
        assert getattr(trainer.cfg, new_name) == old["settings"][old_name], old_name
    return trainer.cfg


@for_each_run
def test_checkpoint_loads_completely(version, name, archives):
    assert read_run_checkpoint(archives[version] / name)["format"] == version
    cfg = assert_loads_completely(archives[version] / name)
    assert name.startswith("sra") or cfg.mode == EXPECTED_MODES.get((version, name), "images")


def test_earliest_checkpoint_of_format_1_loads_completely():
    assert_loads_completely(ROOT / "tests/format-1")


@pytest.mark.parametrize("old_name", RENAMED_SETTINGS)
def test_renamed_setting_keeps_its_saved_value(old_name, archives, tmp_path):
    new_name, value = RENAMED_SETTINGS[old_name]
    run_directory = archives[3] / "tra-paper"
    path = tmp_path / "modified.pt"
    original = load_saved_config(load_modified_checkpoint(run_directory, path))
    modified = load_saved_config(load_modified_checkpoint(run_directory, path, **{old_name: value}))
    assert asdict(modified).items() - asdict(original).items() == {(new_name, value)}


def test_epochs_of_an_sra_run_become_steps(archives, tmp_path):
    """The larger domain has 8 images."""
    settings = {"steps": 0, "epochs": 5, "batch": 3}
    checkpoint = load_modified_checkpoint(archives[3] / "sra-paper", tmp_path / "a.pt", **settings)
    assert load_saved_config(checkpoint).steps == 14


@for_each_run
def test_same_command_resumes_with_recorded_losses(version, name, archives, tmp_path, monkeypatch):
    """Cropping and inpainting have changed since format 2, so such runs get recorded batches."""
    batches_path = archives[2] / f"batches/{version}-{name}.pt"
    if batches_path.exists():
        batches = torch.load(batches_path, weights_only=True)
        get_batch = TrainingData.get_batch

        def get_recorded_batch(training_data, step, *arguments, **options):
            batch = get_batch(training_data, step, *arguments, **options)
            if arguments:  # an evaluation
                return batch
            recorded = {domain: Photos(*tensors) for domain, tensors in batches[step - 3].items()}
            assert all(batch[domain].x.shape == recorded[domain].x.shape for domain in batch)
            return recorded

        monkeypatch.setattr(TrainingData, "get_batch", get_recorded_batch)

    run_directory = shutil.copytree(archives[version] / name, tmp_path / name)
    for step_count in (5, 6):  # the second call resumes from the migrated checkpoint
        run_train(
            get_command(version, name, archives), "--steps", step_count, "--out", run_directory
        )
        assert read_run_checkpoint(run_directory)["format"] == FORMAT_VERSION

    log = read_columns(run_directory / "log.csv")
    expected = read_columns(run_directory / "next.csv")
    assert list(log) == list(expected) and log["step"] == [1, 2, 3, 4, 5, 6]
    for column in expected:
        assert log[column] == pytest.approx(expected[column], abs=1e-4), column


@pytest.mark.parametrize("version", VERSIONS)
def test_migrated_fingerprint_detects_other_data(version, archives, tmp_path):
    dataset = shutil.copytree(archives[version] / "scenes", tmp_path / "scenes")
    command = ["tra", "--data", dataset, "--steps", 3, "--out", archives[version] / "tra-demo"]
    run_train(command)  # moving the dataset does not change it
    with open(dataset / "annotations/instances_train2017.json", "a") as file:
        file.write(" ")
    shutil.copy(dataset / "train2017/0003.png", dataset / "train2017/0001.png")
    with pytest.raises(SystemExit, match=r"cannot resume .*labels is .*source is "):
        run_train(command)


@for_each_run
def test_generators_reproduce_recorded_output(version, name, archives):
    recorded = torch.load(archives[version] / name / "translated.pt", weights_only=True)
    kind = name[:3]
    model = piit.load(archives[version] / name, kind, device="cpu", plain=True)
    if kind == "tra":
        output = model.G(*recorded["given"])
    else:
        x, s = recorded["given"]
        output = model.net_r.decode(model.net_i.content(x), s)
    torch.testing.assert_close(output, recorded["made"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["tra-demo", "tra-paper"])
def test_format_1_run_reproduces_its_paper_translation(name, archives):
    """That version wrote G's output at G's own resolution, from binarized masks."""
    image_path = archives[1] / "scenes/train2017/0001.png"
    labels = archives[1] / "scenes/annotations/instances_train2017.json"
    x = to_tensor(open_image(image_path))
    segments = LabelIndex([image_path], [labels], []).read_segments(image_path, get_size(x))
    model = piit.load(archives[1] / name, "tra", device="cpu", plain=True)
    sample = squash(x, instances(segments, "car"), model.settings.size)
    binary_masks = (sample.masks > sample.masks.amax((1, 2), keepdim=True) // 2).byte() * 255
    batch = Photos.of([sample._replace(masks=binary_masks)])
    y = to_uint8(tra.generate_instances(model, batch).x[0])
    expected = to_tensor(open_image(archives[1] / name / "paper.png")).float()
    assert expected.std() > 5 and (y - expected).abs().max() <= 1


@pytest.mark.parametrize("version", VERSIONS)
def test_old_runs_translate_with_default_options(version, archives, tmp_path):
    root = archives[version]
    image_path = root / "scenes/train2017/0001.png"
    labels = root / "scenes/annotations/panoptic_train2017.json"
    models = ["--thing", root / "tra-standard", "--stuff", f"sky={root / 'sra-standard'}"]
    run_piit("--image", image_path, "--annotations", labels, models, "--stages", "--out", tmp_path)
    after_tra = read_pixels(tmp_path / "things/0001.png")
    assert (after_tra != read_pixels(image_path)).any()
    assert (read_pixels(tmp_path / "0001.png") != after_tra).any()


@pytest.mark.parametrize("version", VERSIONS)
def test_old_run_can_be_fine_tuned(version, archives, tmp_path):
    init = archives[version] / "tra-standard"
    flags = ["--data", archives[version] / "scenes", "--lr", 0, "--steps", 1, "--device", "cpu"]
    run_train("tra", flags, "--init", init, "--out", tmp_path)
    expected = list(read_run_checkpoint(init)["generators"].values())
    assert are_equal(list(read_run_checkpoint(tmp_path)["generators"].values()), expected)
