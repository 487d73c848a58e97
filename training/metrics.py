"""The metrics and the preview of the EMA generators, on a fixed sample of the training data.

No metric depends on the loss weights, so each also measures a run that lacks its loss. As in
log.csv, a name ends in the target domain of its direction: `cycle_l1_r` is for i to r and back.
"""

from contextlib import closing
from itertools import combinations
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import sra
import tra
from data import Photos
from extensions.redraw import MaskedGenerator
from runtime.figures import draw_labeled_rows
from training.datasets import TrainingData
from training.logger import Table

SAMPLE_COUNT = 8  # per domain
STYLE_COUNT = 3  # fixed style codes per sample

Evaluation = tuple[dict[str, Tensor], list[tuple[str, Any]]]  # metrics, and labeled preview rows


@torch.no_grad()
def save_evaluation(
    run_directory: Path, step: int, G: Any, training_data: TrainingData, device: torch.device
) -> None:
    """Write previews/STEP.jpg and a row of metrics.csv for the generators `G`, keyed by domain."""
    evaluate = evaluate_tra if training_data.i.cfg.kind == "tra" else evaluate_sra
    metrics: dict[str, float] = {}
    preview_rows = []
    for source, target in tra.DIRECTIONS:
        if target in G:
            values, rows = evaluate(G, source, target, training_data, device)
            metrics |= {f"{name}_{target}": float(value) for name, value in values.items()}
            source_name, target_name = (getattr(training_data, d).name for d in (source, target))
            preview_rows += [(label.format(source_name, target_name), row) for label, row in rows]
    (run_directory / "previews").mkdir(exist_ok=True)
    draw_labeled_rows(preview_rows).save(run_directory / f"previews/{step:07}.jpg", quality=90)
    with closing(Table(run_directory / "metrics.csv", step - 1)) as table:
        table.add_row(step, metrics)


def evaluate_tra(
    G: Any, source: str, target: str, training_data: TrainingData, device: torch.device
) -> Evaluation:
    """Evaluate one direction. In a row's label, {0} is the source class and {1} the target."""
    cfg: Any = training_data.i.cfg

    def generate(domain: str, batch: Photos) -> Photos:
        generator = MaskedGenerator(G[domain]) if cfg.mode == "redraw" else G[domain]
        return tra.generate_instances(tra.Model(generator, source, target, cfg, device), batch)

    real = training_data.get_batch(0, SAMPLE_COUNT, with_codes=False)
    x, a, present = real[source]
    fake = generate(target, training_data.get_batch(0, SAMPLE_COUNT)[source])
    background = 1 - tra.merge_masks(torch.cat([a, fake.masks], 1))
    intersection = ((a > 0) & (fake.masks > 0)).sum((2, 3))  # (P, N)
    union = ((a > 0) | (fake.masks > 0)).sum((2, 3))
    metrics = {
        # Unlike the context loss, this is a mean over the background only.
        "background_l1": (background * (x - fake.x).abs()).mean() / background.mean().clamp(1e-6),
        "mask_iou": (intersection / union.clamp(1))[present].mean(),
    }
    rows = [("input: {0}", real[source]), ("translation: {0} to {1}", fake)]
    if source not in G:  # mode redraw has no G_i
        return metrics, [*rows, ("real: {1}", real[target].x)]

    cycle = generate(source, fake)
    identity = generate(source, real[source])
    metrics["cycle_l1"] = tra.compute_l1_loss(cycle.x, cycle.masks, real[source]).mean()
    metrics["identity_l1"] = tra.compute_l1_loss(identity.x, identity.masks, real[source]).mean()
    rows += [("cycle: {0} to {1} to {0}", cycle.x), ("identity: {0} to {0}", identity.x)]
    return metrics, rows


def evaluate_sra(
    G: Any, source: str, target: str, training_data: TrainingData, device: torch.device
) -> Evaluation:
    """Evaluate one direction. In a row's label, {0} is the source domain and {1} the target."""
    net_i, net_r = G[source], G[target]
    x = training_data.get_batch(0, SAMPLE_COUNT)[source].to(device)
    c = net_i.content(x)
    x_hat = net_i.decode(c, net_i.style(x))
    styles = [sra.random_style(seed).expand(len(x), -1).to(device) for seed in range(STYLE_COUNT)]
    fakes = [net_r.decode(c, s) for s in styles]
    differences = [F.l1_loss(first, second) for first, second in combinations(fakes, 2)]
    metrics = {
        "image_l1": F.l1_loss(x_hat, x),
        "content_l1": torch.stack([F.l1_loss(net_r.content(fake), c) for fake in fakes]).mean(),
        "style_l1": F.l1_loss(net_r.style(torch.cat(fakes)), torch.cat(styles)),
        "style_diversity": torch.stack(differences).mean(),
    }
    rows = [("input: {0}", x.cpu()), ("reconstruction: {0} to {0}", x_hat.cpu())]
    for number, fake in enumerate(fakes, 1):
        rows.append((f"translation: {{0}} to {{1}}, style {number}", fake.cpu()))
    return metrics, rows
