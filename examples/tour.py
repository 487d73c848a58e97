# %% [markdown]
# # The entire paper in a few minutes
# Train a tiny TRA and a tiny SRA on synthetic scenes, and compose them. Run
# `python examples/tour.py`, or open this file as a notebook. Each stage writes an image to
# out/tour/, and a notebook also displays it inline.

# %%
import builtins
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.optim import Adam

sys.path.insert(0, str(Path(globals().get("__file__", "tour.py")).resolve().parents[1]))
import panoptic
import scenes
import sra
import tra
from data import Photos, Segment, instances, random_crop, resize, squash, to_float

STEPS = int(os.environ.get("TOUR_STEPS", 600))  # per model
IMAGE_SIZE = 52
OUTPUT_DIRECTORY = Path("out/tour")
CPU = torch.device("cpu")
rng = np.random.default_rng(0)
torch.manual_seed(0)


def show_grid(file_name: str, rows: list[list[Tensor]]) -> None:
    """Save `rows` of (3, H, W) uint8 images as one grid, upsampled 3x. A notebook displays it."""
    grid = torch.cat([torch.cat(row, 2) for row in rows], 1)
    grid = grid.repeat_interleave(3, 1).repeat_interleave(3, 2)
    image = Image.fromarray(grid.permute(1, 2, 0).numpy())
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    image.save(OUTPUT_DIRECTORY / file_name)
    print(f"Wrote {OUTPUT_DIRECTORY / file_name}")
    if display := getattr(builtins, "display", None):  # IPython adds it to the builtins
        display(image)


def print_losses(model_name: str, step: int, losses: dict[str, Tensor]) -> None:
    if step % 100 == 0:
        values = [f"{name} {loss:.2f}" for name, loss in losses.items() if name.endswith("_r")]
        print(model_name, step, *values)


def build_optimizer(networks: nn.Module, cfg: tra.Settings | sra.Settings) -> Adam:
    return Adam(networks.parameters(), cfg.lr, (0.5, cfg.beta2), weight_decay=cfg.weight_decay)


# %% Sec. 3.1: an image x and its panoptic attributes: one segment per thing and per stuff region
Scene = tuple[Tensor, list[Segment]]


def generate_scene(thing: str, style: str, road: bool = True) -> Scene:
    seed = [int(rng.integers(10**9))]
    image, ids, names = scenes.draw(seed, thing, style, (IMAGE_SIZE, IMAGE_SIZE), road)
    segments = []
    for segment_id, name in enumerate(names, 1):
        mask = torch.from_numpy(ids == segment_id)
        segments += Segment.of(name, mask, thing=name in scenes.THINGS)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1), segments


# Both classes have the same backgrounds. If sheep stood only on grass, G would have to turn the
# road green to fool D, as in Sec. 4.2.
car_scenes = [generate_scene("car", "day", road=index % 2 == 0) for index in range(100)]
sheep_scenes = [generate_scene("sheep", "day", road=index % 2 == 0) for index in range(100)]
day_scenes = [generate_scene("car", "day") for _ in range(100)]
dusk_scenes = [generate_scene("car", "dusk") for _ in range(100)]
unseen = [generate_scene("car", "day") for _ in range(6)]  # held out from training
domains = car_scenes, sheep_scenes, day_scenes, dusk_scenes
show_grid("1-data.png", [[x for x, _ in domain[:6]] for domain in domains])

# %% Sec. 3.3: TRA learns to translate cars (domain i) to sheep (domain r), and back
# The loss weights are InstaGAN's. Tiny networks tolerate a higher learning rate.
cfg = tra.Settings(size=IMAGE_SIZE, trim=4, lr=1e-3, beta2=0.99, history=10, detach_context=True)
cfg = replace(cfg, width=16, max_width=32, blocks=2, kernel=3, mask_width=1, d_width=8)
G = nn.ModuleDict({domain: cfg.generator() for domain in "ir"})
D = nn.ModuleDict({domain: cfg.discriminator() for domain in "ir"})
optimizer_G = build_optimizer(G, cfg)
optimizer_D = build_optimizer(D, cfg)
image_pools = {domain: tra.History(cfg.history) for domain in "ir"}


def sample_tra_batch(domain: list[Scene], class_name: str) -> Photos:
    x, segments = domain[rng.integers(len(domain))]
    sample = squash(x, instances(segments, class_name), cfg.size)
    return Photos.of([random_crop(sample, cfg.trim, rng)])


for step in range(STEPS):
    batch = {"i": sample_tra_batch(car_scenes, "car"), "r": sample_tra_batch(sheep_scenes, "sheep")}
    losses = tra.step(G, D, optimizer_G, optimizer_D, image_pools, batch, cfg)
    print_losses("TRA", step, losses)

to_sheep = tra.Model(G["r"], "car", "sheep", cfg, CPU)
translations = [tra.translate(to_sheep, x, instances(segments, "car"))[0] for x, segments in unseen]
show_grid("2-tra.png", [[x for x, _ in unseen], translations])

# %% Sec. 3.4: SRA learns to translate day (domain i) to dusk (domain r) by Eq. 4, without masks
# Larger reconstruction weights preserve the layout and separate the styles after fewer steps.
sra_cfg = sra.Settings(size=32, batch=4, width=8, blocks=1, kernel=3, d_width=8, scales=2)
sra_cfg = replace(sra_cfg, lr=1e-3, beta2=0.99, lambda_image=40.0, lambda_style=4.0)
G = nn.ModuleDict({domain: sra_cfg.generator() for domain in "ir"})
D = nn.ModuleDict({domain: sra_cfg.discriminator() for domain in "ir"})
optimizer_G = build_optimizer(G, sra_cfg)
optimizer_D = build_optimizer(D, sra_cfg)


def sample_sra_batch(domain: list[Scene]) -> Tensor:
    images = [domain[index][0] for index in rng.integers(len(domain), size=sra_cfg.batch)]
    return torch.stack([to_float(resize(x, (sra_cfg.size, sra_cfg.size))) for x in images])


for step in range(STEPS):
    sra_batch = {"i": sample_sra_batch(day_scenes), "r": sample_sra_batch(dusk_scenes)}
    losses = sra.step(G, D, optimizer_G, optimizer_D, sra_batch, sra_cfg)
    print_losses("SRA", step, losses)

to_dusk = sra.Model(G["i"], G["r"], sra_cfg, CPU)  # type: ignore[arg-type]
styles = [sra.random_style(seed) for seed in range(4)]
show_grid("3-sra.png", [[x, *map(sra.restyler(to_dusk, x), styles)] for x, _ in unseen])

# %% Fig. 2 and Eq. 3: TRA's output, with only the sky taken from SRA's. These are rows of Fig. 5.
rows = []
for x, segments in unseen:
    x_thing, segments = panoptic.translate_things(x, segments, [to_sheep])
    regions = panoptic.find_regions(x_thing, segments, {"sky": to_dusk})
    rows.append([x, x_thing, *(panoptic.paste_regions(x_thing, regions, [s_r]) for s_r in styles)])
show_grid("4-panoptic.png", rows)
