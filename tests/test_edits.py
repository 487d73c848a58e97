"""A student's edit of the five files takes effect. The edits are those of docs/method.md."""

import csv
import json
import re
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, build_argv, read_run_checkpoint

METHOD_PAGE = (ROOT / "docs/method.md").read_text("utf-8")
TERM_DIFF, LOSS_DIFF, LAYER_DIFF = re.findall(r"(?ms)^```diff\n(.*?)^```", METHOD_PAGE)
TRA_RUNS = ["tra", "standard", "redraw"]  # keys of the fixtures train_commands and tiny_runs

RUNNER_SCRIPT = """
import json, sys, train
for command in json.loads(sys.argv[1]):
    try:
        train.main(command)
    except SystemExit as error:
        print(error.code)
"""


def train_with_diff(diff, directory, commands):
    """Apply `diff` to a copy of the source in `directory`, run `commands`, and return stdout."""
    for package in ("extensions", "readers", "runtime", "training"):
        shutil.copytree(ROOT / package, directory / package)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, directory)
    for file_name, hunk in re.findall(r"(?m)^--- (.*)\n((?:(?!--- ).*\n)+)", diff):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        source = (directory / file_name).read_text("utf-8")
        assert source.count(old) == 1, old
        (directory / file_name).write_text(source.replace(old, new), "utf-8")

    argument = json.dumps([build_argv(*command) for command in commands])
    argv = [sys.executable, "-c", RUNNER_SCRIPT, argument]
    process = subprocess.run(argv, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def read_log(run_directory):
    return list(csv.DictReader((run_directory / "log.csv").read_text().splitlines()))


def assert_loss_differs(edited_run, baseline_run, step, name):
    baseline_loss = float(read_log(baseline_run)[step - 1][name])
    assert float(read_log(edited_run)[step - 1][name]) != pytest.approx(baseline_loss, rel=1e-4)


@pytest.mark.parametrize("diff", [LOSS_DIFF, LAYER_DIFF], ids=["loss", "layer"])
def test_edit_affects_g_and_d_in_every_preset(diff, train_commands, tiny_runs, tmp_path):
    commands = [[train_commands[name], "--steps", 1, "--out", name] for name in TRA_RUNS]
    train_with_diff(diff, tmp_path, commands)
    for name in TRA_RUNS:
        assert_loss_differs(tmp_path / name, tiny_runs[name], 1, "adversarial_r")
        assert_loss_differs(tmp_path / name, tiny_runs[name], 1, "discriminator_r")


def test_new_loss_has_flag_and_is_trained_logged_and_saved(train_commands, tiny_runs, tmp_path):
    shutil.copytree(tiny_runs["tra"], tmp_path / "resumed")
    flags = ["--lambda-tv", 100, "--steps", 2]
    commands = [[train_commands[name], flags, "--out", name] for name in TRA_RUNS]
    commands.append([train_commands["tra"], "--steps", 3, "--out", "resumed"])
    output = train_with_diff(TERM_DIFF, tmp_path, [*commands, ["tra", "--help"]])

    assert re.search(r"--lambda-tv N\s+weight of the total variation", output)
    for name in TRA_RUNS:
        assert float(read_log(tmp_path / name)[0]["tv_r"]) > 0
        assert_loss_differs(tmp_path / name, tiny_runs[name], 2, "adversarial_r")
        assert read_run_checkpoint(tmp_path / name)["settings"]["lambda_tv"] == 100

    assert "added or removed since this run started: lambda_tv" in output
    assert [bool(row["tv_r"]) for row in read_log(tmp_path / "resumed")] == [False, False, True]
    assert (tmp_path / "resumed/losses.png").exists()


SRA_DIFF = """\
--- sra.py
     lambda_style: float = 1.0  # weight of the style reconstruction loss: lambda_s of Eq. 4
+    lambda_contrast: float = 1
+    note: str = "none"
--- sra.py
     losses = {
+        "contrast": -x_r_hat.std(),
--- models.py
-        self.norm = InstanceNorm()
+        self.norm = nn.InstanceNorm2d(channels, affine=True)
"""


def test_sra_accepts_new_settings_and_rejects_old_weights(train_commands, tiny_runs, tmp_path):
    shutil.copytree(tiny_runs["sra"], tmp_path / "resumed")
    flags = ["--lambda-contrast", 0.5, "--note", "mine", "--steps", 1]
    new_command = [train_commands["sra"], flags, "--out", "new"]
    resume_command = [train_commands["sra"], "--steps", 3, "--out", "resumed"]
    output = train_with_diff(SRA_DIFF, tmp_path, [new_command, resume_command])
    assert float(read_log(tmp_path / "new")[0]["contrast_r"]) < 0
    settings = read_run_checkpoint(tmp_path / "new")["settings"]
    assert (settings["lambda_contrast"], settings["note"]) == (0.5, "mine")
    assert re.search("resumed.*do not match the layers in models.py", output)
    assert read_run_checkpoint(tmp_path / "resumed")["step"] == 2
