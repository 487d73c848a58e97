"""Sec. 3.4: a training step is compared with Eq. 4 written out, and inference with Fig. 4."""

from copy import deepcopy
from dataclasses import FrozenInstanceError, asdict, replace
from types import SimpleNamespace

import pytest
import torch
from conftest import CPU
from oracles import (
    FakeGPUTensor,
    apply_gradient_descent,
    get_parameter_shapes,
    randomize_parameters,
)
from torch import nn
from torch.testing import assert_close

import sra
from data import resize, to_float, to_uint8
from models import Autoencoder, MultiScaleDiscriminator

pytestmark = pytest.mark.usefixtures("seeded")

CFG = sra.Settings(size=32, width=1, blocks=1, kernel=3, d_width=1, scales=2)
LR = 0.01


def test_default_settings_are_those_of_paper_and_munit():
    expected = dict(steps=10800, batch=1, size=256, trim=0, flip=True)
    expected |= dict(width=64, blocks=4, kernel=7, d_width=64, scales=3)
    expected |= dict(lambda_adversarial=1, lambda_image=10, lambda_content=1, lambda_style=1)
    expected |= dict(lr=1e-4, beta2=0.999, weight_decay=1e-4)
    assert asdict(sra.Settings()).items() >= expected.items()
    with pytest.raises(FrozenInstanceError):  # the presets are shared objects
        sra.Settings().lr = 1.0


def test_settings_pass_each_size_to_networks():
    cfg = sra.Settings(width=2, blocks=1, kernel=3, d_width=4, scales=2)
    expected_G = Autoencoder(width=2, blocks=1, kernel=3)
    expected_D = MultiScaleDiscriminator(width=4, scales=2)
    assert get_parameter_shapes(cfg.generator()) == get_parameter_shapes(expected_G)
    assert get_parameter_shapes(cfg.discriminator()) == get_parameter_shapes(expected_D)


# ---- Training


@pytest.fixture
def float64_default():
    """Use double precision, in which a step and its reference agree to many digits."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def run_reference_step(G, D, batch, cfg):
    """Update `G` and then `D` by gradient descent on Eq. 4. Return the expected log."""
    log = {}
    objective_G = 0
    objective_D = 0
    for i, r in ("ir", "ri"):
        x_i = batch[i]
        c_i = G[i].content(x_i)
        s_r = torch.randn(len(x_i), 8)
        x_r_hat = G[r].decode(c_i, s_r)

        adversarial = sum(((scores - 1) ** 2).mean() for scores in D[r](x_r_hat))
        image = (G[i].decode(c_i, G[i].style(x_i)) - x_i).abs().mean()
        content = (G[r].content(x_r_hat) - c_i).abs().mean()
        style = (G[r].style(x_r_hat) - s_r).abs().mean()
        objective_G += cfg.lambda_adversarial * adversarial + cfg.lambda_image * image
        objective_G += cfg.lambda_content * content + cfg.lambda_style * style

        real_loss = sum(((scores - 1) ** 2).mean() for scores in D[r](batch[r]))
        fake_loss = sum((scores**2).mean() for scores in D[r](x_r_hat.detach()))
        objective_D += real_loss + fake_loss

        log[f"adversarial_{r}"] = adversarial
        log[f"image_{r}"] = image
        log[f"content_{r}"] = content
        log[f"style_{r}"] = style
        log[f"discriminator_{r}"] = real_loss + fake_loss

    apply_gradient_descent(G, objective_G, LR)
    apply_gradient_descent(D, objective_D, LR)
    return log


def test_step_descends_gradient_of_equation_4(float64_default):
    cfg = replace(CFG, lambda_adversarial=0.5, lambda_content=2.0, lambda_style=3.0)
    G = nn.ModuleDict({domain: cfg.generator() for domain in "ir"})
    D = nn.ModuleDict({domain: randomize_parameters(cfg.discriminator()) for domain in "ir"})
    for autoencoder in G.values():  # a narrow style encoder could have only inactive ReLUs
        for parameter in autoencoder.style.parameters():
            nn.init.uniform_(parameter, -0.1, 0.2)
    expected_G = deepcopy(G)
    expected_D = deepcopy(D)
    optimizers = [torch.optim.SGD(networks.parameters(), LR) for networks in (G, D)]

    for seed in range(2):  # a gradient that remains from the first step would change the second
        batch = {domain: 2 * torch.rand(2, 3, 32, 32) - 1 for domain in "ir"}
        torch.manual_seed(seed)
        log = sra.step(G, D, *optimizers, batch, cfg)
        torch.manual_seed(seed)  # the reference samples the same style codes
        assert_close(log, run_reference_step(expected_G, expected_D, batch, cfg))
        assert not any(loss.requires_grad for loss in log.values())
    assert_close(G.state_dict(), expected_G.state_dict())
    assert_close(D.state_dict(), expected_D.state_dict())


def test_style_codes_are_sampled_on_device_of_batch():
    def decode(c, s):
        assert s.device == c.device
        return c

    net = SimpleNamespace(content=abs, style=lambda x: x[:, 0, 0], decode=decode)
    x_i = torch.zeros(2, 3, 8, 8, device="meta")
    _, x_r_hat = sra.compute_generator_losses(net, net, lambda x: [x], x_i, CFG)
    assert x_r_hat.is_meta


# ---- Inference


@pytest.fixture
def model():
    cfg = replace(CFG, width=4)
    return sra.Model(cfg.generator(), cfg.generator(), cfg, CPU)


def test_random_style_is_seeded_standard_normal_sample():
    styles = [sra.random_style(seed) for seed in (3, 4)]
    for seed, s_r in zip((3, 4), styles):
        torch.manual_seed(seed)
        assert_close(s_r, torch.randn(1, 8))


def test_encode_style_uses_target_encoder_at_training_size(model):
    x_r = torch.randint(256, (3, 21, 50), dtype=torch.uint8)
    s_r = sra.encode_style(model, x_r)
    assert_close(s_r, model.net_r.style(to_float(resize(x_r, (32, 32)))[None]))
    assert not s_r.requires_grad


def test_restyler_encodes_in_source_domain_and_decodes_in_target_domain(model):
    x = torch.randint(256, (3, 21, 50), dtype=torch.uint8)
    c_i = model.net_i.content(to_float(resize(x, (32, 32)))[None])
    restyle = sra.restyler(model, x)
    for s_r in torch.randn(2, 1, 8):
        x_r_hat = model.net_r.decode(c_i, s_r)
        assert_close(restyle(s_r), resize(to_uint8(x_r_hat[0]), (50, 21)))


def test_inference_runs_on_model_device_without_gradients_and_returns_to_cpu():
    def run_network(*inputs):
        assert all(tensor.is_meta for tensor in inputs) and not torch.is_grad_enabled()
        return torch.zeros(1, 3, 8, 8).as_subclass(FakeGPUTensor)

    net = SimpleNamespace(
        content=lambda x: run_network(x).to("meta"), style=run_network, decode=run_network
    )
    model = sra.Model(net, net, CFG, torch.device("meta"))
    x = torch.zeros(3, 8, 8, dtype=torch.uint8)
    assert type(sra.encode_style(model, x)) is torch.Tensor
    assert type(sra.restyler(model, x)(sra.random_style(0))) is torch.Tensor
