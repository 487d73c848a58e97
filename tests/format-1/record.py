"""Record runs.tar.xz: runs of PIIT 0.1.0, and their expected continuation.

Run it in a checkout of that version (commit 8d4a4cf): python PATH/TO/record.py

    scenes/               the training data; the dataset fingerprint depends on its file sizes
    NAME/                 a run directory at step 3
    NAME/next.csv         its log.csv after step 6
    NAME/translated.pt    a fixed input, and the generators' output at step 3
    NAME/paper.png        the result of --paper, if the run supports it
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
COMMANDS = json.loads((FIXTURE_DIRECTORY / "commands.json").read_text())
ACTIVE_UNIT_COUNT = 12  # of the 256 units in each hidden layer of SRA's MLP


def prune_mlp_after(initialize):
    """The MLP has a fixed size of 3 MB. Pruned units stay zero in training, and compress."""

    def initialize_and_prune(network, cfg):
        initialize(network, cfg)
        first, _, second, _, last = network.mlp
        for layer in (first, second):
            layer.weight.data[ACTIVE_UNIT_COUNT:] = 0
        for layer in (second, last):
            layer.weight.data[:, ACTIVE_UNIT_COUNT:] = 0
            layer.weight.data *= (256 / ACTIVE_UNIT_COUNT) ** 0.5

    return initialize_and_prune


def run_generators(run, kind):
    torch.manual_seed(0)
    model = piit.load(run, kind, device="cpu", plain=True)
    x = 2 * torch.rand(1, 3, 16, 16) - 1
    if kind == "sra":
        s = torch.randn(1, 8)
        return {"given": (x, s), "made": model.G.decode(model.E.content(x), s)}
    inputs = x, torch.randn(1, 2, 16, 16).sign(), torch.ones(1, 2, dtype=torch.bool)
    return {"given": inputs, "made": model.G(*inputs)}


def record_run(name, root, temporary_directory):
    command = [
        argument.replace("SCENES", str(root / "scenes")) for argument in COMMANDS[name].split()
    ]
    run = temporary_directory / name
    output_directory = root / name
    output_directory.mkdir()
    train.main([*command, "--steps", "3", "--out", str(run)])
    for file_name in ("checkpoint.pt", "log.csv"):
        shutil.copy(run / file_name, output_directory)
    torch.save(run_generators(run, command[0]), output_directory / "translated.pt")

    if "standard" not in name:
        flags = [
            "--image",
            root / "scenes/train2017/0001.png",
            "--thing",
            run,
            "--out",
            run / "out",
        ]
        flags += ["--annotations", root / "scenes/annotations/instances_train2017.json"]
        piit.main([str(argument) for argument in [*flags, "--paper", "--plain", "--device", "cpu"]])
        shutil.copy(run / "out/0001.png", output_directory / "paper.png")

    train.main([*command, "--steps", "6", "--out", str(run)])
    shutil.copy(run / "log.csv", output_directory / "next.csv")


def remove_metadata(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    models.Autoencoder.__init__ = prune_mlp_after(models.Autoencoder.__init__)
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory, "archive")
        dataset = root / "scenes"
        scenes.write(dataset, "train2017", [("car", "day"), ("sheep", "day")] * 6, [0], (96, 96))
        for style in ("day", "dusk"):
            scenes.write(dataset, style, [("car", style)] * 4, [1], (48, 48))
        for name in COMMANDS:
            record_run(name, root, Path(temporary_directory))
        with tarfile.open(FIXTURE_DIRECTORY / "runs.tar.xz", "w:xz") as archive:
            archive.add(root, ".", filter=remove_metadata)


if __name__ == "__main__":
    main()
