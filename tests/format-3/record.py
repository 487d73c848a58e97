"""Record runs.tar.xz: a run of every preset of PIIT 0.3.0, and its expected continuation.

Run it in a checkout of that version (commit 456a93a): python PATH/TO/record.py

    scenes/               the training data; the dataset fingerprint depends on its file sizes
    NAME/                 a run directory at step 3
    NAME/next.csv         its log.csv after step 6
    NAME/translated.pt    a fixed input, and the generators' output at step 3
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import torch

sys.path.insert(0, "")
import models
import piit
import scenes
import train

FIXTURE_DIRECTORY = Path(__file__).resolve().parent
ACTIVE_UNIT_COUNT = 4  # of the 256 units in each hidden layer of SRA's MLP


def prune_mlp_after(initialize):
    """The MLP has a fixed size of 3 MB. Pruned units stay zero in training, and compress."""

    def initialize_and_prune(network, *sizes):
        initialize(network, *sizes)
        first, _, second, _, last = network.mlp
        for layer in (first, second):
            layer.weight.data[ACTIVE_UNIT_COUNT:] = 0
        for layer in (second, last):
            layer.weight.data[:, ACTIVE_UNIT_COUNT:] = 0
            layer.weight.data *= (256 / ACTIVE_UNIT_COUNT) ** 0.5

    return initialize_and_prune


def run_generators(run_directory, kind):
    torch.manual_seed(0)
    model = piit.load(run_directory, kind, device="cpu", plain=True)
    x = 2 * torch.rand(1, 3, 16, 16) - 1
    if kind == "sra":
        s = torch.randn(1, 8)
        return {"given": (x, s), "made": model.net_r.decode(model.net_i.content(x), s)}
    inputs = x, torch.randn(1, 2, 16, 16).sign(), torch.ones(1, 2, dtype=torch.bool)
    return {"given": inputs, "made": model.G(*inputs)}


def record_run(command, run_directory, output_directory):
    output_directory.mkdir()
    train.main([*command, "--steps", "3", "--out", str(run_directory)])
    for file_name in ("checkpoint.pt", "log.csv"):
        shutil.copy(run_directory / file_name, output_directory)
    torch.save(run_generators(run_directory, command[0]), output_directory / "translated.pt")
    train.main([*command, "--steps", "6", "--out", str(run_directory)])
    shutil.copy(run_directory / "log.csv", output_directory / "next.csv")


def remove_metadata(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    models.Autoencoder.__init__ = prune_mlp_after(models.Autoencoder.__init__)
    commands = json.loads((FIXTURE_DIRECTORY / "commands.json").read_text())
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory, "archive")
        dataset = root / "scenes"
        scenes.write(dataset, "train2017", [("car", "day"), ("sheep", "day")] * 4, [0], (64, 64))
        scenes.write(dataset, "day", [("car", "day")] * 4, [1], (48, 48))
        for style in ("day", "dusk"):
            scenes.write(dataset / "looks", style, [("car", style)] * 4, [2], (48, 48))
        shutil.rmtree(dataset / "looks/annotations")

        for name, command in commands.items():
            arguments = [word.replace("SCENES", str(dataset)) for word in command.split()]
            record_run(arguments, Path(temporary_directory, name), root / name)
        with tarfile.open(FIXTURE_DIRECTORY / "runs.tar.xz", "w:xz") as archive:
            archive.add(root, ".", filter=remove_metadata)


if __name__ == "__main__":
    main()
