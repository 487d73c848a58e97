"""Record runs.tar.xz: runs of PIIT 0.2.0, and their expected continuation.

Run it in a checkout of that version (commit 224d557): python PATH/TO/record.py

    scenes/               the training data; the dataset fingerprint depends on its file sizes
    NAME/                 a run directory at step 3
    NAME/next.csv         its log.csv after step 6
    NAME/translated.pt    a fixed input, and the generators' output at step 3
    batches/F-NAME.pt     for a run of format F on instance crops, its batches of steps 4 to 6
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import torch

sys.path.insert(0, "")
from support.trainer import Trainer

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


def run_generators(run, kind):
    torch.manual_seed(0)
    model = piit.load(run, kind, device="cpu", plain=True)
    x = 2 * torch.rand(1, 3, 16, 16) - 1
    if kind == "sra":
        s = torch.randn(1, 8)
        return {"given": (x, s), "made": model.net_r.decode(model.net_i.content(x), s)}
    inputs = x, torch.randn(1, 2, 16, 16).sign(), torch.ones(1, 2, dtype=torch.bool)
    return {"given": inputs, "made": model.G(*inputs)}


def get_command(version, name, root):
    commands = json.loads(
        (FIXTURE_DIRECTORY.parent / f"format-{version}/commands.json").read_text()
    )
    return [argument.replace("SCENES", str(root / "scenes")) for argument in commands[name].split()]


def resume_run(command, run, batches_file):
    batches = []
    train_step = Trainer.learn

    def record_batch(trainer, batch):
        if getattr(trainer.cfg, "closeup", False):
            batches.append({domain: list(tensors) for domain, tensors in batch.items()})
        return train_step(trainer, batch)

    Trainer.learn = record_batch
    train.main([*command, "--steps", "6", "--out", str(run)])
    Trainer.learn = train_step
    if batches:
        torch.save(batches, batches_file)


def record_run(name, root, temporary_directory):
    command = get_command(2, name, root)
    run = temporary_directory / name
    output_directory = root / name
    output_directory.mkdir()
    train.main([*command, "--steps", "3", "--out", str(run)])
    for file_name in ("checkpoint.pt", "log.csv"):
        shutil.copy(run / file_name, output_directory)
    torch.save(run_generators(run, command[0]), output_directory / "translated.pt")
    resume_run(command, run, root / f"batches/2-{name}.pt")
    shutil.copy(run / "log.csv", output_directory / "next.csv")


def remove_metadata(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    models.Autoencoder.__init__ = prune_mlp_after(models.Autoencoder.__init__)
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory, "archive")
        (root / "batches").mkdir(parents=True)
        dataset = root / "scenes"
        scenes.write(dataset, "train2017", [("car", "day"), ("sheep", "day")] * 4, [0], (64, 64))
        scenes.write(dataset, "day", [("car", "day")] * 4, [1], (48, 48))
        for style in ("day", "dusk"):
            scenes.write(dataset / "looks", style, [("car", style)] * 4, [2], (48, 48))
        shutil.rmtree(dataset / "looks/annotations")
        for name in json.loads((FIXTURE_DIRECTORY / "commands.json").read_text()):
            record_run(name, root, Path(temporary_directory))

        format_1_root = Path(temporary_directory, "format-1")
        with tarfile.open(FIXTURE_DIRECTORY.parent / "format-1/runs.tar.xz") as archive:
            archive.extractall(format_1_root, filter="data")
        command = get_command(1, "tra-standard", format_1_root)
        resume_run(command, format_1_root / "tra-standard", root / "batches/1-tra-standard.pt")

        with tarfile.open(FIXTURE_DIRECTORY / "runs.tar.xz", "w:xz") as archive:
            archive.add(root, ".", filter=remove_metadata)


if __name__ == "__main__":
    main()
