"""Train the demo with all of its losses and without each one, and draw the runs in ablation.png."""

import argparse
import os
import subprocess
import sys
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import compare

from extensions.settings import PRESETS
from readers.errors import InputError
from runtime import config, figures
from runtime.outputs import OutputDirectory
from runtime.system import PROJECT_ROOT, exit_on_input_error

TITLES = {
    "tra": "TRA (InstaGAN) turns cars into sheep.",
    "sra": "SRA (MUNIT) turns day into dusk, in many styles.",
}
CAPTIONS = {
    "baseline": "All losses. Each other column sets the weight of one loss to 0. Red marks the "
    "worst value of each metric.",
    "no-adversarial": "The adversarial loss makes the translation resemble the target domain. "
    "No other loss requires that: see the translation.",
    "no-cycle": "The cycle loss makes the translation invertible. Without it, the cars in the "
    "cycle row lose the colors of the input.",
    "no-identity": "The identity loss makes the sheep-to-car generator leave a car unchanged. "
    "Without it, the identity row distorts the cars.",
    "no-context": "The context loss preserves everything outside the masks. Without it, the "
    "translation changes the colors of the sky and the person.",
    "no-image": "The image loss makes the decoder reconstruct an image from its own content and "
    "style codes: see the reconstruction.",
    "no-content": "The content loss makes the translation keep the content code of the input. "
    "The demo's images change little, but content_l1 rises.",
    "no-style": "The style loss makes the decoder use the style code. Without it, the three "
    "styles differ less.",
}


def plan_runs(kind: str, root: Path, seed: int, steps: int) -> dict[Path, list[str]]:
    """Return the arguments of train.py by run directory: the baseline, and one run per loss."""
    cfg = PRESETS[kind]["demo"]
    # After an edit of the method, the earlier runs are no valid baseline and must not be resumed.
    sources = [(PROJECT_ROOT / f"{name}.py").read_bytes() for name in ("data", "models", kind)]
    directory = root / f"{kind}-{zlib.crc32(repr([cfg, seed, sources]).encode()):08x}"
    arguments = [kind, "--seed", str(seed), "--steps", str(steps)]
    plan = {directory / "baseline": arguments}
    for name, weight in asdict(cfg).items():
        if name.startswith("lambda_") and weight and not config.find_unused_flag(cfg, {name: 1}):
            run_name = name.replace("lambda_", "no-", 1)
            plan[directory / run_name] = [*arguments, config.get_flag_name(name), "0"]
    return plan


def train_run(directory: Path, arguments: list[str]) -> None:
    """Start or resume a run in a process with one thread, and print its progress lines."""
    command = [sys.executable, str(PROJECT_ROOT / "train.py"), *arguments, "--out", str(directory)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        for line in process.stdout or []:
            if line.startswith(b"step"):
                print(f"{arguments[0]} {directory.name}: {line.decode().strip()}")
    if process.returncode:
        raise InputError(f"{directory}: train.py exited with status {process.returncode}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flag = parser.add_argument
    add_flag("kind", nargs="?", choices=list(TITLES), help="only this model (default: both)")
    add_flag("--steps", type=int, default=600, help="training steps per run (default: 600)")
    add_flag("--seed", type=int, default=0, help="random seed of every run (default: 0)")
    add_flag("--out", type=Path, default="runs/ablation", help="(default: runs/ablation)")
    args = parser.parse_args(argv)
    kinds = [args.kind] if args.kind else list(TITLES)
    plans = {kind: plan_runs(kind, args.out, args.seed, args.steps) for kind in kinds}
    jobs = {directory: flags for plan in plans.values() for directory, flags in plan.items()}

    with exit_on_input_error():
        with ThreadPoolExecutor(os.process_cpu_count()) as pool:
            list(pool.map(train_run, jobs, jobs.values()))
        rows = []
        for kind, plan in plans.items():
            runs, step = compare.load_runs(list(plan))
            compare.print_table(runs, step)
            title = f"{TITLES[kind]} What does each loss do? (step {step}, seed {args.seed})"
            rows.append([compare.draw_comparison(runs, title, CAPTIONS)])
        path = args.out / "ablation.png"
        OutputDirectory(args.out).save_image(figures.draw_grid(rows), path, {"ablation"})
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
