"""Checkpoints: saving, safe loading, migration of older formats, and the models in them.

A checkpoint is a dict. A snapshot or a shipped model has only what inference needs:

    format, kind, step    the format version, "tra" or "sra", and the number of training steps
    settings              the fields of `TRASettings` or `SRASettings`
    names, aspects        the names of both domains, and the median aspect ratios of their instances
    generators            the state_dict of the EMA generators
    latent_codes          only in mode redraw
    named_styles          only for a sky model with one subdirectory per style

A run's checkpoint.pt adds `G`, `D`, `optimizer_G`, `optimizer_D`, `image_pools`, the dataset's
`fingerprint`, the names of its `unreadable` images, and the flags `preset` and `init`.
"""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import sra
import tra
from extensions.crops import CropModel
from extensions.redraw import RedrawModel
from extensions.settings import AnySettings, TRASettings
from extensions.styles import SkyModel
from readers.errors import InputError
from readers.images import is_image_name
from runtime import devices
from runtime.config import build_resume_error, load_saved_config
from runtime.system import PROJECT_ROOT, write_atomically

FORMAT_VERSION = 4
WEIGHTS_DIRECTORY = PROJECT_ROOT / "weights"

Checkpoint = dict[str, Any]


class UntrainedError(InputError):
    """The checkpoint is of step 0: its run failed or was killed before the first periodic save."""


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    write_atomically(path, partial(torch.save, checkpoint | {"format": FORMAT_VERSION}))


def read_checkpoint(path: Path, kind: str, mmap: bool = False) -> Checkpoint:
    """Return the checkpoint at `path` in the current format. It must hold a model of `kind`."""
    try:
        checkpoint = torch.load(path, "cpu", weights_only=True, mmap=mmap)
        version = int(checkpoint["format"])
        saved_kind = checkpoint["kind"]
    except Exception:  # a corrupt archive raises many different types
        raise InputError(f"{path}: not a PIIT checkpoint, or a truncated one") from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path}: has format {version}, and the maximum is {FORMAT_VERSION}. Update PIIT."
        )
    if checkpoint.get("step") == 0:
        raise UntrainedError(f"{path}: is untrained, at step 0. Run train.py to train it.")
    if saved_kind != kind:
        raise InputError(f"{path}: contains a model of kind {saved_kind}, but {kind} is required")
    return checkpoint if version == FORMAT_VERSION else migrate_checkpoint(checkpoint)


def read_resume_checkpoint(run_directory: Path, kind: str) -> Checkpoint:
    """Return the checkpoint in `run_directory`, or {} for a new or untrained run."""
    path = run_directory / "checkpoint.pt"
    if not path.exists():
        if (run_directory / "log.csv").exists() or (run_directory / "snapshots").exists():
            snapshot = run_directory / "snapshots" / "STEP.pt"
            raise build_resume_error(run_directory, "it has no checkpoint.pt", init=snapshot)
        return {}
    try:
        checkpoint = read_checkpoint(path, kind)
    except UntrainedError:
        return {}
    if "fingerprint" not in checkpoint:
        raise build_resume_error(path, "it is a snapshot, which has no optimizer state", init=path)
    return checkpoint


def read_init_checkpoint(run: Path | None, kind: str) -> Checkpoint:
    """Return the checkpoint of the run directory, snapshot or shipped model `run`; {} for None."""
    if not run:
        return {}
    if not (path := find_checkpoint(str(run))):
        raise InputError(f"--init {describe_missing_run(str(run))}")
    return read_checkpoint(path, kind)


def build_generators(cfg: AnySettings) -> nn.ModuleDict:
    """Return one untrained generator for each target domain of `cfg`."""
    is_one_way = isinstance(cfg, TRASettings) and cfg.mode == "redraw"
    return nn.ModuleDict({domain: cfg.generator() for domain in ("r" if is_one_way else "ri")})


def load_weights(networks: nn.Module, state_dict: dict[str, Any], path: Path) -> None:
    try:
        networks.load_state_dict(state_dict)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip().partition(",")[0]
        raise InputError(
            f"{path}: its weights do not match the layers in models.py ({cause}). "
            f"Train with a new --out, or revert the edit."
        ) from None


# ---- Formats 1 to 3

RENAMED_KEYS = {
    "adam_G": "optimizer_G",
    "adam_D": "optimizer_D",
    "history": "image_pools",
    "real_codes": "latent_codes",
    "looks": "named_styles",
    "data": "fingerprint",
}
RENAMED_SETTINGS = {
    "average": "ema_decay",
    "smooth": "resize_conv",
    "frame": "crop_aspect",
    "border": "crop_margin",
    "smallest": "min_area",
    "drawings": "keep_drawings",
}
RENAMED_MODULES = {
    "enlarge": "upsampling",
    "first": "conv1",
    "second": "conv2",
    "image": "image_encoder",
    "mask": "mask_encoder",
}


def migrate_checkpoint(old: Checkpoint) -> Checkpoint:
    """Return a checkpoint of format 1, 2 or 3 in format 4. Settings that it lacks stay absent."""
    new = {RENAMED_KEYS.get(key, key): value for key, value in old.items()}
    target_aspect = new.pop("aspect", 1.0)
    new["aspects"] = [new.pop("source_aspect", target_aspect), target_aspect]

    for key in new.keys() & {"generators", "G", "D"}:
        new[key] = {
            ".".join(RENAMED_MODULES.get(part, part) for part in name.split(".")): weight
            for name, weight in old[key].items()
        }

    settings = {RENAMED_SETTINGS.get(name, name): value for name, value in old["settings"].items()}
    settings.pop("save_every", None)
    if old["kind"] == "tra":
        # Without `closeup` the mode is "images". With it, the first flag that is set decides.
        modes = {"erase": "redraw", "both_typical": "two-pass", "closeup": "crops"}
        enabled_modes = [mode for flag, mode in modes.items() if settings.pop(flag, False)]
        settings["mode"] = enabled_modes[0] if "crops" in enabled_modes else "images"
    elif (epochs := settings.pop("epochs", 0)) and not settings["steps"] and "data" in old:
        image_counts = re.findall(r"\((\d+) photos", old["data"]["source"] + old["data"]["target"])
        settings["steps"] = math.ceil(epochs * max(map(int, image_counts)) / settings["batch"])
    new["settings"] = settings

    for key, value in new.get("fingerprint", {}).items():
        value = re.sub(r"(\d+) (?:photos|files), checksum", r"\1 files, CRC-32", value)
        new["fingerprint"][key] = value.replace("a file of checksum", "CRC-32")
    if "picked" in new.get("fingerprint", {}):
        new["fingerprint"]["mask values"] = new["fingerprint"].pop("picked")
    return new


# ---- Loading a model by name


def find_checkpoint(run: str) -> Path | None:
    """Return the checkpoint of the run directory, file or shipped model `run`, in that order."""
    paths = [Path(run, "checkpoint.pt"), Path(run), WEIGHTS_DIRECTORY / f"{run.lower()}.pt"]
    return next((path for path in paths if path.is_file()), None)


def describe_missing_run(run: str) -> str:
    shipped_names = ", ".join(sorted(path.stem for path in WEIGHTS_DIRECTORY.glob("*.pt")))
    return f"{run}: no such run directory or checkpoint; the shipped models are {shipped_names}"


def load(
    run: str | Path,
    kind: str,
    reverse: bool = False,
    device: str | None = None,
    plain: bool = False,
) -> Any:
    """Return the trained model of `kind`, "tra" or "sra", from a run directory, file or name.

    For TRA, `run` may be CLASS=RUN, which applies RUN to CLASS in place of its source class.
    For SRA, it may be RUN:STYLE, or a named style of the shipped sky model.
    `reverse` selects the direction r to i, and `plain` disables autocast and channels-last.
    """
    if kind not in ("tra", "sra"):
        raise InputError(f"kind must be 'tra' or 'sra', not {kind!r}")
    if is_image_name(Path(run).name) and not Path(run).is_dir():
        raise InputError(
            f"{run}: expected a model, but this is an image. To take a region's style from an "
            f"image, use --stuff sky --style-from sky=IMAGE"
        )
    load_model = load_tra_model if kind == "tra" else load_sra_model
    return load_model(str(run), reverse, devices.select_device(device), plain)


def load_tra_model(run: str, reverse: bool, device: torch.device, plain: bool) -> tra.Model:
    source_override = ""
    if not find_checkpoint(run) and run.lower() == "car":  # an alias of the car-to-sheep model
        run = "sheep"
    elif not find_checkpoint(run) and "=" in run:
        source_override, _, run = run.partition("=")
    path = find_checkpoint(run)
    if not path:
        raise InputError(describe_missing_run(run))

    checkpoint, cfg, G = load_generators(path, "tra", device, plain)
    source, target = checkpoint["names"]
    if reverse and "i" not in G:
        raise InputError(
            f"--reverse: {run} translates only {source} to {target}. "
            f"--thing instagan has both directions."
        )
    if reverse:
        source, target = target, source
    model_fields = G["i" if reverse else "r"], source_override or source, target, cfg, device
    aspect = checkpoint["aspects"][0 if reverse else 1]

    if cfg.mode == "images":
        return tra.Model(*model_fields)
    if cfg.mode != "redraw":
        return CropModel(*model_fields, aspect)
    codes = checkpoint["latent_codes"].clone() if "latent_codes" in checkpoint else None
    return RedrawModel(*model_fields, aspect, codes)


def load_sra_model(run: str, reverse: bool, device: torch.device, plain: bool) -> sra.Model:
    style_name = None
    path = find_checkpoint(run)
    if not path:  # RUN:STYLE, or only a named style of the shipped sky model
        run_name, _, style_name = run.rpartition(":")
        style_name = style_name.casefold()
        path = find_checkpoint(run_name) if run_name else WEIGHTS_DIRECTORY / "sky.pt"
    if not path:
        raise InputError(describe_missing_run(run))

    checkpoint, cfg, G = load_generators(path, "sra", device, plain)
    named_styles = {} if reverse else checkpoint.get("named_styles", {})  # they are of domain r
    if style_name is not None and style_name not in named_styles:
        style_names = ", ".join(named_styles) or "none"
        raise InputError(
            f"{describe_missing_run(run)}; the styles of {path.name} are {style_names}"
        )

    autoencoders = (G["r"], G["i"]) if reverse else (G["i"], G["r"])
    if cfg.top == 1:  # trained on full images; a sky model is trained on their top rows
        return sra.Model(*autoencoders, cfg, device)
    named_styles = {name: codes.clone() for name, codes in named_styles.items()}  # unmap the file
    return SkyModel(*autoencoders, cfg, device, named_styles, style_name)


def load_generators(
    path: Path, kind: str, device: torch.device, plain: bool
) -> tuple[Checkpoint, Any, dict[str, Any]]:
    """Return the checkpoint at `path`, its settings, and its EMA generators by target domain."""
    checkpoint = read_checkpoint(path, kind, mmap=True)
    cfg = load_saved_config(checkpoint)
    with torch.random.fork_rng(devices=[]):  # initialization must not advance the caller's RNG
        G = build_generators(cfg)
    load_weights(G, checkpoint["generators"], path)
    G.eval().requires_grad_(False).to(device)
    if plain:
        return checkpoint, cfg, dict(G.items())
    return checkpoint, cfg, {domain: devices.accelerate_network(G[domain], device) for domain in G}
