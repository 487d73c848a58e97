"""SRA, stuff-related attribute augmentation (Sec. 3.4, Fig. 4, Eq. 4): MUNIT restyles an image.

    i, r    the two domains: the source (real streets) and the target (synthetic streets)
    x       a batch of P images, (P, 3, H, W); the suffix `_hat` marks the output of a network
    c       a content code: the spatial structure. Both domains share one content space
    s       a style code: the appearance. Each domain has its own style space
    net_r   the autoencoder of domain r: `content` is the paper's E_r^c, `style` E_r^s, `decode` G_r
    D_r     the discriminator between real images of domain r and the outputs of G_r

SRA uses no masks. It translates the entire image, and Eq. 5 then takes one region from the result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from data import get_size, resize, to_float, to_uint8
from models import STYLE_DIM, Autoencoder, MultiScaleDiscriminator

DIRECTIONS = [("i", "r"), ("r", "i")]  # (source domain, target domain)
Losses = dict[str, Tensor]


@dataclass(frozen=True)
class Settings:
    """The paper's hyperparameters: steps, batch, size and lambdas from Sec. 4.1, the rest MUNIT's.

    Each field is also a flag of train.py, with its comment as the help text. A preset overrides
    some of the values, and train.py prints those at the start of a run.
    """

    steps: int = 10800  # number of training steps
    batch: int = 1  # batch size per domain
    size: int = 256  # height and width to which images are resized
    trim: int = 0  # the random crop in training is smaller than size by this many pixels
    flip: bool = True  # random horizontal flips in training

    width: int = 64  # channels of each encoder's first layer
    blocks: int = 4  # residual blocks of the content encoder, and of the decoder
    kernel: int = 7  # kernel size of the autoencoder's first and last layers
    d_width: int = 64  # channels of D's first layer
    scales: int = 3  # number of resolutions of the multi-scale discriminator

    lambda_adversarial: float = 1.0  # weight of the adversarial loss; implicitly 1 in Eq. 4
    lambda_image: float = 10.0  # weight of the image reconstruction loss: lambda_x of Eq. 4
    lambda_content: float = 1.0  # weight of the content reconstruction loss: lambda_c of Eq. 4
    lambda_style: float = 1.0  # weight of the style reconstruction loss: lambda_s of Eq. 4

    lr: float = 1e-4  # Adam's learning rate
    beta2: float = 0.999  # Adam's beta2; beta1 is 0.5
    weight_decay: float = 1e-4  # Adam's weight decay

    def generator(self) -> Autoencoder:
        """Return a new, untrained autoencoder."""
        return Autoencoder(self.width, self.blocks, self.kernel)

    def discriminator(self) -> MultiScaleDiscriminator:
        """Return a new, untrained discriminator."""
        return MultiScaleDiscriminator(self.d_width, self.scales)


# ---- Eq. 4, for the direction i to r. `step` also calls these with the domains swapped.


def compute_gan_loss(scale_scores: list[Tensor], label: float) -> Tensor:
    """Return the LSGAN loss, summed over D's scales: `label` is 1 for real and 0 for fake.

    Both G and D are trained with this function.
    """
    return torch.stack([(scores - label).square().mean() for scores in scale_scores]).sum()


def compute_generator_losses(
    net_i: Autoencoder, net_r: Autoencoder, D_r: nn.Module, x_i: Tensor, cfg: Settings
) -> tuple[Losses, Tensor]:
    """Return the four unweighted losses of Eq. 4 for `x_i`, and its detached translation x_r_hat.

    `cfg` is unused by these four, and is available to a loss that you add.
    """
    # Within a domain: encode the image, and reconstruct it.
    c_i = net_i.content(x_i)
    s_i = net_i.style(x_i)
    x_i_hat = net_i.decode(c_i, s_i)

    # Across domains: decode the content with a random style of domain r, and reconstruct the codes.
    s_r = torch.randn(len(x_i), STYLE_DIM, device=x_i.device)  # the prior N(0, I)
    x_r_hat = net_r.decode(c_i, s_r)
    # x_r_hat is in domain r, so E_r encodes it, as in Fig. 4. The E_i in Sec. 3.4 is a typo.
    c_i_hat = net_r.content(x_r_hat)
    s_r_hat = net_r.style(x_r_hat)

    losses = {
        "adversarial": compute_gan_loss(D_r(x_r_hat), 1),  # L_GAN^{x_r}
        "image": F.l1_loss(x_i_hat, x_i),  # L_recon^{x_i}
        "content": F.l1_loss(c_i_hat, c_i),  # L_recon^{c_i}
        "style": F.l1_loss(s_r_hat, s_r),  # L_recon^{s_r}: G_r must not ignore the style code
    }
    return losses, x_r_hat.detach()


def sum_weighted_losses(losses: Losses, cfg: Settings) -> Tensor:
    """Return the objective of Eq. 4: the sum of `cfg.lambda_NAME * losses[NAME]` over all names.

    The weights are looked up by name, so a new loss needs no change here.
    """
    weighted_losses = [getattr(cfg, f"lambda_{name}") * loss for name, loss in losses.items()]
    return torch.stack(weighted_losses).sum()


def compute_discriminator_loss(D_r: nn.Module, x_r: Tensor, x_r_hat: Tensor) -> Tensor:
    """Return (D_r(x_r) - 1)^2 + D_r(x_r_hat)^2. In LSGAN, this replaces the "max" of Eq. 4."""
    P = len(x_r)
    scale_scores = D_r(torch.cat([x_r, x_r_hat]))
    real_scores = [scores[:P] for scores in scale_scores]
    fake_scores = [scores[P:] for scores in scale_scores]
    return compute_gan_loss(real_scores, 1) + compute_gan_loss(fake_scores, 0)


def step(
    G: nn.ModuleDict,
    D: nn.ModuleDict,
    optimizer_G: Optimizer,
    optimizer_D: Optimizer,
    batch: dict[str, Tensor],
    cfg: Settings,
) -> Losses:
    """Train on `batch`: update the autoencoders `G`, and then `D`. Return the unweighted losses.

    `G`, `D` and `batch` are keyed by domain, "i" or "r". The name of a returned loss ends in the
    target domain of its direction: `image_r` is L_recon^{x_i}, from the direction i to r.
    """
    autoencoders = cast(dict[str, Autoencoder], G)  # for the type checker only
    log = {}
    fakes = {}

    D.requires_grad_(False)
    for source, target in DIRECTIONS:
        losses, fakes[target] = compute_generator_losses(
            autoencoders[source], autoencoders[target], D[target], batch[source], cfg
        )
        sum_weighted_losses(losses, cfg).backward()
        for name, loss in losses.items():
            log[f"{name}_{target}"] = loss.detach()
    optimizer_G.step()
    optimizer_G.zero_grad()

    D.requires_grad_(True)
    for _, target in DIRECTIONS:
        loss = compute_discriminator_loss(D[target], batch[target], fakes[target])
        loss.backward()
        log[f"discriminator_{target}"] = loss.detach()
    optimizer_D.step()
    optimizer_D.zero_grad()
    return log


# ---- Inference


@dataclass
class Model:
    """Two trained autoencoders: `net_i` encodes the content of an image, and `net_r` decodes it."""

    net_i: Autoencoder
    net_r: Autoencoder
    settings: Settings
    device: torch.device


def random_style(seed: int) -> Tensor:
    """Return a style code s_r (1, 8), sampled from N(0, I) with `seed`."""
    return torch.randn(1, STYLE_DIM, generator=torch.Generator().manual_seed(seed))


def preprocess_image(model: Model, x: Tensor) -> Tensor:
    """Return `x` (3, H, W) uint8 as a float batch of size 1, at the training size of `model`."""
    size = model.settings.size
    return to_float(resize(x, (size, size)))[None].to(model.device)


@torch.no_grad()
def encode_style(model: Model, x_r: Tensor) -> Tensor:
    """Return s_r = E_r^s(x_r), shape (1, 8), for the reference image `x_r` (3, H, W) uint8."""
    return model.net_r.style(preprocess_image(model, x_r)).cpu()


@torch.no_grad()
def restyler(model: Model, x: Tensor) -> Callable[[Tensor], Tensor]:
    """Encode `x` (3, H, W) uint8 once. Return a function from s_r to G_r(c_i, s_r), at x's size."""
    c_i = model.net_i.content(preprocess_image(model, x))

    @torch.no_grad()
    def restyle(s_r: Tensor) -> Tensor:
        x_r_hat = model.net_r.decode(c_i, s_r.to(model.device))
        return resize(to_uint8(x_r_hat[0].cpu()), get_size(x))

    return restyle
