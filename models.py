"""The four networks: TRA's generator and discriminator, and SRA's autoencoder and discriminator.

Images and masks are in [-1, 1]. The default sizes are those of InstaGAN and MUNIT.

    P, N       the batch size, and the number of mask slots per image
    H, W       the height and width of an image
    C, h, w    the channels, height and width of a feature map
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STYLE_DIM = 8  # the length of a style code

Conv = nn.Conv2d | nn.ConvTranspose2d
PaddingMode = Literal["reflect", "zeros"]

# ---- Layers


def build_conv(
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    stride: int = 1,
    padding_mode: PaddingMode = "reflect",
) -> nn.Conv2d:
    """Return a convolution that is padded so that its output size is the input size / `stride`."""
    padding = (kernel_size - 1) // 2
    return nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, padding, padding_mode=padding_mode
    )


def build_transposed_conv(in_channels: int, out_channels: int) -> Conv:
    """Return InstaGAN's 2x upsampling layer. Only the `paper` preset uses it: see `Upsample`."""
    return nn.ConvTranspose2d(in_channels, out_channels, 3, stride=2, padding=1, output_padding=1)


class Upsample(nn.Conv2d):
    """MUNIT's 2x upsampling layer: nearest-neighbor interpolation, and then a convolution.

    TRA also uses it in every preset but `paper`, because a transposed convolution alone leaves
    checkerboard artifacts after a short training. `padding_mode` applies before the interpolation.
    "replicate" approximates MUNIT, which applies reflection padding after it.
    """

    def forward(self, x: Tensor) -> Tensor:
        """Return `super().forward(F.interpolate(x, scale_factor=2))`, at 1/4 of its FLOPs.

        Repeating each pixel equals inserting zeros between the pixels and summing each 2x2 window.
        Convolutions commute, so the sum can come last. A transposed convolution skips the zeros.
        """
        padding = int(self.padding[0])
        crop = self.kernel_size[0] - 2 - padding  # leaves one extra row and column for the 2x2 sum
        if self.padding_mode != "zeros":  # each pixel of padding becomes two in the output
            margin = math.ceil(padding / 2)
            x = F.pad(x, 4 * [margin], self.padding_mode)
            crop += 2 * margin
        kernel = self.weight.flip(2, 3).transpose(0, 1)  # the layout of a transposed convolution
        y = F.conv_transpose2d(x, kernel, stride=2, padding=crop)
        box_kernel = y.new_ones(self.out_channels, 1, 2, 2)
        return F.conv2d(y, box_kernel, self.bias, groups=self.out_channels)


class InstanceNorm(nn.Module):
    """Normalize each channel of each image to zero mean and unit variance.

    In this standard name, an "instance" is an image of the batch, and not a car or a sheep.
    """

    def forward(self, x: Tensor) -> Tensor:
        if x.is_contiguous():
            return F.instance_norm(x)
        # Batch norm of a batch of one is instance norm, and its kernel supports channels-last.
        return torch.cat([F.batch_norm(image, None, None, training=True) for image in x.split(1)])


def build_conv_block(conv: Conv) -> nn.Sequential:
    return nn.Sequential(conv, InstanceNorm(), nn.ReLU(inplace=True))


class SpectralConv(nn.Conv2d):
    """A 4x4 convolution with spectral normalization (Miyato et al., 2018).

    The weights are divided by sigma, the largest singular value of the weight matrix. This bounds
    how much a change in the input can change the discriminator's score, and stabilizes training.

    Sigma is estimated by power iteration: repeated multiplication by the matrix and its transpose
    converges to the first singular vector. One iteration per call tracks the changing weights.
    """

    u: Tensor  # the estimate of the first left singular vector

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__(in_channels, out_channels, 4, stride, padding=1)
        self.register_buffer("u", torch.randn(out_channels))

    def estimate_sigma(self) -> Tensor:
        matrix = self.weight.flatten(1)
        with torch.no_grad():
            v = F.normalize(matrix.T.mv(self.u), dim=0)
        sigma_u = matrix.mv(v)
        if self.training:
            self.u.copy_(F.normalize(sigma_u.detach(), dim=0))
        return sigma_u.norm()

    def forward(self, x: Tensor) -> Tensor:
        scale = 1 / self.estimate_sigma()  # `weight / sigma` would have a slower backward pass
        return F.conv2d(x, self.weight * scale, self.bias, self.stride, self.padding)


class ResidualBlock(nn.Module):
    """x + (3x3 convolution, instance norm, ReLU, 3x3 convolution, instance norm)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = build_conv(channels, channels, 3)
        self.conv2 = build_conv(channels, channels, 3)
        self.norm = InstanceNorm()

    def forward(self, x: Tensor) -> Tensor:
        hidden = F.relu(self.norm(self.conv1(x)), inplace=True)
        return x + self.norm(self.conv2(hidden))


class AdaINResidualBlock(ResidualBlock):
    """A residual block with adaptive instance norm (AdaIN).

    `adain_parameters` (P, 4 C) set the standard deviation and mean of each channel after each norm.
    """

    def forward(self, x: Tensor, adain_parameters: Tensor) -> Tensor:  # type: ignore[override]
        scale1, shift1, scale2, shift2 = adain_parameters[..., None, None].chunk(4, 1)
        hidden = F.relu(self.norm(self.conv1(x)) * scale1 + shift1)
        return x + self.norm(self.conv2(hidden)) * scale2 + shift2


def init_weights(network: nn.Module, initializer: Callable[[Tensor], Tensor]) -> None:
    """Apply `initializer` to the weight of every convolution and linear layer. Zero their bias."""
    for layer in network.modules():
        if isinstance(layer, Conv | nn.Linear):
            initializer(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def init_normal_weights(weight: Tensor) -> Tensor:
    return nn.init.normal_(weight, std=0.02)


# ---- TRA (Sec. 3.3, Fig. 3): InstaGAN


def encode_masks(encoder: nn.Module, masks: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """Encode each of `masks` (P, N, H, W) separately. Return the features, and their sum per image.

    The sum is permutation invariant. Slots where `present` is False are padding, and are excluded.
    """
    P, N = present.shape
    instance_features = encoder(masks.flatten(0, 1)[:, None])  # (P N, C, h, w)
    valid_features = instance_features * present.reshape(P * N, 1, 1, 1)
    return instance_features, valid_features.unflatten(0, (P, N)).sum(1)  # (P, C, h, w)


class Generator(nn.Module):
    """G_r of Fig. 3: maps an image x with masks a to an image y with masks b, one for each of a.

    The figure's G_r^x is `image_decoder`, and its G_r^p is `mask_decoder`.
    """

    def __init__(
        self,
        width: int = 64,  # channels of the first layer; each downsampling layer doubles them
        max_width: int = 0,  # upper limit of the encoders' channels; 0 is no limit
        blocks: int = 9,  # residual blocks per encoder
        kernel: int = 7,  # kernel size of the first and the last layer
        depth: int = 2,  # downsampling layers per encoder
        mask_width: int = 3,  # the mask decoder's channels, as a multiple of an encoder's
        build_upsampling: Callable[[int, int], Conv] = build_transposed_conv,
        input_padding: PaddingMode = "reflect",  # of the first layer
    ) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(depth + 1)]  # 64, 128, 256
        if max_width:
            widths = [min(channels, max_width) for channels in widths]
        C = widths[-1]

        def build_encoder(input_channels: int) -> nn.Sequential:
            conv = build_conv(input_channels, widths[0], kernel, padding_mode=input_padding)
            encoder = nn.Sequential(build_conv_block(conv))
            for in_channels, out_channels in pairwise(widths):
                conv = build_conv(in_channels, out_channels, 3, stride=2, padding_mode="zeros")
                encoder.append(build_conv_block(conv))
            for _ in range(blocks):
                encoder.append(ResidualBlock(C))
            return encoder

        def build_decoder(input_channels: int, output_channels: int, factor: int) -> nn.Sequential:
            """Mirror an encoder, with `factor` times its channels: the input is a concatenation."""
            decoder_widths = [factor * channels for channels in reversed(widths[:-1])]
            decoder = nn.Sequential()
            for in_channels, out_channels in pairwise([input_channels, *decoder_widths]):
                decoder.append(build_conv_block(build_upsampling(in_channels, out_channels)))
            decoder.append(build_conv(decoder_widths[-1], output_channels, kernel))
            return decoder.append(nn.Tanh())

        self.image_encoder = build_encoder(3)
        self.mask_encoder = build_encoder(1)
        self.image_decoder = build_decoder(2 * C, 3, factor=2)
        self.mask_decoder = build_decoder(3 * C, 1, factor=mask_width)
        init_weights(self, init_normal_weights)

    def forward(self, x: Tensor, a: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """Return y (P, 3, H, W) and b (P, N, H, W) for the three fields of a `data.Photos`."""
        P, N = present.shape
        instance_features, aggregated_features = encode_masks(self.mask_encoder, a, present)
        image_features = self.image_encoder(x)
        context_features = torch.cat([image_features, aggregated_features], 1)  # (P, 2 C, h, w)
        y = self.image_decoder(context_features)

        # Each new mask is decoded from the features of its source mask and those of its image.
        instance_context = context_features.repeat_interleave(N, 0)  # (P N, 2 C, h, w)
        decoder_input = torch.cat([instance_features, instance_context], 1)  # (P N, 3 C, h, w)
        b = self.mask_decoder(decoder_input).reshape(a.shape)

        y = torch.where(present.any(1).view(P, 1, 1, 1), y, x)  # no instances: x is unchanged
        b = torch.where(present.view(P, N, 1, 1), b, -1)  # padding stays empty
        return y, b


class Discriminator(nn.Module):
    """D_r of Fig. 3: scores an image together with its masks. 1 is real, and 0 is fake.

    It is a PatchGAN: it is fully convolutional, and each score classifies its receptive field.
    """

    def __init__(self, width: int = 64, depth: int = 3) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(depth)]  # 64, 128, 256

        def build_block(in_channels: int, out_channels: int, stride: int) -> list[nn.Module]:
            conv = SpectralConv(in_channels, out_channels, stride)
            return [conv, InstanceNorm(), nn.LeakyReLU(0.2)]

        def build_encoder(input_channels: int) -> nn.Sequential:
            encoder = nn.Sequential(SpectralConv(input_channels, width, 2), nn.LeakyReLU(0.2))
            for in_channels, out_channels in pairwise(widths):
                encoder.extend(build_block(in_channels, out_channels, stride=2))
            return encoder

        self.image_encoder = build_encoder(3)
        self.mask_encoder = build_encoder(1)
        self.head = nn.Sequential(*build_block(2 * widths[-1], 16 * width, stride=1))
        self.head.append(SpectralConv(16 * width, 1, stride=1))

    def forward(self, x: Tensor, masks: Tensor, present: Tensor) -> Tensor:
        """Return the patch scores (P, 1, h, w) for the three fields of a `data.Photos`."""
        _, aggregated_features = encode_masks(self.mask_encoder, masks, present)
        return self.head(torch.cat([self.image_encoder(x), aggregated_features], 1))


# ---- SRA (Sec. 3.4, Fig. 4): MUNIT


class Autoencoder(nn.Module):
    """One domain's networks in Fig. 4: E^c is `content`, E^s is `style`, and G is `decode`."""

    def __init__(self, width: int = 64, blocks: int = 4, kernel: int = 7) -> None:
        super().__init__()
        C = 4 * width

        # The content encoder. Instance norm removes the channel statistics, which carry the style.
        self.content = nn.Sequential(build_conv_block(build_conv(3, width, kernel)))
        for in_channels, out_channels in pairwise([width, 2 * width, C]):
            conv = build_conv(in_channels, out_channels, 4, stride=2)
            self.content.append(build_conv_block(conv))
        for _ in range(blocks):
            self.content.append(ResidualBlock(C))

        # The style encoder. It has no norm, and global average pooling removes the spatial layout.
        self.style = nn.Sequential(build_conv(3, width, kernel), nn.ReLU())
        for in_channels, out_channels in pairwise([width, 2 * width, C, C, C]):
            self.style.extend([build_conv(in_channels, out_channels, 4, stride=2), nn.ReLU()])
        self.style.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(C, STYLE_DIM)])

        # The decoder. An MLP maps the style code to the AdaIN parameters of all residual blocks.
        self.mlp = nn.Sequential()
        for in_features, out_features in pairwise([STYLE_DIM, 256, 256]):
            self.mlp.extend([nn.Linear(in_features, out_features), nn.ReLU()])
        self.mlp.append(nn.Linear(256, blocks * 4 * C))
        self.blocks = nn.ModuleList(AdaINResidualBlock(C) for _ in range(blocks))
        self.upsampling = nn.Sequential()
        for in_channels, out_channels in pairwise([C, 2 * width, width]):
            # Layer norm normalizes all channels jointly. Instance norm would remove the style.
            layer_norm = nn.GroupNorm(1, out_channels)
            nn.init.uniform_(layer_norm.weight)
            upsample = Upsample(in_channels, out_channels, 5, padding=2, padding_mode="replicate")
            self.upsampling.extend([upsample, layer_norm, nn.ReLU()])
        self.upsampling.extend([build_conv(width, 3, kernel), nn.Tanh()])
        init_weights(self, nn.init.kaiming_normal_)

    def decode(self, c: Tensor, s: Tensor) -> Tensor:
        """Return the image (P, 3, H, W) with the content `c` (P, C, h, w) and style `s` (P, 8)."""
        adain_parameters = self.mlp(s).chunk(len(self.blocks), 1)
        for block, block_parameters in zip(self.blocks, adain_parameters):
            c = block(c, block_parameters)
        return self.upsampling(c)


class MultiScaleDiscriminator(nn.Module):
    """D_r of Fig. 4: one PatchGAN each for the image at full, half and quarter resolution."""

    def __init__(self, width: int = 64, scales: int = 3) -> None:
        super().__init__()
        self.scales = nn.ModuleList()
        for _ in range(scales):
            layers = nn.Sequential()
            for in_channels, out_channels in pairwise([3, width, 2 * width, 4 * width, 8 * width]):
                layers.append(build_conv(in_channels, out_channels, 4, stride=2))
                layers.append(nn.LeakyReLU(0.2))
            layers.append(nn.Conv2d(8 * width, 1, 1))
            self.scales.append(layers)
        self.downsample = nn.AvgPool2d(3, stride=2, padding=1, count_include_pad=False)
        init_weights(self, init_normal_weights)

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the patch scores (P, 1, h, w) of `x` at each scale."""
        scores = []
        for discriminator in self.scales:
            scores.append(discriminator(x))
            # On MPS, the backward pass of this pooling fails in channels-last (pytorch#175190).
            x = self.downsample(x.contiguous())
        return scores
