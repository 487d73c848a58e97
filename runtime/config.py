"""The configuration of a run: one flag per setting, and the validation of their values."""

import argparse
import ast
import inspect
import re
from collections import defaultdict
from dataclasses import asdict, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from extensions.settings import PRESETS, AnySettings, SRASettings
from readers.errors import InputError

# ---- Flags

COMMON_SETTINGS = {"steps", "epochs", "batch", "size", "lr", "seed", "limit", "snapshot_every"}


def get_flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_flag(name: str, value: object) -> str:
    """Return the command-line form of a setting, such as `--lr 0.001` or `--no-flip`."""
    if isinstance(value, bool):
        return get_flag_name(name if value else f"no_{name}")
    return f"{get_flag_name(name)} {value}"


def format_overrides(cfg: AnySettings) -> str:
    """Return the flags for the settings of `cfg` that differ from the dataclass defaults."""
    defaults = asdict(type(cfg)())
    overrides = [item for item in asdict(cfg).items() if item not in defaults.items()]
    return " ".join(format_flag(name, value) for name, value in overrides) or "none"


def read_field_comments(settings_class: type) -> dict[str, str]:
    """Return the trailing comment of each field of `settings_class` and of its base classes."""
    classes = filter(is_dataclass, settings_class.__mro__)
    return dict(re.findall(r"(?m)^    (\w+):.*  # (.*)", "".join(map(inspect.getsource, classes))))


def format_defaults(name: str, presets: dict[str, Any]) -> str:
    """Return the value of the setting `name` in each preset, as in `paper: 1; demo, small: 2`."""
    presets_by_value = defaultdict(list)
    for preset, cfg in presets.items():
        value = getattr(cfg, name)
        presets_by_value[f"{value:g}" if isinstance(value, float) else str(value)].append(preset)
    if len(presets_by_value) == 1:
        return f"all presets: {next(iter(presets_by_value))}"
    return "; ".join(f"{', '.join(names)}: {value}" for value, names in presets_by_value.items())


def add_setting_flags(parser: argparse.ArgumentParser, kind: str) -> None:
    """Add one flag to `parser` for each setting of the model `kind`, "tra" or "sra"."""
    settings_class = type(PRESETS[kind]["paper"])
    paper_names = {field.name for field in fields(settings_class.__bases__[0])}
    comments = read_field_comments(settings_class)
    common_group = parser.add_argument_group("common settings")
    loss_group = parser.add_argument_group("loss weights")
    paper_group = parser.add_argument_group("the paper's other settings")
    extension_group = parser.add_argument_group("the settings of our extensions")

    for field in fields(settings_class):
        if field.name in COMMON_SETTINGS:
            group = common_group
        elif field.name.startswith("lambda_"):
            group = loss_group
        else:
            group = paper_group if field.name in paper_names else extension_group

        options: dict[str, Any]
        if field.type is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif get_origin(field.type) is Literal:
            options = {"choices": get_args(field.type)}
        else:
            parse_value = field.type if field.type in (int, float, str) else ast.literal_eval
            options = {"type": parse_value, "metavar": "N"}
        help_text = f"{comments.get(field.name, '')} ({format_defaults(field.name, PRESETS[kind])})"
        group.add_argument(get_flag_name(field.name), help=help_text.replace("%", "%%"), **options)


def get_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that the command line sets explicitly."""
    names = [field.name for field in fields(PRESETS[args.kind]["paper"])]
    overrides = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if "epochs" in overrides:
        overrides.setdefault("steps", 0)
    return overrides


# ---- The configuration of a new run, and of a resumed one

RESUMABLE_SETTINGS = {"steps", "epochs", "snapshot_every"}  # these may change when a run resumes
G_SETTINGS = {"width", "max_width", "blocks", "kernel", "depth", "mask_width", "resize_conv"}
D_SETTINGS = {"d_width", "d_depth", "scales"}


def build_config(args: argparse.Namespace, initial: dict[str, Any]) -> Any:
    """Return the validated settings of a new run. `initial` is the checkpoint of --init, or {}.

    The flags override the preset or, if there is none, the settings of `initial`.
    """
    base = PRESETS[args.kind][args.preset] if args.preset else load_saved_config(initial)
    overrides = get_overrides(args)
    cfg = replace(base, **overrides)
    if initial:
        check_architecture(args.init, initial, cfg)
    validate_config(cfg)
    if name := find_unused_flag(cfg, overrides):
        cause = f"--steps {cfg.steps}" if name == "epochs" else f"--mode {cfg.mode}"
        raise InputError(f"{format_flag(name, overrides[name])} has no effect with {cause}")
    return cfg


def load_saved_config(checkpoint: dict[str, Any]) -> Any:
    """Return the settings of `checkpoint`. A field added since it was saved has its default."""
    settings_class = type(PRESETS[checkpoint["kind"]]["paper"])
    names = {field.name for field in fields(settings_class)} & checkpoint["settings"].keys()
    return settings_class(**{name: checkpoint["settings"][name] for name in names})


def check_architecture(init: Path, checkpoint: dict[str, Any], cfg: AnySettings) -> None:
    """Raise an InputError unless the networks of `cfg` can load `checkpoint`, that of `init`."""
    saved = asdict(load_saved_config(checkpoint))
    current = asdict(cfg)
    names = G_SETTINGS | D_SETTINGS if "D" in checkpoint else G_SETTINGS
    if "redraw" in (saved.get("mode"), current.get("mode")):  # its G has another input, and no G_i
        names = names | {"mode"}
    if differences := format_differences(select_flags(saved, names), select_flags(current, names)):
        raise InputError(f"--init {init} cannot change the architecture: {differences}")


def get_provenance(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the entries that a run passes from one checkpoint to the next. Old ones lack some."""
    return {
        "preset": checkpoint.get("preset"),
        "init": str(checkpoint.get("init") or "none"),
        "unreadable": checkpoint.get("unreadable", []),
    }


def load_resume_config(args: argparse.Namespace, checkpoint: dict[str, Any]) -> Any:
    """Return the settings of `checkpoint`. The flags may change only the RESUMABLE_SETTINGS."""
    saved_cfg = load_saved_config(checkpoint)
    overrides = get_overrides(args)
    saved = asdict(saved_cfg) | get_provenance(checkpoint)
    current = overrides | {"preset": args.explicit_preset, "init": args.init and str(args.init)}
    names = {name for name in current if current[name] is not None} - RESUMABLE_SETTINGS
    check_resumable(args.out, select_flags(saved, names), select_flags(current, names))
    if changed_names := sorted(asdict(saved_cfg).keys() ^ checkpoint["settings"].keys()):
        print(f"Settings added or removed since this run started: {', '.join(changed_names)}")
    cfg = replace(saved_cfg, **overrides)
    validate_ranges(cfg)
    return cfg


def select_flags(settings: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {get_flag_name(name): value for name, value in settings.items() if name in names}


def format_differences(saved: dict[str, Any], current: dict[str, Any]) -> str:
    """Describe each key that has different values in `saved` and `current`. Return "" for none."""
    return "; ".join(
        f"{name} is {value}, but the checkpoint has {saved[name]}"
        for name, value in current.items()
        if saved.get(name) not in (value, None)
    )


def check_resumable(run_directory: Path, saved: dict[str, Any], current: dict[str, Any]) -> None:
    if differences := format_differences(saved, current):
        raise build_resume_error(run_directory, differences, init=run_directory)


def build_resume_error(run_directory: Path, cause: str, init: Path) -> InputError:
    advice = f"Use a new --out, with --init {init} to keep the weights."
    return InputError(f"cannot resume {run_directory}: {cause}. {advice}")


# ---- Validation

# Any other number must not be negative, unless its default is.
POSITIVE_SETTINGS = """epochs batch size instances per_round width blocks kernel depth mask_width
    d_width d_depth scales snapshot_every""".split()
MIN_VALUES = dict.fromkeys(POSITIVE_SETTINGS, 1.0) | {"top": 0.05}
MAX_VALUES = {"size": 2048, "width": 512, "d_width": 512, "kernel": 7, "depth": 6, "d_depth": 6}
MAX_VALUES |= {"scales": 4, "code": 64, "crop_aspect": 4, "crop_margin": 1, "top": 1, "seed": 2**31}
MAX_DECAYS = {"beta2": 0.9999, "ema_decay": 0.9999}
CROP_SETTINGS = {"crop_aspect", "crop_margin", "min_area", "typical", "keep_drawings"}


def find_unused_flag(cfg: AnySettings, overrides: dict[str, Any]) -> str | None:
    """Return a setting that `overrides` enables but that has no effect under `cfg`, if any."""
    if isinstance(cfg, SRASettings):
        return None
    unused_names = set(CROP_SETTINGS) if cfg.mode == "images" else {"instances", "per_round"}
    if cfg.mode != "redraw":
        unused_names |= {"code", "lambda_redraw"}
    if cfg.steps:
        unused_names.add("epochs")
    return next((name for name, value in overrides.items() if value and name in unused_names), None)


def validate_ranges(cfg: AnySettings) -> None:
    min_values = MIN_VALUES | {"steps": int(cfg.kind == "sra")}  # only TRA has --epochs
    for field in fields(cfg):
        if field.type in (int, float) and not str(field.default).startswith("-"):
            value = getattr(cfg, field.name)
            minimum = min_values.get(field.name, 0)
            maximum = (MAX_VALUES | MAX_DECAYS).get(field.name, 1e9)
            if not minimum <= value <= maximum:
                flag = format_flag(field.name, value)
                raise InputError(f"{flag}: the value must be from {minimum:g} to {maximum:g}")


def validate_config(cfg: AnySettings) -> None:
    validate_ranges(cfg)
    if cfg.kernel % 2 == 0:
        raise InputError(f"--kernel {cfg.kernel}: the value must be odd")
    if isinstance(cfg, SRASettings):
        stride = 4
        min_size = 8 * 2**cfg.scales
    else:
        stride = 2**cfg.depth
        min_size = max(3 * 2**cfg.d_depth + 8, 2 * stride)
    if cfg.size % stride or cfg.trim % stride or cfg.size - cfg.trim < min_size:
        raise InputError(
            f"--size {cfg.size} --trim {cfg.trim}: these networks need multiples of {stride} "
            f"that leave a crop of at least {min_size} pixels"
        )

    if isinstance(cfg, SRASettings) or cfg.mode != "redraw":
        return
    if cfg.lambda_cycle or cfg.lambda_identity:
        raise InputError(
            "--mode redraw has no G_i, so it needs --lambda-cycle 0 --lambda-identity 0"
        )
    if cfg.code and not (cfg.typical and cfg.batch > 1 and cfg.trim == cfg.lambda_context == 0):
        raise InputError(
            f"--code {cfg.code} needs --typical 1 or more, --batch 2 or more, --trim 0, "
            f"and --lambda-context 0, because the code replaces the source mask"
        )
