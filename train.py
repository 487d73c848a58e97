"""Train TRA, which translates things to another class, or SRA, which restyles stuff.

This file has the flags and the training loop. One training step is `tra.step` or `sra.step`.
"""

import argparse
import copy
import math
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

import scenes
import sra
import tra
from data import Photos
from extensions import crops, redraw, styles
from extensions.settings import PRESETS, AnySettings, SRASettings
from readers.errors import InputError
from readers.labels import normalize_name
from readers.matching import LabeledDataset, find_dataset
from runtime import checkpoints, config, devices, figures, system
from runtime.checkpoints import Checkpoint
from runtime.outputs import OutputDirectory
from training import metrics
from training.datasets import Batch, TrainingData, build_sra_data, build_tra_data
from training.logger import Logger

SYNTHETIC_LABELS = "scenes/annotations/panoptic_val2017.json"  # the last file that scenes.py writes
MAX_CONSECUTIVE_SKIPPED_STEPS = 20
SAVE_INTERVAL = 120  # seconds between checkpoints of up to SAVE_INTERVAL_BYTES
SAVE_INTERVAL_BYTES = 100_000_000  # for a larger checkpoint, the interval grows in proportion

# ---- The training state


class FiniteGradientAdam(torch.optim.Adam):
    """Adam that skips an update whose gradients contain NaN or infinity, and counts those."""

    def __init__(self, networks: nn.Module, cfg: AnySettings, fused: bool) -> None:
        betas = 0.5, cfg.beta2
        super().__init__(
            networks.parameters(), cfg.lr, betas, weight_decay=cfg.weight_decay, fused=fused
        )
        self.skipped_count = 0

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        parameters = self.param_groups[0]["params"]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if nn.utils.get_total_norm(gradients, foreach=self.defaults["fused"]).isfinite():
            super().step()
        else:
            self.skipped_count += 1

    def load_moments(self, state_dict: dict[str, Any]) -> None:
        """Load a state that was saved on any device, and keep this optimizer's options."""
        self.load_state_dict(state_dict | {"param_groups": self.state_dict()["param_groups"]})
        # The fused kernel requires each moment to have the memory format of its parameter.
        for parameter, state in self.state.items():
            for moment in ("exp_avg", "exp_avg_sq"):
                state[moment] = torch.empty_like(parameter).copy_(state[moment])


class Trainer:
    """The networks, optimizers and image pools of a run. All are keyed by domain, "i" or "r".

    `plain` disables every speed optimization, and `compiled` enables torch.compile.
    """

    def __init__(
        self, cfg: AnySettings, device: torch.device, plain: bool = False, compiled: bool = False
    ) -> None:
        self.cfg = cfg
        self.device = device
        self.compiled = compiled
        self.step = 0

        torch.manual_seed(cfg.seed)
        self.G = checkpoints.build_generators(cfg).to(device)
        self.D = nn.ModuleDict({domain: cfg.discriminator() for domain in self.G}).to(device)
        pool_size = 0 if isinstance(cfg, SRASettings) else cfg.history
        self.image_pools = {domain: tra.History(pool_size) for domain in self.D}

        # A step calls these wrappers, which share their weights with G and D.
        self.wrapped_G = self.G if plain else self.wrap_networks(self.G)
        self.wrapped_D = self.D if plain else self.wrap_networks(self.D)
        self.ema_generators = copy.deepcopy(self.G) if cfg.ema_decay else self.G
        fused = not plain and device.type != "mps"  # fused Adam is untested on MPS
        self.optimizer_G = FiniteGradientAdam(self.G, cfg, fused)
        self.optimizer_D = FiniteGradientAdam(self.D, cfg, fused)

    def wrap_networks(self, networks: nn.ModuleDict) -> nn.ModuleDict:
        wrap = partial(devices.accelerate_network, device=self.device, compiled=self.compiled)
        return nn.ModuleDict({domain: wrap(network) for domain, network in networks.items()})

    def train_step(self, batch: Batch) -> dict[str, float]:
        """Train on `batch`. Return the losses, and the number of skipped updates."""
        self.step += 1
        torch.manual_seed(hash((self.cfg.seed, self.step)))  # so that a resumed run is identical
        self.optimizer_G.skipped_count = 0
        self.optimizer_D.skipped_count = 0
        if self.compiled:  # CUDA graphs may now reuse the memory of the previous step
            torch.compiler.cudagraph_mark_step_begin()
        losses = self.update_networks({key: value.to(self.device) for key, value in batch.items()})
        if self.cfg.ema_decay:
            self.update_ema()
        skipped_count = self.optimizer_G.skipped_count + self.optimizer_D.skipped_count
        return {name: float(loss) for name, loss in losses.items()} | {"skipped": skipped_count}

    def update_networks(self, batch: Batch) -> tra.Losses:
        """Call the step of `cfg.mode`. "images" is the paper's: see extensions/settings.py."""
        cfg = self.cfg
        state = self.wrapped_G, self.wrapped_D, self.optimizer_G, self.optimizer_D
        if isinstance(cfg, SRASettings):
            return sra.step(*state, batch, cfg)
        augment = crops.apply_diff_augment if cfg.augment else tra.apply_no_augmentation
        if cfg.mode == "redraw":
            return redraw.step(*state, self.image_pools, batch, cfg, augment)
        tra_step = partial(tra.step, *state, self.image_pools, augment=augment)
        return tra_step(batch, cfg) if cfg.mode == "images" else crops.step(tra_step, batch, cfg)

    def update_ema(self) -> None:
        """Update the EMA weights. The decay warms up as 1 - 9 / (step + 8), up to `ema_decay`."""
        decay = min(self.cfg.ema_decay, 1 - 9 / (self.step + 8))
        update_parameters = get_ema_multi_avg_fn(decay)
        update_parameters(list(self.ema_generators.parameters()), list(self.G.parameters()), None)
        for ema_buffer, buffer in zip(self.ema_generators.buffers(), self.G.buffers()):
            ema_buffer.copy_(buffer)  # G has buffers only after an edit, such as batch norm

    def load_initial_weights(self, checkpoint: Checkpoint, path: Path) -> None:
        """Start G from the EMA weights of `checkpoint`, and D from its weights if it has them."""
        checkpoints.load_weights(self.G, checkpoint["generators"], path)  # step 1 copies G to EMA
        if "D" in checkpoint:
            checkpoints.load_weights(self.D, checkpoint["D"], path)
        print(f"Loaded {'G and D' if 'D' in checkpoint else 'G'} from {path}.")

    def state_dict(self) -> Checkpoint:
        image_pools = {
            domain: [[tensor[0] for tensor in fake] for fake in pool.buffer]
            for domain, pool in self.image_pools.items()
        }
        return {
            "step": self.step,
            "image_pools": image_pools,
            "generators": self.ema_generators.state_dict(),
            "G": self.G.state_dict(),
            "D": self.D.state_dict(),
            "optimizer_G": self.optimizer_G.state_dict(),
            "optimizer_D": self.optimizer_D.state_dict(),
        }

    def load_state_dict(self, checkpoint: Checkpoint, path: Path) -> None:
        self.step = checkpoint["step"]
        for domain, samples in checkpoint["image_pools"].items():
            fakes = [Photos(x[None], masks[None], present[None]) for x, masks, present in samples]
            self.image_pools[domain].buffer = [fake.to(self.device) for fake in fakes]
        checkpoints.load_weights(self.ema_generators, checkpoint["generators"], path)
        checkpoints.load_weights(self.G, checkpoint["G"], path)
        checkpoints.load_weights(self.D, checkpoint["D"], path)
        self.optimizer_G.load_moments(checkpoint["optimizer_G"])
        self.optimizer_D.load_moments(checkpoint["optimizer_D"])


# ---- The training loop


class Run:
    """A trainer, its data, and the files in its run directory."""

    def __init__(
        self, directory: Path, trainer: Trainer, training_data: TrainingData, provenance: Checkpoint
    ) -> None:
        self.directory = directory
        self.checkpoint_path = directory / "checkpoint.pt"
        self.trainer = trainer
        self.training_data = training_data
        self.provenance = provenance  # see `config.get_provenance`
        self.save_time = time.monotonic()
        self.saved_step = trainer.step

    def train_until(self, last_step: int, prefetch: bool) -> None:
        """Train up to `last_step`. On a termination signal, save the current step and exit."""
        trainer = self.trainer
        if trainer.step == 0:
            # Load the evaluation images now, so that the checkpoint lists the unreadable ones.
            self.training_data.get_batch(0, metrics.SAMPLE_COUNT)
            self.save_checkpoint()  # this marks the directory as a run, and tests it for writing
        logger = Logger(self.directory / "log.csv", trainer.step, last_step)
        steps = range(trainer.step, last_step)
        consecutive_skips = 0
        is_snapshot_due = False  # it stays due through skipped steps

        with closing(logger), system.defer_signals() as signals:
            for batch in devices.iterate_batches(self.training_data.get_batch, steps, prefetch):
                losses = trainer.train_step(batch)
                logger.add_row(trainer.step, losses)
                is_last_step = trainer.step == last_step
                is_snapshot_due |= is_last_step or trainer.step % trainer.cfg.snapshot_every == 0

                consecutive_skips = consecutive_skips + 1 if losses["skipped"] else 0
                if consecutive_skips >= (1 if is_last_step else MAX_CONSECUTIVE_SKIPPED_STEPS):
                    raise self.build_divergence_error("the gradients are not finite")
                if consecutive_skips:  # the run may be diverging, so keep the previous checkpoint
                    continue

                is_interrupted = bool(signals)
                if is_snapshot_due or is_interrupted or self.is_checkpoint_due():
                    logger.flush_rows()
                    self.save_checkpoint()
                    logger.save_plot(self.directory / "losses.png")
                if is_snapshot_due:
                    self.save_snapshot()
                if is_snapshot_due or is_interrupted:
                    self.evaluate_generators()
                is_snapshot_due = False
                if is_interrupted and not is_last_step:
                    print(
                        f"Interrupted: saved {self.checkpoint_path} at step {trainer.step}. "
                        f"Run the same command to resume."
                    )
                    sys.exit(128 + signals[0])

    def build_divergence_error(self, cause: str) -> InputError:
        return InputError(
            f"step {self.trainer.step}: {cause}. The checkpoint of step {self.saved_step} is kept."
        )

    def is_checkpoint_due(self) -> bool:
        size_factor = max(1, self.checkpoint_path.stat().st_size / SAVE_INTERVAL_BYTES)
        return time.monotonic() - self.save_time > SAVE_INTERVAL * size_factor

    def build_metadata(self) -> Checkpoint:
        """Return what inference needs in addition to the weights."""
        trainer = self.trainer
        training_data = self.training_data
        metadata = {
            "kind": trainer.cfg.kind,
            "settings": asdict(trainer.cfg),
            "step": trainer.step,
            "names": [training_data.i.name, training_data.r.name],
            "aspects": list(training_data.aspects),
        }
        if training_data.pca_encoder:  # only in mode redraw
            metadata["latent_codes"] = training_data.pca_encoder.latent_codes
        # A sky model has one named style per subdirectory of --target.
        if training_data.style_paths and isinstance(trainer.cfg, SRASettings):
            G: Any = trainer.ema_generators
            model = sra.Model(G["i"], G["r"], trainer.cfg, trainer.device)
            style_images = training_data.load_style_images()
            metadata["named_styles"] = styles.find_named_styles(model, style_images)
        return metadata

    def save_checkpoint(self) -> None:
        # The weights before a norm layer can diverge while every gradient stays finite.
        max_weight = nn.utils.get_total_norm(self.trainer.G.parameters(), torch.inf)
        if not max_weight < torch.finfo(torch.half).max:  # it would overflow in a snapshot
            raise self.build_divergence_error(f"the weights have diverged to {max_weight:.0e}")
        checkpoint = self.build_metadata() | self.trainer.state_dict() | self.provenance
        unreadable = sorted(self.training_data.get_unreadable_names() | {*checkpoint["unreadable"]})
        checkpoint["unreadable"] = unreadable
        checkpoint["fingerprint"] = self.training_data.compute_fingerprint(unreadable)
        checkpoints.write_checkpoint(self.checkpoint_path, checkpoint)
        self.save_time = time.monotonic()
        self.saved_step = self.trainer.step

    def save_snapshot(self) -> None:
        """Save only the EMA generators, in float16. The shipped models are such snapshots."""
        weights = self.trainer.ema_generators.state_dict()
        weights = {name: weight.cpu().half().contiguous() for name, weight in weights.items()}
        path = self.directory / "snapshots" / f"{self.trainer.step:07}.pt"
        checkpoints.write_checkpoint(path, self.build_metadata() | {"generators": weights})

    def evaluate_generators(self) -> None:
        """Write the preview and the metrics of the EMA generators at the current step."""
        trainer = self.trainer
        G = trainer.ema_generators.eval()
        metrics.save_evaluation(self.directory, trainer.step, G, self.training_data, trainer.device)
        G.train()


# ---- The command line


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    epilog = "For the options, run train.py tra --help or train.py sra --help."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    subparsers = parser.add_subparsers(dest="kind", required=True)

    tra_parser = subparsers.add_parser("tra", help="things (InstaGAN)")
    add_flag = tra_parser.add_argument_group("data").add_argument
    add_path = partial(add_flag, type=Path, metavar="PATH")
    add_list = partial(add_flag, action="append", default=[])
    add_path("--data", help="a COCO JSON, a dataset's root directory, or the images for --mask")
    add_path("--images", help="the image directory of --data, if it is elsewhere")
    add_path("--target-data", help="a separate dataset for the target class")
    add_list("--mask", type=system.parse_name_value, metavar="CLASS=DIR", help="a class's masks")
    add_flag("--source", default="car", metavar="CLASS", help="domain i (default: car)")
    add_flag("--target", default="sheep", metavar="CLASS", help="domain r (default: sheep)")
    add_list("--after", metavar="RUN", help="train on images that these models have translated")

    sra_parser = subparsers.add_parser("sra", help="stuff (MUNIT)")
    add_path = partial(sra_parser.add_argument_group("data").add_argument, type=Path, metavar="DIR")
    add_path("--source", help="domain i: images in the style of those that you will translate")
    add_path("--target", help="domain r: images in the styles to generate")
    sra_parser.set_defaults(after=[])

    for kind, subparser in (("tra", tra_parser), ("sra", sra_parser)):
        add_flag = subparser.add_argument_group("run").add_argument
        add_switch = partial(add_flag, action="store_true")
        add_flag("--preset", choices=PRESETS[kind], help="(default: standard; demo with no data)")
        add_path = partial(add_flag, type=Path)
        add_path("--init", metavar="RUN", help="fine-tune a run, a snapshot or a shipped model")
        add_path("--out", metavar="DIR", help="(default: runs/KIND-SOURCE-TARGET-PRESET)")
        add_switch("--check", help="do not train: read every file, and write check.jpg")
        add_flag("--device", help="cpu, cuda or mps (default: the fastest available)")
        add_switch("--plain", help="float32 only: disable every speed optimization")
        add_switch("--compile", help="use torch.compile, for a long run on a GPU")
        config.add_setting_flags(subparser, kind)

    args = parser.parse_args(argv)
    if args.kind == "sra" and bool(args.source) != bool(args.target):
        parser.error("sra needs both --source and --target, or neither")
    if args.kind == "tra" and not args.data and (args.mask or args.images or args.target_data):
        parser.error("--mask, --images and --target-data need --data, the dataset of the source")
    if args.plain and args.compile:
        parser.error("--compile is a speed optimization, and --plain disables those")
    args.is_synthetic = not (args.data if args.kind == "tra" else args.source)
    args.explicit_preset = args.preset
    if not args.preset and not args.init:
        args.preset = "demo" if args.is_synthetic else "standard"
    args.out = args.out or get_default_directory(args)
    return args


def get_default_directory(args: argparse.Namespace) -> Path:
    """Return runs/KIND-SOURCE-TARGET-PRESET, with a suffix for --init and for each --after."""
    if args.kind == "tra":
        domain_names = [args.source, args.target]
    elif args.is_synthetic:
        domain_names = ["day", "dusk"]
    else:
        domain_names = [args.source.resolve().name, args.target.resolve().name]
    suffixes = [args.preset, args.init and f"from-{args.init.stem}"]
    suffixes += [f"after-{Path(run).stem}" for run in args.after]
    name = "-".join([args.kind, *domain_names, *filter(None, suffixes)]).lower()
    return Path("runs", "".join(character if character.isalnum() else "-" for character in name))


def format_usage_command(args: argparse.Namespace, training_data: TrainingData) -> str:
    """Return a piit.py command that shows the output of the run's own generator."""
    cfg = training_data.i.cfg
    source = training_data.representatives.get("i", training_data.i)
    image = next(path for path in source.paths if source.get_sample_status(path) == "kept")
    argv = ["--image", image, *training_data.source_flags]
    if args.is_synthetic and args.source in (None, "car"):  # the validation split has only cars
        labels = args.out / SYNTHETIC_LABELS
        argv = ["--image", args.out / "scenes/val2017", "--annotations", labels]

    if isinstance(cfg, SRASettings):
        is_paper_model = cfg.top == 1  # otherwise it is a sky model, trained on the top rows
        if not is_paper_model:  # it needs a sky mask, which its training images do not have
            argv = ["--image", "examples/street.png"]
        region = "all" if is_paper_model and not args.is_synthetic else "sky"
        argv += ["--stuff", f"{region}={args.out}", "--styles", 3]
    else:
        runs = [*args.after, args.out]
        models = [checkpoints.load(run, "tra", device="cpu") for run in runs]
        is_paper_model = not any(isinstance(model, redraw.RedrawModel) for model in models)
        argv += [argument for run in runs for argument in ("--thing", run)]
    argv += ["--paper"] if is_paper_model else []
    return system.format_command("piit", "piit.py", *argv, "--out", args.out / "translations")


def load_training_data(args: argparse.Namespace, cfg: AnySettings) -> TrainingData:
    synthetic_root = args.out / "scenes"
    if args.is_synthetic and not (args.out / SYNTHETIC_LABELS).exists():
        scenes.write_dataset(synthetic_root)
    if isinstance(cfg, SRASettings):
        source = args.source or synthetic_root / "day"
        return build_sra_data(cfg, source, args.target or synthetic_root / "dusk")

    source, target = find_tra_datasets(args, args.data or synthetic_root)
    after = [checkpoints.load(run, "tra", device="cpu") for run in args.after]  # for data loading
    return build_tra_data(cfg, (args.source, source), (args.target, target), after)


def find_tra_datasets(
    args: argparse.Namespace, root: Path
) -> tuple[LabeledDataset, LabeledDataset]:
    """Return the datasets of the source and the target class, which may be the same object."""

    def get_class_masks(name: str) -> tuple[tuple[str, str], ...]:
        return tuple(mask for mask in args.mask if normalize_name(mask[0]) == normalize_name(name))

    source_masks = get_class_masks(args.source)
    target_masks = get_class_masks(args.target)
    if unexpected_masks := set(args.mask) - {*source_masks, *target_masks}:
        name, path = min(unexpected_masks)
        raise InputError(
            f"--mask {name}={path}: expected the --source {args.source} or --target {args.target}"
        )

    source = find_dataset(root, args.images, source_masks, args.source)
    if args.target_data:
        target = find_dataset(args.target_data, None, target_masks, args.target)
    elif args.mask:
        target = find_dataset(root, args.images, target_masks, args.target)
    else:
        target = source
    is_shared = source.labels.resolve() == target.labels.resolve()
    # With a --mask for each class, DIR:VALUE can select different values of the same files.
    if is_shared and source.classes != target.classes and not (source_masks and target_masks):
        raise InputError(
            f"{source.labels}: these masks cannot be both {args.source} and {args.target}. "
            f"Pass the target's images as --target-data."
        )
    return source, target


def check_data(args: argparse.Namespace) -> None:
    """Read every file, and write training samples to check.jpg."""
    cfg = config.build_config(args, checkpoints.read_init_checkpoint(args.init, args.kind))
    output_directory = OutputDirectory(args.out)
    path = args.out / "check.jpg"
    output_directory.check_overwrites([(path, {"check"})])
    training_data = load_training_data(args, cfg)
    for domain in (training_data.i, training_data.all_targets or training_data.r):
        print(f"{domain.name}: {domain.check_images(args.limit or 0)}")
    rows = []
    for step in range(3):
        batch = training_data.get_batch(step, batch_size=10, with_codes=False)
        rows += [(name.replace("_", " "), samples) for name, samples in batch.items()]
    output_directory.save_image(figures.draw_labeled_rows(rows), path, {"check"})
    print(f"Training samples: {path}")


def run_training(args: argparse.Namespace) -> None:
    """Start a new run, or resume one with the settings of its checkpoint."""
    device = devices.select_device(args.device)
    checkpoint = checkpoints.read_resume_checkpoint(args.out, args.kind)
    if checkpoint:
        cfg = config.load_resume_config(args, checkpoint)
        provenance = config.get_provenance(checkpoint)
    else:
        initial = checkpoints.read_init_checkpoint(args.init, args.kind)
        cfg = config.build_config(args, initial)
        provenance = config.get_provenance({"preset": args.preset or "none", "init": args.init})
    base = f"preset {args.preset}" if args.preset and not checkpoint else "checkpoint"
    print(f"The {base} and the flags override these defaults: {config.format_overrides(cfg)}")

    training_data = load_training_data(args, cfg)
    if checkpoint:
        fingerprint = training_data.compute_fingerprint(provenance["unreadable"])
        config.check_resumable(args.out, checkpoint["fingerprint"], fingerprint)
    for symbol, domain in (("i", training_data.i), ("r", training_data.r)):
        print(f"Domain {symbol} is {domain.name}: {len(domain.paths)} images.")

    epoch_length = max(len(training_data.i.paths), len(training_data.r.paths))
    last_step = cfg.steps or math.ceil(cfg.epochs * epoch_length / cfg.batch)
    if checkpoint and checkpoint["step"] >= last_step:
        print(
            f"{args.out} has already trained for {checkpoint['step']} steps. "
            f"Raise --steps to resume it, or use a new --out."
        )
    else:
        trainer = Trainer(cfg, device, args.plain, args.compile)
        if checkpoint:
            trainer.load_state_dict(checkpoint, args.out)
            checkpoint.clear()  # free its copy of every weight
        elif initial:
            trainer.load_initial_weights(initial, args.init)
            initial.clear()
        print(f"Training on {device}, from step {trainer.step}, in {args.out}.")
        prefetch = device.type == "cuda" and not args.plain
        Run(args.out, trainer, training_data, provenance).train_until(last_step, prefetch)
    print(f"To use it:\n{format_usage_command(args, training_data)}")


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    with (
        system.exit_on_input_error(),
        system.lock_directory(args.out),
        devices.configure_process(args.plain, args.compile),
    ):
        if args.check:
            check_data(args)
        else:
            run_training(args)


if __name__ == "__main__":
    main()
