"""TRA, thing-related attribute augmentation (Sec. 3.3, Fig. 3): InstaGAN translates cars to sheep.

    i, r    the two domains: the source (images of cars) and the target (images of sheep)
    G_r     the generator from domain i to domain r; G_i translates in the opposite direction
    D_r     the discriminator between real images of domain r and the outputs of G_r
    x, a    a batch of images (P, 3, H, W) and their instance masks (P, N, H, W): the paper's
            x_i and p_i. P is the batch size, and N the number of mask slots
    y, b    the output of G_r for x and a: the paper's x_r-hat and p_r-hat

Every loss is written for the direction i to r, and `step` also calls it with the domains swapped.
The paper takes its losses from InstaGAN (Mo, Cho and Shin, 2019), which extends CycleGAN.

Each mask needs a pass through an encoder and a decoder. To bound the memory, the instances of an
image are translated in rounds of two ("sequential mini-batch translation"). For three cars:

    round 1   x = the real image      a = cars 1, 2        D_r scores y with sheep 1, 2
    round 2   x = y of round 1        a = car 3            D_r scores y with sheep 1, 2, 3

If the image of domain r in the same step has one sheep, the direction r to i skips round 2.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from data import Photos, Segment, concat_batches, get_size, resize, squash, to_uint8
from models import Discriminator, Generator

DIRECTIONS = [("i", "r"), ("r", "i")]  # (source domain, target domain)
Losses = dict[str, Tensor]
Augmentation = Callable[[Photos], Photos]


@dataclass(frozen=True)
class Settings:
    """The paper's hyperparameters: epochs, batch and size from Sec. 4.1, the rest from InstaGAN.

    Each field is also a flag of train.py, with its comment as the help text. A preset overrides
    some of the values, and train.py prints those at the start of a run.
    """

    epochs: int = 45  # passes over the larger domain
    batch: int = 1  # batch size per domain
    size: int = 220  # height and width to which images are resized
    trim: int = 20  # the random crop in training is smaller than size by this many pixels
    flip: bool = True  # random horizontal flips in training
    instances: int = 4  # maximum instances per training image; inference translates all
    per_round: int = 2  # instances translated per round

    width: int = 64  # channels of G's first layer
    max_width: int = 0  # upper limit of the channels of G's encoders; 0 is no limit
    blocks: int = 9  # residual blocks per encoder
    kernel: int = 7  # kernel size of G's first and last layers
    depth: int = 2  # downsampling layers per encoder
    mask_width: int = 3  # the mask decoder's channels, as a multiple of an encoder's
    d_width: int = 64  # channels of D's first layer
    d_depth: int = 3  # downsampling layers of D

    lambda_adversarial: float = 1.0  # weight of the adversarial loss
    lambda_cycle: float = 10.0  # weight of the cycle-consistency loss
    lambda_identity: float = 10.0  # weight of the identity loss
    lambda_context: float = 10.0  # weight of the context loss, which preserves the background
    detach_context: bool = False  # stop the gradient of the context loss at the generated masks
    history: int = 50  # size of each discriminator's image pool

    lr: float = 2e-4  # Adam's learning rate
    beta2: float = 0.999  # Adam's beta2; beta1 is 0.5
    weight_decay: float = 0.0  # Adam's weight decay

    def generator(self, **options: Any) -> Generator:
        """Return a new, untrained generator. `options` are further arguments of `Generator`."""
        sizes = self.width, self.max_width, self.blocks, self.kernel, self.depth, self.mask_width
        return Generator(*sizes, **options)

    def discriminator(self) -> Discriminator:
        """Return a new, untrained discriminator."""
        return Discriminator(self.d_width, self.d_depth)


# ---- The losses. Each returns one value per image, with shape (P,).


def compute_gan_loss(scores: Tensor, label: float) -> Tensor:
    """Return the LSGAN loss of `scores` (P, 1, h, w): `label` is 1 for real and 0 for fake.

    Both G and D are trained with this function.
    """
    return (scores - label).square().mean((1, 2, 3))


def compute_l1_loss(y: Tensor, b: Tensor, expected: Photos) -> Tensor:
    """Return |(y, b) - expected|: one mean over the 3 image channels and the present masks."""
    x, a, present = expected
    image_errors = (y - x).abs().mean((2, 3))  # (P, 3)
    mask_errors = (b - a).abs().mean((2, 3)) * present  # (P, N)
    return (image_errors.sum(1) + mask_errors.sum(1)) / (3 + present.sum(1))


def merge_masks(masks: Tensor) -> Tensor:
    """Return the soft union of `masks` (P, N, H, W) in [-1, 1], as (P, 1, H, W) in [0, 1]."""
    return ((masks + 1) / 2).sum(1, keepdim=True).clamp(0, 1)


def compute_context_loss(x: Tensor, a: Tensor, y: Tensor, b: Tensor, detach: bool) -> Tensor:
    """Return the mean of |x - y|, weighted by the background: everything outside `a` and `b`.

    The background includes the sheep of earlier rounds and the cars of later rounds.
    `b` is differentiable, so G can also minimize this loss by growing its masks until no background
    is left. InstaGAN allows that, and `detach` prevents it.
    """
    if detach:
        b = b.detach()
    background = 1 - merge_masks(torch.cat([a, b], 1))
    return (background * (x - y).abs()).mean((1, 2, 3))


# ---- One round


def apply_no_augmentation(batch: Photos) -> Photos:
    return batch


def compute_generator_losses(
    G_i: Callable,
    G_r: Callable,
    D_r: Callable,
    source_batch: Photos,
    previous_fake: Photos,
    cfg: Settings,
    augment: Augmentation = apply_no_augmentation,
) -> tuple[Losses, Photos]:
    """Translate the next round of `source_batch`. Return the unweighted losses, and the new fake.

    A fake holds the latest generated image, and the generated masks of all rounds so far.
    """
    x = previous_fake.x  # the real image in the first round only
    start = previous_fake.N  # 0, 2, ...: each translated slot has added one mask
    _, a, present = source_batch.select_slots(start, cfg.per_round).remove_padding()
    y, b = G_r(x, a, present)
    all_masks = torch.cat([previous_fake.masks, b], 1)
    all_present = torch.cat([previous_fake.present, present], 1)
    fake = Photos(y, all_masks, all_present)

    # Adversarial loss: D_r must score y as real. Each sheep in y needs a mask, so it gets them all.
    scores = D_r(*augment(fake))
    losses = {"adversarial": compute_gan_loss(scores, 1)}
    if cfg.lambda_cycle:  # Cycle-consistency loss: G_i must reconstruct the input of this round.
        x_cycle, a_cycle = G_i(y, b, present)
        losses["cycle"] = compute_l1_loss(x_cycle, a_cycle, Photos(x, a, present))
    if cfg.lambda_identity:  # Identity loss: G_i must not change an input that is in domain i.
        x_identity, a_identity = G_i(x, a, present)
        losses["identity"] = compute_l1_loss(x_identity, a_identity, Photos(x, a, present))
    if cfg.lambda_context:  # Context loss: G_r must not change the background.
        losses["context"] = compute_context_loss(x, a, y, b, cfg.detach_context)

    is_active = present.any(1)  # an image with no instances left is excluded from the batch mean
    mean_losses = {
        name: (loss * is_active).sum() / is_active.sum() for name, loss in losses.items()
    }
    return mean_losses, fake


def sum_weighted_losses(losses: Losses, cfg: Settings) -> Tensor:
    """Return the generator objective: the sum of `cfg.lambda_NAME * losses[NAME]` over all names.

    The weights are looked up by name, so a new loss needs no change here.
    """
    weighted_losses = [getattr(cfg, f"lambda_{name}") * loss for name, loss in losses.items()]
    return torch.stack(weighted_losses).sum()


def compute_discriminator_loss(
    D_r: Callable, real: Photos, fake: Photos, augment: Augmentation = apply_no_augmentation
) -> Tensor:
    """Return ((D_r(real) - 1)^2 + D_r(fake)^2) / 2. The factor 1/2 follows InstaGAN."""
    real_and_fake = concat_batches([real, fake]).remove_padding()
    real_scores, fake_scores = D_r(*augment(real_and_fake)).chunk(2)
    return (compute_gan_loss(real_scores, 1) + compute_gan_loss(fake_scores, 0)).mean() / 2


class History:
    """CycleGAN's image pool. D also trains on earlier fakes, so that it still rejects them."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.buffer: list[Photos] = []  # batches of size 1

    def query_pool(self, fakes: Photos) -> Photos:
        """Return `fakes`. With a full pool, each is swapped for a stored one with p = 0.5."""
        if self.size == 0:
            return fakes
        return concat_batches([self.exchange_sample(fake) for fake in fakes.split_samples()])

    def exchange_sample(self, fake: Photos) -> Photos:
        if len(self.buffer) < self.size:
            self.buffer.append(fake)
            return fake
        index = int(torch.randint(2 * self.size, (1,)))
        if index >= self.size:
            return fake
        stored_fake = self.buffer[index]
        self.buffer[index] = fake
        return stored_fake


# ---- One training step


def step(
    G: nn.ModuleDict,
    D: nn.ModuleDict,
    optimizer_G: Optimizer,
    optimizer_D: Optimizer,
    history: dict[str, History],
    batch: dict[str, Photos],
    cfg: Settings,
    augment: Augmentation = apply_no_augmentation,
    compute_losses: Callable[..., tuple[Losses, Photos]] = compute_generator_losses,
    real: dict[str, Photos] | None = None,
) -> Losses:
    """Train on `batch`, with one update of G and one of D per round. Return the mean losses.

    `G`, `D`, `history` and `batch` are keyed by domain, "i" or "r". The name of a returned loss
    ends in the target domain of its direction: `cycle_r` belongs to the direction i to r.
    The last mask slot of each batch must hold an instance, as it does after `Photos.of`.

    The paper uses none of the last three arguments. `augment` transforms every input of D,
    `compute_losses` replaces the objective, and `real` replaces `batch` as D's real samples.
    """
    log = defaultdict(list)
    real = real or batch
    directions = [(source, target) for source, target in DIRECTIONS if target in D]  # paper: both
    # Before the first round, a fake is the real image with no generated masks.
    fakes = {target: batch[source].select_slots(0, 0) for source, target in directions}

    for start in range(0, max(batch["i"].N, batch["r"].N), cfg.per_round):
        active_directions = [
            (source, target) for source, target in directions if start < batch[source].N
        ]

        # Update the generators with the accumulated gradients of both directions.
        D.requires_grad_(False)
        for source, target in active_directions:
            losses, fake = compute_losses(
                G[source], G[target], D[target], batch[source], fakes[target], cfg, augment
            )
            sum_weighted_losses(losses, cfg).backward()
            fakes[target] = fake.detach()  # no gradient flows between rounds
            mask_area = merge_masks(fake.masks[:, start:]).mean()  # logged to detect growing masks
            for name, value in ({"area": mask_area} | losses).items():
                log[f"{name}_{target}"].append(value.detach())
        optimizer_G.step()
        optimizer_G.zero_grad()

        # Update the discriminators.
        D.requires_grad_(True)
        for _, target in active_directions:
            # Real, fake and pooled samples are padded to the same N, so that they can be batched.
            padded_real = real[target].select_slots(0, cfg.instances)
            padded_fake = history[target].query_pool(fakes[target].select_slots(0, cfg.instances))
            loss = compute_discriminator_loss(D[target], padded_real, padded_fake, augment)
            loss.backward()
            log[f"discriminator_{target}"].append(loss.detach())
        optimizer_D.step()
        optimizer_D.zero_grad()

    return {name: torch.stack(values).mean() for name, values in log.items()}


# ---- Inference


@dataclass
class Model:
    """A trained generator that translates instances of the class `source` to the class `target`."""

    G: nn.Module
    source: str
    target: str
    settings: Settings
    device: torch.device


@torch.no_grad()
def generate_instances(model: Model, batch: Photos) -> Photos:
    """Translate all instances of `batch` in rounds. Return the final images and all new masks."""
    x, masks, present = batch.to(model.device)
    per_round = model.settings.per_round
    generated_masks = []
    for a, round_present in zip(masks.split(per_round, 1), present.split(per_round, 1)):
        x, b = model.G(x, a, round_present)
        generated_masks.append(b)
    return Photos(x.cpu(), torch.cat(generated_masks, 1).cpu(), batch.present)


def translate(model: Model, x: Tensor, sources: list[Segment]) -> tuple[Tensor, list[Segment]]:
    """Translate the instances `sources` of `x` (3, H, W) uint8. Return the image and new segments.

    G generates the entire image at its training size, and the result is resized to the size of x.
    The background is similar to the input only as far as the context loss has enforced it.
    """
    batch = Photos.of([squash(x, sources, model.settings.size)])
    y, b, _ = generate_instances(model, batch)

    generated_instances = []
    for soft_mask in to_uint8(b[0]):
        mask = resize(soft_mask[None], get_size(x))[0] > 127
        generated_instances += Segment.of(model.target, mask, generated=True)
    return resize(to_uint8(y[0]), get_size(x), "bicubic"), generated_instances
