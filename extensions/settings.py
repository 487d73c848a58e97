"""The settings of our extensions, and the presets.

Each model has one subclass of the paper's `Settings`. Its defaults disable every extension.
TRA's `mode` selects the training samples and the objective:

    images        full images, as in the paper
    crops         one crop per instance: see crops.py
    two-pass      crops, with a second pass over the representative instances of both classes
    composited    two-pass, with real instances composited on the blurred backgrounds of G's input
    redraw        our own objective, on inpainted crops and in one direction: see redraw.py
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import sra
import tra
from models import Conv, Generator, Upsample

Mode = Literal["images", "crops", "two-pass", "composited", "redraw"]


def build_resize_conv(in_channels: int, out_channels: int) -> Conv:
    return Upsample(in_channels, out_channels, 3, padding=1)


@dataclass(frozen=True)
class TRASettings(tra.Settings):
    kind: ClassVar[str] = "tra"

    steps: int = 0  # number of training steps; 0 derives it from --epochs
    seed: int = 0  # seed of the initial weights and of all sampling
    limit: int = 0  # use a random subset of this many images per domain; 0 uses all
    snapshot_every: int = 1000  # steps between snapshots, previews and metrics
    ema_decay: float = 0.0  # decay of the EMA of G's weights, used for inference; 0 is no EMA

    mode: Mode = "images"  # the training samples and the objective: see extensions/settings.py
    resize_conv: bool = False  # upsample by interpolation and convolution, as MUNIT does
    augment: bool = False  # differentiable augmentation of D's inputs: color and translation
    crop_aspect: float = 0.0  # width / height of every crop; 0 uses each instance's own
    crop_margin: float = 1 / 14  # margin around an instance, as a fraction of the crop's size
    min_area: int = 0  # skip instances with fewer pixels, except the largest of each image
    typical: int = 0  # representative instances that D sees as real, at most half; 0 uses all
    keep_drawings: bool = True  # drawings on a white background may be representative
    code: int = 0  # length of the latent code that replaces G's input mask in mode redraw
    lambda_redraw: float = 10.0  # weight of the loss that reconstructs an instance from its code

    def generator(self, **options: Any) -> Generator:
        if self.resize_conv:
            options["build_upsampling"] = build_resize_conv
        if self.mode == "composited":
            # Instance norm removes the mean color of the input, so G could not reproduce the color
            # of the ground. The contrast between the border and zero padding preserves it.
            options["input_padding"] = "zeros"
        return super().generator(**options)


@dataclass(frozen=True)
class SRASettings(sra.Settings):
    kind: ClassVar[str] = "sra"

    seed: int = 0  # seed of the initial weights and of all sampling
    limit: int = 0  # use a random subset of this many images per domain; 0 uses all
    snapshot_every: int = 1000  # steps between snapshots, previews and metrics
    ema_decay: float = 0.0  # decay of the EMA of G's weights, used for inference; 0 is no EMA

    top: float = 1.0  # train on this fraction of each image's rows from the top, where the sky is


AnySettings = TRASettings | SRASettings

# ---- Presets. Narrow networks and a high learning rate converge in minutes on a CPU.

NARROW_TRA = TRASettings(
    width=8, kernel=3, resize_conv=True, flip=False, detach_context=True, lr=1e-3, beta2=0.99
)
CROP_TRA = replace(
    NARROW_TRA,
    augment=True,
    keep_drawings=False,
    trim=0,
    instances=1,
    per_round=1,
    limit=2000,
    mask_width=1,
    d_width=16,
    d_depth=4,
)
STANDARD_TRA = replace(
    CROP_TRA,
    mode="composited",
    steps=4500,
    batch=2,
    size=128,
    crop_aspect=1.4,
    crop_margin=0.1,
    min_area=1000,
    typical=12,
    max_width=64,
    blocks=1,
    depth=5,
    lambda_cycle=3.0,
    history=20,
    ema_decay=0.997,
)
NARROW_SRA = SRASettings(
    size=32, width=16, blocks=2, kernel=3, d_width=16, scales=2, lr=5e-4, beta2=0.99
)

PRESETS: dict[str, dict[str, Any]] = {
    "tra": {
        "paper": TRASettings(snapshot_every=20000),
        "demo": replace(
            NARROW_TRA,
            steps=600,  # later, the cycle loss leaks the color of each car into its sheep
            size=52,
            trim=4,
            width=16,
            max_width=32,
            blocks=2,
            mask_width=1,
            d_width=8,
            history=10,
            ema_decay=0.99,
            snapshot_every=200,
        ),
        "small": replace(STANDARD_TRA, steps=1000),
        "standard": STANDARD_TRA,
        "redraw": replace(
            CROP_TRA,
            mode="redraw",
            steps=10000,
            batch=4,
            size=160,
            typical=32,
            blocks=2,
            depth=4,
            code=4,
            lambda_cycle=0.0,
            lambda_identity=0.0,
            lambda_context=0.0,
            history=0,
            ema_decay=0.998,
        ),
    },
    "sra": {
        "paper": SRASettings(),
        "demo": replace(
            NARROW_SRA,
            steps=1200,
            batch=4,
            width=8,
            blocks=1,
            d_width=8,
            lambda_image=40.0,  # with 10, translations ignore the layout of their input
            lambda_style=4.0,
            lr=1e-3,
            ema_decay=0.99,
            snapshot_every=200,
        ),
        "small": replace(NARROW_SRA, steps=3000, batch=2, size=96, scales=3, ema_decay=0.998),
        "standard": replace(NARROW_SRA, steps=2500, batch=8, top=0.45, ema_decay=0.998),
    },
}
