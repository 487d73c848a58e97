"""Run directories: resuming, fine-tuning, signals, locks, failed writes and divergence."""

import csv
import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from conftest import (
    ROOT,
    TINY_FLAGS,
    are_equal,
    build_argv,
    get_error_message,
    read_files,
    read_pixels,
    read_run_checkpoint,
    run_piit,
    run_train,
)

import piit
import sra
import train
from runtime import checkpoints, system
from train import Trainer
from training import logger

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def assert_same_run(first, second):
    assert are_equal(read_run_checkpoint(first), read_run_checkpoint(second))
    assert (first / "log.csv").read_text() == (second / "log.csv").read_text()


def read_log(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture
def save_every_step(monkeypatch):
    monkeypatch.setattr(train, "SAVE_INTERVAL", 0)


def call_before_step(monkeypatch, step, function):
    train_step = Trainer.train_step

    def patched_step(trainer, batch):
        if trainer.step + 1 == step:
            function()
        return train_step(trainer, batch)

    monkeypatch.setattr(Trainer, "train_step", patched_step)


@contextmanager
def start_training(command, save_interval=train.SAVE_INTERVAL, use_terminal=False):
    """Yield a train.py process after its first step, and its output. It prints every step."""
    script = f"""
import signal, sys, train, training.logger
if sys.platform != "win32":
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
train.SAVE_INTERVAL = {save_interval}
training.logger.PROGRESS_INTERVAL = 0
train.main()
"""
    reader, writer = os.openpty() if use_terminal else os.pipe()
    argv = build_argv(sys.executable, "-c", script, command, "--steps", 10**6)
    with subprocess.Popen(argv, stdout=writer, stderr=writer, cwd=ROOT) as process:
        os.close(writer)
        try:
            with open(reader) as output:
                next(line for line in output if line.startswith("step"))
                yield process, output
        finally:
            process.kill()


# ---- Resuming


@pytest.mark.parametrize("name", TINY_FLAGS)
def test_resumed_run_equals_uninterrupted_run(name, train_commands, tmp_path):
    command = [*train_commands[name], "--batch", 2]
    run_train(command, "--steps", 6, "--out", tmp_path / "uninterrupted")
    for step_count in (3, 6):
        run_train(command, "--steps", step_count, "--out", tmp_path / "resumed")
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")


@needs_posix
def test_signals_save_the_current_step_even_if_the_output_is_closed(train_commands, tmp_path):
    """Ctrl-C also ends `tee`, which breaks the pipe. SIGHUP comes from a closed terminal."""
    run_directory = tmp_path / "resumed"
    command = [*train_commands["sra"], "--out", run_directory]
    step = 0
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        with start_training(command, use_terminal=number == signal.SIGHUP) as (process, output):
            if number != signal.SIGTERM:
                output.close()
            process.send_signal(number)
            assert output.closed or "Run the same command to resume" in output.read()
            assert process.wait() == 128 + number
        assert read_run_checkpoint(run_directory)["step"] > step
        step = read_run_checkpoint(run_directory)["step"]
        assert step == len(read_log(run_directory / "log.csv"))

    with start_training(command, save_interval=0) as (process, output):
        output.readline()  # after another step, a save is in progress or just complete
    step = read_run_checkpoint(run_directory)["step"] + 2
    run_train(command, "--steps", step)
    run_train(train_commands["sra"], "--steps", step, "--out", tmp_path / "uninterrupted")
    assert_same_run(tmp_path / "uninterrupted", run_directory)


@needs_posix
def test_sighup_stays_ignored_under_nohup(train_commands, tmp_path, monkeypatch):
    call_before_step(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGHUP))
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        run_train(train_commands["sra"], "--steps", 2, "--out", tmp_path)
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert read_run_checkpoint(tmp_path)["step"] == 2


@pytest.mark.parametrize("kind", ["tra", "sra"])
def test_interrupted_run_has_preview_of_its_last_step(
    kind, train_commands, tiny_runs, tmp_path, monkeypatch, capsys
):
    call_before_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    capsys.readouterr()
    with pytest.raises(SystemExit, match="130"):
        run_train(train_commands[kind], "--steps", 50, "--out", tmp_path)
    assert "To use it" not in capsys.readouterr().out
    assert list(read_files(tmp_path / "previews")) == ["0000002.jpg"]
    assert read_files(tmp_path / "previews") == read_files(tiny_runs[kind] / "previews")
    assert read_pixels(tmp_path / "losses.png").std() > 0


def test_run_resumes_with_and_without_plain(train_commands, tmp_path):
    for step_count, flags in ((1, ["--plain"]), (2, []), (3, ["--plain"])):
        run_train(train_commands["tra"], "--steps", step_count, flags, "--out", tmp_path)
    assert read_run_checkpoint(tmp_path)["step"] == 3


def test_finished_or_conflicting_run_is_unchanged(
    train_commands, tiny_runs, synthetic_root, capsys
):
    run_directory = tiny_runs["sra"]
    command = [*train_commands["sra"], "--out", run_directory]
    files = read_files(run_directory)
    run_train(command, "--steps", 2)
    assert "piit.py --image" in capsys.readouterr().out

    for flags, cause in [
        (["--lr", 0.5], "--lr is 0.5, but the checkpoint has 0.001"),
        (["--preset", "paper"], "--preset is paper, but the checkpoint has demo"),
        (["--init", "munit"], "--init is munit, but the checkpoint has none"),
        (["--target", synthetic_root / "day"], "target is day"),
    ]:
        message = get_error_message(run_train, command, flags)
        assert cause in message and f"--init {run_directory} " in message
    assert "kind sra" in get_error_message(run_train, train_commands["tra"], "--out", run_directory)
    assert read_files(run_directory) == files


def test_run_without_resumable_checkpoint_is_unchanged(train_commands, tiny_runs, tmp_path):
    run_directory = shutil.copytree(tiny_runs["sra"], tmp_path / "run")
    command = [*train_commands["sra"], "--out", run_directory]
    (run_directory / "checkpoint.pt").unlink()
    assert f"--init {run_directory / 'snapshots'}" in get_error_message(run_train, command)
    shutil.copy(run_directory / "snapshots/0000002.pt", run_directory / "checkpoint.pt")
    assert f"--init {run_directory / 'checkpoint.pt'}" in get_error_message(run_train, command)
    assert len(read_log(run_directory / "log.csv")) == 2


def test_run_resumes_with_saved_settings(train_commands, synthetic_root, tmp_path):
    run_train(train_commands["sra"], "--lr", 0.005, "--steps", 2, "--out", tmp_path / "expected")
    run_train(train_commands["sra"], "--lr", 0.005, "--steps", 1, "--out", tmp_path / "resumed")
    domains = ["--source", synthetic_root / "day", "--target", synthetic_root / "dusk"]
    run_train("sra", domains, "--device", "cpu", "--steps", 2, "--out", tmp_path / "resumed")
    assert_same_run(tmp_path / "expected", tmp_path / "resumed")


@pytest.mark.parametrize("size_limit, expected_step", [(10**9, 2), (1e-9, 0)])
def test_large_checkpoint_is_saved_less_often(
    size_limit, expected_step, train_commands, tmp_path, monkeypatch
):
    saved_steps = []
    monkeypatch.setattr(train, "SAVE_INTERVAL", 1e-9)
    monkeypatch.setattr(train, "SAVE_INTERVAL_BYTES", size_limit)
    call_before_step(monkeypatch, 3, lambda: saved_steps.append(read_run_checkpoint(tmp_path)))
    run_train(train_commands["sra"], "--steps", 3, "--out", tmp_path)
    assert saved_steps[0]["step"] == expected_step


@pytest.mark.parametrize("unlocked_attempt", [4, None])
@pytest.mark.usefixtures("save_every_step")
def test_locked_log_does_not_end_run(unlocked_attempt, train_commands, tmp_path, monkeypatch):
    """Excel denies write access to a file that it has open."""
    run_train(train_commands["sra"], "--steps", 1, "--out", tmp_path)
    attempts = []

    def open_locked(path, *arguments, **options):
        attempts.append(path)
        if unlocked_attempt is None or len(attempts) < unlocked_attempt:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return open(path, *arguments, **options)

    monkeypatch.setattr(logger, "open", open_locked, raising=False)
    run_train(train_commands["sra"], "--steps", 5, "--out", tmp_path)
    rows = read_log(tmp_path / ("log.csv" if unlocked_attempt else "log-to-step-5.csv"))
    assert [row["step"] for row in rows] == list("12345")
    assert read_run_checkpoint(tmp_path)["step"] == 5


@pytest.mark.parametrize("run_path", ["day/run", "day/runs/first", "day"])
def test_run_inside_image_directory_is_not_read_as_images(
    run_path, synthetic_root, tiny_runs, tmp_path, capsys
):
    day = shutil.copytree(synthetic_root / "day", tmp_path / "day")
    command = ["sra", "--source", day, "--target", synthetic_root / "dusk", *TINY_FLAGS["sra"]]
    run_train(command, "--check", "--out", tmp_path / run_path)
    for step_count in (1, 2):
        run_train(command, "--steps", step_count, "--out", tmp_path / run_path)
    assert capsys.readouterr().out.count("is day: 12 images") == 2

    run_piit("--image", day, "--stuff", f"all={tiny_runs['sra']}", "--out", tmp_path / "out")
    assert len(list(tmp_path.glob("out/figures/**/*.jpg"))) == 12


@pytest.mark.parametrize("name", TINY_FLAGS)
def test_run_resumes_after_unreadable_image_is_deleted(name, synthetic_root, tmp_path, capsys):
    root = shutil.copytree(synthetic_root, tmp_path / "data")
    if name == "sra":
        images = root / "dusk"
        command = ["sra", "--source", root / "day", "--target", images]
    else:
        images = root / "train2017"
        command = ["tra", "--data", root]
    command += [*TINY_FLAGS[name], "--batch", 12, "--out", tmp_path / "run"]  # one epoch per step
    (images / "0001.png").write_bytes(b"")
    run_train(command, "--steps", 1)
    assert capsys.readouterr().err.count("0001.png") == 1

    (images / "0001.png").unlink()
    run_train(command, "--steps", 2)
    (images / "0003.png").unlink()  # a readable image is part of the dataset
    assert "cannot resume" in get_error_message(run_train, command, "--steps", 3)
    assert read_run_checkpoint(tmp_path / "run")["step"] == 2


def test_deleting_images_during_training_does_not_fail_a_save(
    synthetic_root, tmp_path, monkeypatch
):
    day = shutil.copytree(synthetic_root / "day", tmp_path / "day")
    call_before_step(monkeypatch, 2, lambda: [path.unlink() for path in day.glob("000[1-6].png")])
    command = ["sra", "--source", day, "--target", synthetic_root / "dusk", *TINY_FLAGS["sra"]]
    run_train(command, "--steps", 2, "--out", tmp_path / "run")
    assert read_run_checkpoint(tmp_path / "run")["step"] == 2


# ---- Untrained checkpoints


@pytest.mark.parametrize("retry", ["tra", "sra"])
def test_untrained_checkpoint_is_rejected_and_blocks_no_retry(
    retry, train_commands, tiny_runs, tmp_path
):
    command = [*train_commands["tra"], "--steps", 2]
    assert "diverged" in get_error_message(run_train, command, "--lr", 1e9, "--out", tmp_path)
    with pytest.raises(piit.InputError, match="untrained"):
        piit.load(tmp_path, "tra")
    init_flags = ["--init", tmp_path, "--out", tmp_path / "other"]
    assert "untrained" in get_error_message(run_train, command, init_flags)

    run_train(train_commands[retry], "--steps", 2, "--out", tmp_path)
    assert_same_run(tiny_runs[retry], tmp_path)


# ---- Fine-tuning


@pytest.fixture
def data_flags(train_commands):
    """The commands of `train_commands` without a preset or any setting."""
    return {
        name: [*command[: -len(TINY_FLAGS[name])], "--device", "cpu"]
        for name, command in train_commands.items()
    }


@pytest.mark.parametrize("name", TINY_FLAGS)
def test_init_loads_weights_and_settings_into_a_new_run(name, data_flags, tiny_runs, tmp_path):
    """With a learning rate of 0, the weights stay as they were loaded."""
    flags = ["--lr", 0, "--steps", 1, "--lambda-adversarial", 2, "--seed", 1]
    run_train(data_flags[name], "--init", tiny_runs[name], flags, "--out", tmp_path)
    initial = read_run_checkpoint(tiny_runs[name])
    checkpoint = read_run_checkpoint(tmp_path)
    assert are_equal(checkpoint["G"], initial["generators"])
    assert are_equal(checkpoint["generators"], initial["generators"])
    for key, weight in initial["D"].items():  # spectral norm updates u in each forward pass
        assert key.endswith(".u") or torch.equal(checkpoint["D"][key], weight)
    overrides = {"lr": 0, "steps": 1, "lambda_adversarial": 2, "seed": 1}
    assert checkpoint["settings"] == initial["settings"] | overrides
    assert [row["step"] for row in read_log(tmp_path / "log.csv")] == ["1"]


def test_init_from_snapshot_has_float32_g_and_new_d(data_flags, tiny_runs, tmp_path):
    snapshot = tiny_runs["tra"] / "snapshots/0000002.pt"
    flags = ["--source", "person", "--d-width", 3, "--lr", 0, "--steps", 1]
    run_train(data_flags["tra"], "--init", snapshot, flags, "--out", tmp_path)
    checkpoint = read_run_checkpoint(tmp_path)
    assert checkpoint["names"] == ["person", "sheep"] and checkpoint["settings"]["d_width"] == 3
    for name, weight in torch.load(snapshot, weights_only=True)["generators"].items():
        torch.testing.assert_close(checkpoint["G"][name], weight.float(), atol=0, rtol=0)


def test_init_from_shipped_model_has_its_own_default_directory(data_flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = [*data_flags["sra"], "--init", "sky", "--lr", 0, "--batch", 1, "--steps", 1]
    run_train(command, "--check")
    run_train(command)
    run_directory = tmp_path / "runs/sra-day-dusk-from-sky"
    assert (run_directory / "check.jpg").exists()
    expected = piit.load("sky", "sra", device="cpu", plain=True).net_r.state_dict()
    model = piit.load(run_directory, "sra", device="cpu", plain=True)
    assert are_equal(model.net_r.state_dict(), expected)


def test_same_init_command_resumes_without_reading_the_source(data_flags, tiny_runs, tmp_path):
    init = shutil.copytree(tiny_runs["sra"], tmp_path / "init")
    command = [*data_flags["sra"], "--init", init]
    run_train(command, "--steps", 2, "--out", tmp_path / "uninterrupted")
    run_train(command, "--steps", 1, "--out", tmp_path / "resumed")
    shutil.rmtree(init)
    run_train(command, "--steps", 2, "--out", tmp_path / "resumed")
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")
    message = get_error_message(run_train, command, "--init", "sky", "--out", tmp_path / "resumed")
    assert f"--init is sky, but the checkpoint has {init}" in message


def test_init_with_preset_takes_the_settings_of_the_preset(train_commands, tiny_runs, tmp_path):
    init_flags = ["--init", tiny_runs["standard"], "--lr", 0, "--steps", 1, "--out", tmp_path]
    architecture = "--max-width 64 --depth 2 --mask-width 1".split()
    run_train(train_commands["tra"], architecture, init_flags)
    checkpoint = read_run_checkpoint(tmp_path)
    assert checkpoint["settings"]["mode"] == "images" and checkpoint["settings"]["trim"] == 4
    assert are_equal(checkpoint["G"], read_run_checkpoint(tiny_runs["standard"])["generators"])


@pytest.mark.parametrize(
    "name, init, flags, cause",
    [
        ("tra", "tra", "--width 4", "--width is 4, but the checkpoint has 2"),
        ("tra", "tra", "--width 4 --check", "--width is 4"),
        ("tra", "tra", "--d-width 4", "--d-width is 4"),
        ("tra", "tra", "--no-resize-conv", "--resize-conv is False"),
        ("tra", "tra", "--preset paper", "--blocks is 9"),
        ("tra", "tra", "--mode redraw", "--mode is redraw, but the checkpoint has images"),
        ("tra", "redraw", "--mode crops", "--mode is crops, but the checkpoint has redraw"),
        ("sra", "sra", "--scales 1", "--scales is 1"),
        ("sra", "tra", "", "kind tra, but sra is required"),
        ("sra", "missing", "", "--init missing: no such run"),
    ],
)
def test_incompatible_init_is_rejected(name, init, flags, cause, data_flags, tiny_runs, tmp_path):
    command = [*data_flags[name], "--init", tiny_runs.get(init, init), *flags.split()]
    assert cause in get_error_message(run_train, command, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


# ---- Locks


def test_second_process_is_rejected_and_kill_releases_the_lock(train_commands, tmp_path):
    command = [*train_commands["sra"], "--out", tmp_path]
    with start_training(command):
        for flags in (["--steps", 1], ["--steps", 1, "--seed", 1], ["--check"]):
            assert "locked by another process" in get_error_message(run_train, command, flags)
    step = read_run_checkpoint(tmp_path)["step"] + 1
    run_train(command, "--steps", step)
    assert read_run_checkpoint(tmp_path)["step"] == len(read_log(tmp_path / "log.csv")) == step


def test_new_directory_is_locked_before_its_first_checkpoint(train_commands, tmp_path):
    command = [*train_commands["sra"], "--steps", 1, "--out", tmp_path / "run"]
    with system.lock_directory(tmp_path / "run"):
        assert "locked by another process" in get_error_message(run_train, command)
        assert (tmp_path / "run").is_dir()


# ---- Failed writes


@pytest.mark.skipif(sys.platform == "win32", reason="Windows limits the length of the whole path")
@pytest.mark.parametrize("name", ["a" * 255, "羊" * 85], ids=["ascii", "utf-8"])
def test_atomic_write_accepts_name_of_255_bytes(name, tmp_path):
    system.write_atomically(tmp_path / name, lambda file: file.write(b"content"))
    assert read_files(tmp_path) == {name: b"content"}


def test_full_disk_keeps_previous_checkpoint(train_commands, tmp_path, monkeypatch):
    command = [*train_commands["sra"], "--out", tmp_path]
    run_train(command, "--steps", 1)
    previous_content = (tmp_path / "checkpoint.pt").read_bytes()

    def save_to_full_disk(checkpoint, file):
        file.write(b"truncated")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save_to_full_disk)
        message = get_error_message(run_train, command, "--steps", 3)
    assert "No space" in message and "checkpoint.pt" in message
    assert (tmp_path / "checkpoint.pt").read_bytes() == previous_content
    assert not list(tmp_path.glob(".*"))
    run_train(command, "--steps", 3)
    assert [row["step"] for row in read_log(tmp_path / "log.csv")] == ["1", "2", "3"]


@pytest.mark.parametrize("failure_count, is_saved", [(3, True), (10**6, False)])
def test_save_retries_while_a_reader_has_the_checkpoint_open(
    failure_count, is_saved, train_commands, tmp_path, monkeypatch
):
    """Windows cannot replace a file that is open."""
    command = [*train_commands["sra"], "--out", tmp_path]
    run_train(command, "--steps", 1)
    replace = os.replace
    delays = []

    def replace_open_file(source, destination):
        if destination.name == "checkpoint.pt" and len(delays) < failure_count:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", replace_open_file)
    monkeypatch.setattr(time, "sleep", delays.append)
    if is_saved:
        run_train(command, "--steps", 2)
    else:
        message = get_error_message(run_train, command, "--steps", 2)
        assert "checkpoint.pt: could not be written" in message
    assert read_run_checkpoint(tmp_path)["step"] == (2 if is_saved else 1) and len(delays) >= 3


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mapped files")
@pytest.mark.parametrize("name", ["tra", "redraw", "sra"])
def test_loaded_model_does_not_keep_its_checkpoint_mapped(name, tiny_runs):
    model = piit.load(tiny_runs[name], "sra" if name == "sra" else "tra")
    assert model and str(tiny_runs[name]) not in Path("/proc/self/maps").read_text()


# ---- Divergence


def assert_finite_weights(run_directory):
    for path in run_directory.rglob("*.pt"):
        weights = torch.load(path, weights_only=True)["generators"].values()
        assert all(weight.isfinite().all() for weight in weights), path


@pytest.mark.parametrize("flags", [[], ["--plain"]], ids=["default", "plain"])
@pytest.mark.usefixtures("save_every_step")
def test_non_finite_gradients_are_skipped(flags, train_commands, tmp_path, monkeypatch, capsys):
    command = [*train_commands["sra"], *flags, "--out", tmp_path]
    run_train(command, "--steps", 1)
    first_checkpoint = read_run_checkpoint(tmp_path)
    update_networks = Trainer.update_networks
    sum_losses = sra.sum_weighted_losses
    nan_steps = range(2, 1000)
    weights_by_step = {}

    def update_with_nan_loss(trainer, batch):
        factor = torch.nan if trainer.step in nan_steps else 1
        monkeypatch.setattr(sra, "sum_weighted_losses", lambda *args: factor * sum_losses(*args))
        weights = trainer.G.state_dict()
        weights_by_step[trainer.step] = {name: weight.clone() for name, weight in weights.items()}
        return update_networks(trainer, batch)

    monkeypatch.setattr(Trainer, "update_networks", update_with_nan_loss)
    capsys.readouterr()

    # In the last step, or in many consecutive steps, they fail the run.
    for step_count, failed_step in ((3, 3), (40, 1 + train.MAX_CONSECUTIVE_SKIPPED_STEPS)):
        message = get_error_message(run_train, command, "--steps", step_count)
        assert f"step {failed_step}: the gradients are not finite" in message
        assert "step 1 is kept" in message
        assert are_equal(read_run_checkpoint(tmp_path), first_checkpoint)
    assert "To use it" not in capsys.readouterr().out

    # If they are transient, those updates are skipped and counted.
    nan_steps = [2, 3]
    run_train(command, "--steps", 5, "--snapshot-every", 3)
    assert "2 skipped" in capsys.readouterr().out
    assert (tmp_path / "snapshots/0000004.pt").exists()  # it was due at the skipped step 3
    assert are_equal(weights_by_step[4], first_checkpoint["G"])
    assert [row["skipped"] for row in read_log(tmp_path / "log.csv")] == list("01100")
    assert not are_equal(read_run_checkpoint(tmp_path)["G"], first_checkpoint["G"])
    assert_finite_weights(tmp_path)


@pytest.mark.parametrize("save_interval, snapshot_interval", [(120, 200), (0, 200), (120, 1)])
def test_diverged_run_keeps_earlier_checkpoint(
    save_interval, snapshot_interval, train_commands, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(train, "SAVE_INTERVAL", save_interval)
    flags = ["--lr", 1000, "--steps", 30, "--snapshot-every", snapshot_interval]
    message = get_error_message(run_train, train_commands["sra"], flags, "--out", tmp_path)
    assert "not finite" in message and "To use it" not in capsys.readouterr().out

    rows = read_log(tmp_path / "log.csv")
    first_skipped_step = next(int(row["step"]) for row in rows if row["skipped"] != "0")
    saved_step = read_run_checkpoint(tmp_path)["step"]
    assert saved_step < first_skipped_step and f"step {saved_step} is kept" in message
    assert_finite_weights(tmp_path)


def test_weights_that_diverge_with_finite_gradients_are_not_saved(train_commands, tmp_path, capsys):
    flags = ["--lr", 1e9, "--steps", 3, "--out", tmp_path]
    assert "diverged" in get_error_message(run_train, train_commands["tra"], flags)
    assert "To use it" not in capsys.readouterr().out
    assert {row["skipped"] for row in read_log(tmp_path / "log.csv")} == {"0"}
    assert read_run_checkpoint(tmp_path)["step"] == 0 and not (tmp_path / "snapshots").exists()


# ---- Invalid input


def test_invalid_checkpoints_are_rejected_and_run_no_code(tiny_runs, synthetic_root, tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    newer_format = {"format": checkpoints.FORMAT_VERSION + 1}
    (tmp_path / "short.pt").write_bytes((tiny_runs["tra"] / "checkpoint.pt").read_bytes()[:5000])
    torch.save(read_run_checkpoint(tiny_runs["tra"]) | newer_format, tmp_path / "newer.pt")
    torch.save(FileCreator(), tmp_path / "code.pt")
    causes = {
        tmp_path / "short.pt": "truncated",
        tmp_path / "newer.pt": f"has format {newer_format['format']}",
        tmp_path / "code.pt": "not a PIIT checkpoint",
        tmp_path / "missing": "no such run",
        tiny_runs["sra"]: "kind sra",
    }
    labels = synthetic_root / "annotations/panoptic_val2017.json"
    flags = ["--image", synthetic_root / "val2017", "--annotations", labels, "--out", tmp_path]
    for run, cause in causes.items():
        assert cause in get_error_message(run_piit, flags, "--thing", run)
        with pytest.raises(piit.InputError, match=cause):
            piit.load(run, "tra")
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    "name, flags, cause",
    [
        ("tra", "--size 16", "at least 32 pixels"),
        ("tra", "--kernel 4", "--kernel 4: the value must be odd"),
        ("tra", "--batch 0", "--batch 0: the value must be from 1"),
        ("tra", "--lr nan", "--lr nan: the value must be from 0"),
        ("tra", "--device cuda:99", "no such device"),
        ("tra", "--data missing", "missing: no such file"),
        ("tra", "--target shep", "sheep"),
        ("tra", "--typical 4", "--typical 4 has no effect with --mode images"),
        ("tra", "--lambda-redraw 4", "has no effect with --mode images"),
        ("tra", "--epochs 1 --steps 1", "--epochs 1 has no effect with --steps 1"),
        ("standard", "--per-round 2", "--per-round 2 has no effect"),
        ("redraw", "--lambda-context 1", "the code replaces the source mask"),
        ("redraw", "--lambda-cycle 1", "has no G_i"),
        ("sra", "--steps 0", "--steps 0: the value must be from 1"),
        ("sra", "--target empty", "empty: "),
    ],
)
def test_invalid_flags_are_rejected_before_training(
    name, flags, cause, train_commands, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    command = [*train_commands[name], *flags.split(), "--out", "run"]
    assert cause in get_error_message(run_train, command)
    assert not Path("run").exists()


@pytest.mark.parametrize("flag", ["--target-data", "--images"])
def test_data_flags_require_data(flag, synthetic_root, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run_train("tra", flag, synthetic_root, "--steps", 1, "--out", tmp_path)
    assert "need --data" in capsys.readouterr().err
