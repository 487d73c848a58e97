"""Sec. 3.3: a training step is compared with a reference that processes one image at a time."""

from collections import defaultdict
from copy import deepcopy
from dataclasses import FrozenInstanceError, asdict, replace
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from conftest import CPU, make_box_mask, make_random_batch
from oracles import (
    FakeGPUTensor,
    apply_gradient_descent,
    get_parameter_shapes,
    randomize_parameters,
)
from torch import nn
from torch.testing import assert_close

import tra
from data import Photos, Sample, Segment, concat_batches, resize, squash, to_float, to_uint8
from extensions.settings import build_resize_conv
from models import Discriminator, Generator

pytestmark = pytest.mark.usefixtures("seeded")

CFG = tra.Settings(width=2, blocks=0, kernel=3, depth=1, mask_width=1, d_width=1, d_depth=1)
LR = 0.01


def build_networks(cfg):
    G = nn.ModuleDict({domain: cfg.generator() for domain in "ri"})
    D = nn.ModuleDict({domain: cfg.discriminator() for domain in "ri"})
    return G, D


def test_default_settings_are_those_of_paper_and_instagan():
    expected = dict(epochs=45, batch=1, size=220, trim=20, flip=True, instances=4, per_round=2)
    expected |= dict(width=64, max_width=0, blocks=9, kernel=7, depth=2, mask_width=3)
    expected |= dict(d_width=64, d_depth=3, detach_context=False, history=50)
    expected |= dict(lambda_adversarial=1, lambda_cycle=10, lambda_identity=10, lambda_context=10)
    expected |= dict(lr=2e-4, beta2=0.999, weight_decay=0)
    assert asdict(tra.Settings()).items() >= expected.items()
    with pytest.raises(FrozenInstanceError):  # the presets are shared objects
        tra.Settings().lr = 1.0


def test_settings_pass_each_size_to_networks():
    sizes = dict(width=4, max_width=6, blocks=1, kernel=5, depth=3, mask_width=2)
    options = dict(build_upsampling=build_resize_conv, input_padding="zeros")
    cfg = tra.Settings(**sizes, d_width=1, d_depth=2)
    pairs = [
        (cfg.generator(), Generator(**sizes)),
        (cfg.generator(**options), Generator(**sizes, **options)),
        (cfg.discriminator(), Discriminator(width=1, depth=2)),
    ]
    for network, expected in pairs:
        assert get_parameter_shapes(network) == get_parameter_shapes(expected)


# ---- The reference step. A sample is a pair of an image (3, H, W) and its masks, without padding.


def unpad_samples(batch):
    return [(x, masks[present]) for x, masks, present in zip(*batch)]


def run_on_sample(network, x, masks):
    return network(x[None], masks[None], torch.ones(1, len(masks), dtype=torch.bool))


def translate_sample(G, x, a):
    y, b = run_on_sample(G, x, a)
    return y[0], b[0]


def compute_sample_l1(first, second):
    return (torch.cat(first) - torch.cat(second)).abs().mean()


def compute_coverage(masks):
    """Return the soft union (H, W) of `masks`, from 0 to 1."""
    coverage = sum((mask + 1) / 2 for mask in masks)
    return torch.where(coverage > 1, 1, coverage)


def compute_mean(losses):
    return sum(losses) / len(losses)


def run_reference_step(G, D, batch, real, cfg, transform_input, transform_fake):
    """Update `G` and `D` by gradient descent, once per round. Return the expected log.

    `transform_input` replaces the augmentation of an image, and `transform_fake[r]` the image pool.
    """
    log = defaultdict(list)
    sources = {r: unpad_samples(batch[i]) for i, r in ("ir", "ri") if r in D}
    fakes = {r: [(x, masks[:0]) for x, masks in sources[r]] for r in sources}

    def compute_squared_error(r, x, masks, label):
        return ((run_on_sample(D[r], transform_input(x), masks) - label) ** 2).mean()

    def translate_round(r, start):
        """Advance `fakes[r]` by one round. Return the generator objective of this direction."""
        i = "i" if r == "r" else "r"
        losses = defaultdict(list)
        total_area = 0
        for index, (_, source_masks) in enumerate(sources[r]):
            x, previous_masks = fakes[r][index]
            a = source_masks[start : start + cfg.per_round]
            if len(a) == 0:
                continue
            y, b = translate_sample(G[r], x, a)
            all_masks = torch.cat([previous_masks, b])
            background = 1 - compute_coverage([*a, *(b.detach() if cfg.detach_context else b)])
            losses["adversarial"].append(compute_squared_error(r, y, all_masks, 1))
            losses["cycle"].append(compute_sample_l1(translate_sample(G[i], y, b), (x, a)))
            losses["identity"].append(compute_sample_l1(translate_sample(G[i], x, a), (x, a)))
            losses["context"].append((background * (x - y).abs()).mean())
            total_area += compute_coverage(b).mean()
            fakes[r][index] = y.detach(), all_masks.detach()

        log[f"area_{r}"].append(total_area / len(sources[r]))
        objective = 0
        for name, sample_losses in losses.items():
            log[f"{name}_{r}"].append(compute_mean(sample_losses))
            objective += asdict(cfg)[f"lambda_{name}"] * compute_mean(sample_losses)
        return objective

    def compute_discriminator_objective(r):
        real_losses = [compute_squared_error(r, *sample, 1) for sample in unpad_samples(real[r])]
        fake_losses = [compute_squared_error(r, transform_fake[r](y), b, 0) for y, b in fakes[r]]
        objective = (compute_mean(real_losses) + compute_mean(fake_losses)) / 2
        log[f"discriminator_{r}"].append(objective)
        return objective

    start = 0
    while targets := [r for r in sources if any(len(masks) > start for _, masks in sources[r])]:
        apply_gradient_descent(G, sum(translate_round(r, start) for r in targets), LR)
        apply_gradient_descent(D, sum(compute_discriminator_objective(r) for r in targets), LR)
        start += cfg.per_round
    return {name: compute_mean(values) for name, values in log.items()}


# ---- Training


def build_float64_networks(cfg):
    """Return G and D in double precision, in which a step and its reference agree closely."""
    G, D = build_networks(cfg)
    randomize_parameters(G)
    for generator in G.values():  # the masks must leave a background for the context loss
        nn.init.constant_(generator.mask_decoder[-2].bias, -1)
    return G.double(), D.double().eval()  # in training mode, each call of D refines its sigma


def make_float64_batch(*instance_counts):
    x, masks, present = make_random_batch(*instance_counts, size=8)
    return Photos(x.double(), masks.where(masks > 0.5, -1).double(), present)


def build_optimizers(G, D):
    return [torch.optim.SGD(networks.parameters(), LR) for networks in (G, D)]


def build_pools(size):
    return {domain: tra.History(size) for domain in "ir"}


def keep_image(x):
    return x


@pytest.mark.parametrize(
    "source_counts, target_counts, overrides",
    [
        ((3, 1, 1), (2, 1, 1), {}),
        ((1,), (3,), dict(per_round=1, detach_context=True)),
    ],
    ids=["paper", "detached-context"],
)
def test_step_descends_gradient_of_instagan_losses_in_rounds(
    source_counts, target_counts, overrides
):
    cfg = replace(CFG, lambda_adversarial=2.0, lambda_identity=5.0, lambda_context=7.0, **overrides)
    G, D = build_float64_networks(cfg)
    expected_G, expected_D = deepcopy((G, D))
    batch = {"i": make_float64_batch(*source_counts), "r": make_float64_batch(*target_counts)}

    log = tra.step(G, D, *build_optimizers(G, D), build_pools(cfg.history), batch, cfg)
    unchanged_fakes = dict.fromkeys("ir", keep_image)
    expected_log = run_reference_step(
        expected_G, expected_D, batch, batch, cfg, keep_image, unchanged_fakes
    )
    assert_close(log, expected_log)
    assert not any(loss.requires_grad for loss in log.values())
    assert_close(G.state_dict(), expected_G.state_dict())
    assert_close(D.state_dict(), expected_D.state_dict())


@pytest.mark.parametrize(
    "targets, source_count, target_count",
    [("ri", 1, 3), ("r", 3, 1)],
    ids=["both-directions", "one-direction"],
)
def test_step_gives_discriminator_augmented_real_samples_and_pooled_fakes(
    targets, source_count, target_count
):
    G, D = build_float64_networks(CFG)
    D = nn.ModuleDict({domain: D[domain] for domain in targets})
    expected_G, expected_D = deepcopy((G, D))
    batch = {"i": make_float64_batch(source_count), "r": make_float64_batch(target_count)}
    real = {domain: make_float64_batch(2) for domain in "ir"}

    def apply_to_images(transform):
        return lambda batch: batch._replace(x=transform(batch.x))

    transform_fake = {"i": torch.neg, "r": torch.square}
    pools = {r: SimpleNamespace(query_pool=apply_to_images(transform_fake[r])) for r in "ir"}
    augment = apply_to_images(torch.exp)
    log = tra.step(G, D, *build_optimizers(G, D), pools, batch, CFG, augment, real=real)
    expected_log = run_reference_step(
        expected_G, expected_D, batch, real, CFG, torch.exp, transform_fake
    )
    assert_close(log, expected_log)
    assert_close(G.state_dict(), expected_G.state_dict())
    assert_close(D.state_dict(), expected_D.state_dict())


def test_step_minimizes_custom_objective():
    G, D = build_float64_networks(CFG)
    expected_G = deepcopy(G)
    batch = {domain: make_float64_batch(1) for domain in "ir"}

    def compute_losses(G_i, G_r, D_r, source_batch, previous_fake, cfg, augment):
        y, b = G_r(*source_batch)
        return {"cycle": y.mean()}, Photos(y, b, source_batch.present)

    optimizers = build_optimizers(G, D)
    tra.step(G, D, *optimizers, build_pools(0), batch, CFG, compute_losses=compute_losses)
    objective = sum(10 * expected_G[r](*batch[i])[0].mean() for i, r in ("ir", "ri"))
    apply_gradient_descent(expected_G, objective, LR)
    assert_close(G.state_dict(), expected_G.state_dict())


@pytest.mark.parametrize("name", ["cycle", "identity", "context"])
def test_loss_with_zero_weight_is_omitted(name):
    G, D = build_networks(CFG)
    cfg = replace(CFG, **{f"lambda_{name}": 0.0})
    batch = make_random_batch(1, size=8)
    losses, _ = tra.compute_generator_losses(
        G["i"], G["r"], D["r"], batch, batch.select_slots(0, 0), cfg
    )
    assert set(losses) == {"adversarial", "cycle", "identity", "context"} - {name}


def test_l1_loss_ignores_padding():
    expected = make_random_batch(2, 1, size=4)
    y, b, _ = make_random_batch(2, 2, size=4)
    expected_losses = [
        compute_sample_l1((y[index], b[index, : len(a)]), (x, a))
        for index, (x, a) in enumerate(unpad_samples(expected))
    ]
    assert_close(tra.compute_l1_loss(y, b, expected), torch.stack(expected_losses))


def test_networks_receive_no_slot_that_is_padding_in_every_image():
    """Such a slot would not change the result, but it costs a pass through the mask networks."""
    G, D = build_networks(CFG)

    def check_last_slot(network, inputs):
        assert Photos(*inputs).present[:, -1].any()

    for network in [*G.values(), *D.values()]:
        network.register_forward_pre_hook(check_last_slot)
    batch = {"i": make_random_batch(3, size=8), "r": make_random_batch(1, size=8)}
    tra.step(G, D, *build_optimizers(G, D), build_pools(0), batch, CFG)


# ---- The image pool


def make_indexed_fakes(indices):
    """Return a batch in which the image, the mask and `present` of each fake encode its index."""
    index = torch.tensor(indices).float().view(-1, 1, 1, 1)
    return Photos(index.repeat(1, 3, 2, 2), -index.repeat(1, 1, 2, 2), index.view(-1, 1) % 2 == 0)


def read_indices(fakes):
    indices = fakes.x[:, 0, 0, 0].int().tolist()
    assert all(map(torch.equal, fakes, make_indexed_fakes(indices))), (
        "fields of two fakes are mixed"
    )
    return indices


@pytest.mark.parametrize("pool_size, batch_size", [(50, 1), (2, 3)])
def test_full_image_pool_returns_stored_fake_with_probability_one_half(pool_size, batch_size):
    pool = tra.History(pool_size)
    fake_count = 600
    returned = []
    for start in range(0, fake_count, batch_size):
        returned += read_indices(
            pool.query_pool(make_indexed_fakes(range(start, start + batch_size)))
        )
    stored = read_indices(concat_batches(pool.buffer))

    assert returned[:pool_size] == list(range(pool_size)) and len(stored) == pool_size
    exchange_rate = fmean(returned[index] < index for index in range(pool_size, fake_count))
    assert exchange_rate == pytest.approx(0.5, abs=0.06)
    # Each exchange stores the new fake in place of the returned one, at any index of the buffer.
    assert sorted(returned[pool_size:] + stored) == list(range(fake_count))
    assert min(stored) >= pool_size


def test_image_pool_of_size_zero_returns_new_fakes():
    pool = tra.History(0)
    for index in range(9):
        assert read_indices(pool.query_pool(make_indexed_fakes([index]))) == [index]


# ---- Inference


def test_translate_chains_rounds_over_all_instances_and_restores_image_size():
    cfg = replace(CFG, size=16)
    G = randomize_parameters(cfg.generator())
    image_size = (30, 21)
    x = torch.randint(256, (3, 21, 30), dtype=torch.uint8)
    masks = [make_box_mask(image_size, (6 * index, index, 6 * index + 5, 15)) for index in range(5)]
    cars = [Segment.of("car", torch.from_numpy(mask))[0] for mask in masks]

    y, source_masks = map(to_float, squash(x, cars, 16))
    expected_sheep = []
    for slots in ([0, 1], [2, 3], [4]):
        y, b = translate_sample(G, y, source_masks[slots])
        for mask in resize(to_uint8(b), image_size):
            expected_sheep += Segment.of("sheep", mask >= 128)

    image, sheep = tra.translate(tra.Model(G, "car", "sheep", cfg, CPU), x, cars)
    assert_close(image, resize(to_uint8(y), image_size, "bicubic"))
    assert len(sheep) == 5
    for instance, expected in zip(sheep, expected_sheep, strict=True):
        assert (instance.name, instance.box, instance.generated) == ("sheep", expected.box, True)
        assert_close(instance.mask, expected.mask)


@pytest.mark.parametrize("mask_value, instance_count", [(-0.005, 0), (0.005, 1)])
def test_translate_thresholds_generated_masks_at_zero(mask_value, instance_count):
    def generate(x, a, present):
        return x, torch.full_like(a, mask_value)

    model = tra.Model(generate, "car", "sheep", replace(CFG, size=8), CPU)
    cars = Segment.of("car", torch.ones(4, 4, dtype=torch.bool))
    _, sheep = tra.translate(model, torch.zeros(3, 8, 8, dtype=torch.uint8), cars)
    assert len(sheep) == instance_count


def test_inference_runs_on_model_device_without_gradients_and_returns_to_cpu():
    def generate(x, a, present):
        assert x.is_meta and a.is_meta and present.is_meta and not torch.is_grad_enabled()
        return [torch.zeros(tensor.shape).as_subclass(FakeGPUTensor) for tensor in (x, a)]

    model = tra.Model(generate, "car", "sheep", CFG, torch.device("meta"))
    batch = make_random_batch(2, 1, size=8)
    fake = tra.generate_instances(model, batch)
    assert all(type(field) is torch.Tensor for field in fake)
    assert_close(fake.present, batch.present)


# ---- Convergence on a toy dataset

IMAGE_SIZE = 20
RECTANGLE_COLORS = {"i": (220, 40, 40), "r": (40, 40, 220)}
RECTANGLE_SIZES = {"i": (12, 6), "r": (6, 12)}


def make_rectangle_batch(domain, batch_size):
    """Return gray images with a wide red rectangle for domain i, or a tall blue one for r."""
    width, height = RECTANGLE_SIZES[domain]
    samples = []
    for column, row in torch.randint(7, IMAGE_SIZE - 6, (batch_size, 2)).tolist():
        box = column - width // 2, row - height // 2, column + width // 2, row + height // 2
        mask = torch.from_numpy(make_box_mask((IMAGE_SIZE, IMAGE_SIZE), box))[None]
        image = torch.where(mask, torch.tensor(RECTANGLE_COLORS[domain]).view(3, 1, 1), 128)
        noise = torch.randint(-8, 9, image.shape)
        samples.append(Sample((image + noise).byte(), 255 * mask.byte()))
    return Photos.of(samples)


def test_training_learns_target_shape_and_color_and_cycle_consistency():
    cfg = tra.Settings(width=6, blocks=1, kernel=3, depth=1, d_width=6, d_depth=2, history=4)
    cfg = replace(cfg, lambda_cycle=1.0, lambda_identity=0.25, instances=1, per_round=1)
    G, D = build_networks(cfg)
    optimizers = [torch.optim.Adam(networks.parameters(), 3e-3, (0.5, 0.99)) for networks in (G, D)]
    pools = build_pools(cfg.history)
    validation_batch = {domain: make_rectangle_batch(domain, 16) for domain in "ir"}

    @torch.no_grad()
    def compute_metrics(i, r):
        x, a, present = validation_batch[i]
        y, b = G[r](x, a, present)
        binary_mask = (b > 0).float()
        mean_color = (y * binary_mask).sum((0, 2, 3)) / binary_mask.sum()
        color_errors = 127.5 * (mean_color + 1) - torch.tensor(RECTANGLE_COLORS[r])
        row_count = (binary_mask.sum(3) > 2).sum()
        column_count = (binary_mask.sum(2) > 2).sum()
        cycle_losses = tra.compute_l1_loss(*G[i](y, b, present), validation_batch[i])
        return {
            "color_error": color_errors.abs().mean().item(),
            "aspect_ratio": (column_count / row_count).item(),
            "cycle_loss": cycle_losses.mean().item(),
        }

    initial = {r: compute_metrics(i, r) for i, r in tra.DIRECTIONS}
    for _ in range(200):
        batch = {domain: make_rectangle_batch(domain, 2) for domain in "ir"}
        tra.step(G, D, *optimizers, pools, batch, cfg)
    final = {r: compute_metrics(i, r) for i, r in tra.DIRECTIONS}

    assert final["r"]["aspect_ratio"] < 0.8 and final["i"]["aspect_ratio"] > 1.25
    for domain in "ir":
        assert final[domain]["color_error"] < initial[domain]["color_error"] / 2
        assert final[domain]["cycle_loss"] < initial[domain]["cycle_loss"] / 3
