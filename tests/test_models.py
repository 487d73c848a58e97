"""The four networks (Fig. 3 and Fig. 4), compared with functional forward passes.

Each reference is written from the layer tables of InstaGAN and MUNIT. It takes only the parameters
from the network under test, in their order, and checks their shapes.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from conftest import CPU
from oracles import get_parameter_shapes, randomize_parameters
from torch import nn
from torch.testing import assert_close

import sra
import tra
from data import Photos
from extensions.settings import PRESETS, build_resize_conv
from models import (
    Autoencoder,
    Discriminator,
    Generator,
    InstanceNorm,
    MultiScaleDiscriminator,
    SpectralConv,
    Upsample,
    init_weights,
)

pytestmark = pytest.mark.usefixtures("seeded")

in_both_memory_formats = pytest.mark.parametrize(
    "memory_format", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"]
)


def make_input(*shape, memory_format=torch.contiguous_format):
    """Return noise in double precision, in which a network and its reference agree closely."""
    x = torch.randn(shape, dtype=torch.float64)
    return x.contiguous(memory_format=memory_format).requires_grad_()


def prepare_network(network, memory_format):
    return randomize_parameters(network).to(torch.float64, memory_format=memory_format)


def assert_same_function(outputs, expected_outputs, inputs):
    """Compare the outputs, and the gradients of a random projection of them, for all `inputs`."""
    assert_close(outputs, expected_outputs)
    projections = [torch.randn_like(output) for output in outputs]
    gradients = torch.autograd.grad(outputs, inputs, projections)
    assert_close(gradients, torch.autograd.grad(expected_outputs, inputs, projections))


def assert_differs(first, second):
    assert not torch.allclose(first, second, atol=1e-2)


# ---- Reference layers


def normalize(x, dims=(2, 3)):
    """Return `x` with zero mean and unit variance over `dims`. The default is instance norm."""
    centered = x - x.mean(dims, keepdim=True)
    return centered / (centered.square().mean(dims, keepdim=True) + 1e-5).sqrt()


def apply_leaky_relu(x):
    return torch.where(x > 0, x, 0.2 * x)


def repeat_pixels(x):
    return x.repeat_interleave(2, 2).repeat_interleave(2, 3)


class ReferenceLayers:
    """Functional layers, each of which consumes the next weight and bias of `network`."""

    def __init__(self, network):
        self.layers = [layer for layer in network.modules() if hasattr(layer, "weight")]

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        assert error_type or not self.layers, f"the reference did not use {self.layers}"

    def pop_parameters(self, *weight_shape):
        layer = self.layers.pop(0)
        assert layer.weight.shape == weight_shape
        return layer.weight, layer.bias

    def apply_linear(self, x, out_features):
        weight, bias = self.pop_parameters(out_features, x.shape[1])
        return x @ weight.T + bias

    def apply_conv(self, x, out_channels, kernel, stride=1, padding_mode="reflect"):
        weight, bias = self.pop_parameters(out_channels, x.shape[1], kernel, kernel)
        padding = {1: 0, 3: 1, 4: 1, 5: 2, 7: 3}[kernel]
        return F.conv2d(F.pad(x, [padding] * 4, padding_mode), weight, bias, stride)

    def apply_transposed_conv(self, x, out_channels):
        weight, bias = self.pop_parameters(x.shape[1], out_channels, 3, 3)
        return F.conv_transpose2d(x, weight, bias, stride=2, padding=1, output_padding=1)

    def apply_resize_conv(self, x, out_channels):
        return self.apply_conv(repeat_pixels(x), out_channels, 3, padding_mode="constant")

    def apply_spectral_conv(self, x, out_channels, stride):
        """Divide the weight by u^T W v, after one power iteration from the layer's `u`."""
        u = self.layers[0].u
        weight, bias = self.pop_parameters(out_channels, x.shape[1], 4, 4)
        matrix = weight.reshape(out_channels, -1)
        with torch.no_grad():
            v = u @ matrix / (u @ matrix).norm()
            u = matrix @ v / (matrix @ v).norm()
        return F.conv2d(F.pad(x, [1] * 4), weight / (u @ matrix @ v), bias, stride)

    def apply_residual_block(self, x):
        hidden = normalize(self.apply_conv(x, x.shape[1], 3)).relu()
        return x + normalize(self.apply_conv(hidden, x.shape[1], 3))

    def apply_layer_norm(self, x):
        scale, shift = self.pop_parameters(x.shape[1])
        return normalize(x, (1, 2, 3)) * scale.view(-1, 1, 1) + shift.view(-1, 1, 1)


# ---- Layers


@in_both_memory_formats
@pytest.mark.parametrize("shape", [(1, 4, 5, 7), (3, 4, 5, 7), (2, 1, 5, 7)])
def test_instance_norm_normalizes_each_channel_of_each_image(shape, memory_format):
    x = make_input(*shape, memory_format=memory_format)
    assert_same_function([InstanceNorm()(3 * x + 2)], [normalize(3 * x + 2)], [x])
    assert_close(InstanceNorm().eval()(x.float()), normalize(x).float())


@in_both_memory_formats
@pytest.mark.parametrize("padding_mode", ["zeros", "replicate"])
@pytest.mark.parametrize("kernel", [3, 5, 7])
def test_upsample_repeats_pixels_and_convolves(kernel, padding_mode, memory_format):
    layer = Upsample(4, 2, kernel, padding=kernel // 2, padding_mode=padding_mode)
    layer = prepare_network(layer, memory_format)
    x = make_input(2, 4, 5, 7, memory_format=memory_format)
    mode = "constant" if padding_mode == "zeros" else padding_mode
    expected = ReferenceLayers(layer).apply_conv(repeat_pixels(x), 2, kernel, padding_mode=mode)
    assert_same_function([layer(x)], [expected], [x, *layer.parameters()])
    assert_close(layer.float()(x.float()), expected.float())


def test_spectral_conv_converges_to_largest_singular_value():
    layer = SpectralConv(3, 5, stride=2).double()
    x = make_input(2, 3, 8, 8)
    for _ in range(300):  # each call is one power iteration
        y = layer(x)
    sigma = torch.linalg.matrix_norm(layer.weight.flatten(1), 2)
    expected = F.conv2d(x, layer.weight / sigma, layer.bias, stride=2, padding=1)
    assert_same_function([y], [expected], [x, *layer.parameters()])
    assert layer.u.norm().item() == pytest.approx(1) and not layer.u.requires_grad


def test_spectral_conv_is_deterministic_in_eval_mode():
    layer = SpectralConv(3, 5, stride=2).eval()
    x = torch.randn(2, 3, 8, 8)
    assert torch.equal(layer(x), layer(x))


# ---- Sizes and initialization


@pytest.mark.parametrize(
    "build_network, expected_count",
    [
        (Generator, 26_815_108),
        (Discriminator, 9_721_729),
        (Autoencoder, 15_026_187),
        (MultiScaleDiscriminator, 8_271_171),
        (PRESETS["tra"]["paper"].generator, 26_815_108),
        (PRESETS["tra"]["paper"].discriminator, 9_721_729),
        (PRESETS["sra"]["paper"].generator, 15_026_187),
        (PRESETS["sra"]["paper"].discriminator, 8_271_171),
    ],
)
def test_parameter_counts_match_instagan_and_munit(build_network, expected_count):
    with torch.device("meta"):
        network = build_network()
    assert sum(parameter.numel() for parameter in network.parameters()) == expected_count


@pytest.mark.parametrize(
    "network_type, sizes, get_expected_std",
    [
        (Generator, dict(width=8, blocks=1), lambda fan_in: 0.02),
        (MultiScaleDiscriminator, dict(width=16, scales=2), lambda fan_in: 0.02),
        (Autoencoder, dict(width=8, blocks=1), lambda fan_in: math.sqrt(2 / fan_in)),  # Kaiming
    ],
)
def test_initial_weights_are_normal_and_biases_are_zero(network_type, sizes, get_expected_std):
    for layer in network_type(**sizes).modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            expected_std = get_expected_std(fan_in=layer.weight[0].numel())
            standard_error = 1 / math.sqrt(2 * layer.weight.numel())
            root_mean_square = layer.weight.square().mean().sqrt().item()
            assert root_mean_square == pytest.approx(expected_std, rel=4 * standard_error)
            assert not layer.bias.any()


def test_initial_layer_norm_scales_are_uniform():
    upsampling = Autoencoder(width=16, blocks=1).upsampling
    scales = torch.cat([layer.weight for layer in upsampling if isinstance(layer, nn.GroupNorm)])
    assert 0 <= scales.min() < 0.2 and 0.8 < scales.max() < 1


def test_init_weights_supports_layer_without_bias():
    layer = nn.Conv2d(1, 1, 3, bias=False)
    init_weights(layer, nn.init.ones_)
    assert (layer.weight == 1).all()


# ---- Fig. 3


def run_reference_generator(G, x, a, widths, blocks, kernel, mask_width, upsample):
    """Return y and b for one image `x` (1, 3, H, W) with the masks `a` (N, 1, H, W)."""

    def encode(encoder, x):
        with ReferenceLayers(encoder) as layers:
            x = normalize(layers.apply_conv(x, widths[0], kernel)).relu()
            for channels in widths[1:]:
                x = normalize(layers.apply_conv(x, channels, 3, 2, "constant")).relu()
            for _ in range(blocks):
                x = layers.apply_residual_block(x)
            return x

    def decode(decoder, features, width_multiplier, out_channels):
        with ReferenceLayers(decoder) as layers:
            x = torch.cat(features, 1)
            for channels in widths[-2::-1]:
                x = normalize(upsample(layers, x, width_multiplier * channels)).relu()
            return layers.apply_conv(x, out_channels, kernel).tanh()

    image_features = encode(G.image_encoder, x)
    mask_features = [encode(G.mask_encoder, mask[None]) for mask in a]
    y = decode(G.image_decoder, [image_features, sum(mask_features)], 2, 3)
    b = [
        decode(G.mask_decoder, [features, image_features, sum(mask_features)], mask_width, 1)
        for features in mask_features
    ]
    return y, torch.cat(b, 1)


@in_both_memory_formats
@pytest.mark.parametrize(
    "arguments, reference_arguments",
    [
        (
            dict(width=2, blocks=2),
            ([2, 4, 8], 2, 7, 3, ReferenceLayers.apply_transposed_conv),
        ),
        (
            dict(width=2, max_width=5, blocks=1, kernel=3, depth=3, mask_width=1)
            | dict(build_upsampling=build_resize_conv),
            ([2, 4, 5, 5], 1, 3, 1, ReferenceLayers.apply_resize_conv),
        ),
    ],
    ids=["instagan", "resize-conv"],
)
def test_generator_matches_figure_3(arguments, reference_arguments, memory_format):
    G = prepare_network(Generator(**arguments), memory_format)
    x = make_input(3, 3, 16, 24, memory_format=memory_format)
    a = make_input(3, 2, 16, 24)  # the padding is noise, and must have no effect
    present = torch.tensor([[True, False], [True, True], [False, False]])

    expected_y = x.clone()  # an image without instances is unchanged
    expected_b = torch.full_like(a, -1)  # padding stays empty
    for index, count in enumerate([1, 2]):
        masks = a[index, :count, None]
        y, b = run_reference_generator(G, x[index, None], masks, *reference_arguments)
        expected_y[index] = y[0]
        expected_b[index, :count] = b[0]
    assert_same_function(G(x, a, present), (expected_y, expected_b), [x, a, *G.parameters()])


def test_max_width_also_limits_first_layer():
    G = Generator(width=8, max_width=2, blocks=0)
    expected = Generator(width=2, max_width=2, blocks=0)
    assert get_parameter_shapes(G) == get_parameter_shapes(expected)


def run_reference_discriminator(D, x, masks, widths):
    """Return the scores of one image `x` (1, 3, H, W) with `masks` (N, 1, H, W)."""

    def encode(encoder, x):
        with ReferenceLayers(encoder) as layers:
            x = apply_leaky_relu(layers.apply_spectral_conv(x, widths[0], stride=2))
            for channels in widths[1:]:
                x = apply_leaky_relu(normalize(layers.apply_spectral_conv(x, channels, stride=2)))
            return x

    mask_features = sum(encode(D.mask_encoder, mask[None]) for mask in masks)
    x = torch.cat([encode(D.image_encoder, x), mask_features], 1)
    with ReferenceLayers(D.head) as layers:
        x = apply_leaky_relu(normalize(layers.apply_spectral_conv(x, 16 * widths[0], stride=1)))
        return layers.apply_spectral_conv(x, 1, stride=1)


@in_both_memory_formats
@pytest.mark.parametrize("widths", [[2, 4, 8], [1, 2]])
def test_discriminator_matches_figure_3(widths, memory_format):
    D = prepare_network(Discriminator(widths[0], depth=len(widths)), memory_format).eval()
    x = make_input(2, 3, 24, 32, memory_format=memory_format)
    masks = make_input(2, 3, 24, 32)
    present = torch.tensor([[True, False, False], [True, True, True]])
    expected = [
        run_reference_discriminator(D, x[index, None], masks[index, :count, None], widths)
        for index, count in enumerate([1, 3])
    ]
    inputs = [x, masks, *D.parameters()]
    assert_same_function([D(x, masks, present)], [torch.cat(expected)], inputs)


def test_tra_networks_are_permutation_invariant():
    """Permuting the source masks permutes the generated masks, and changes nothing else."""
    G = Generator(width=4, blocks=1).double()
    D = Discriminator(width=4).double().eval()
    x = make_input(1, 3, 32, 32)
    a = make_input(1, 3, 32, 32)
    present = torch.ones(1, 3, dtype=torch.bool)
    y, b = G(x, a, present)

    permutation = [2, 0, 1]
    assert_close(G(x, a[:, permutation], present), (y, b[:, permutation]))
    assert_close(D(x, a[:, permutation], present), D(x, a, present))
    assert_differs(b[:, 0], b[:, 1])


def test_tra_outputs_are_independent_of_padding_and_other_images():
    G = Generator(width=4, blocks=1).double()
    D = Discriminator(width=4).double().eval()
    present = torch.arange(4) < torch.tensor([[1], [4]])
    batch = Photos(make_input(2, 3, 32, 32), make_input(2, 4, 32, 32), present)
    first_sample = Photos(batch.x[:1], batch.masks[:1, :1], batch.present[:1, :1])

    model = tra.Model(G, "car", "sheep", tra.Settings(), CPU)
    fakes = tra.generate_instances(model, batch)
    expected = tra.generate_instances(model, first_sample)
    assert_close((fakes.x[:1], fakes.masks[:1, :1]), (expected.x, expected.masks))
    assert (fakes.masks[0, 1:] == -1).all()
    assert_close(D(*batch)[:1], D(*first_sample))


# ---- Fig. 4


def encode_reference_content(net, x, width, blocks, kernel):
    with ReferenceLayers(net.content) as layers:
        x = normalize(layers.apply_conv(x, width, kernel)).relu()
        for channels in (2 * width, 4 * width):
            x = normalize(layers.apply_conv(x, channels, 4, stride=2)).relu()
        for _ in range(blocks):
            x = layers.apply_residual_block(x)
        return x


def encode_reference_style(net, x, width, kernel):
    with ReferenceLayers(net.style) as layers:
        x = layers.apply_conv(x, width, kernel).relu()
        for channels in (2 * width, 4 * width, 4 * width, 4 * width):
            x = layers.apply_conv(x, channels, 4, stride=2).relu()
        return layers.apply_linear(x.mean((2, 3)), 8)


def decode_reference_image(net, c, s, width, blocks, kernel):
    C = 4 * width
    with ReferenceLayers(net.mlp) as layers:
        hidden = layers.apply_linear(layers.apply_linear(s, 256).relu(), 256).relu()
        adain_parameters = layers.apply_linear(hidden, 2 * blocks * 2 * C)
    scales_and_shifts = iter(adain_parameters.view(len(s), -1, C, 1, 1).unbind(1))

    def apply_adain(x):
        return normalize(x) * next(scales_and_shifts) + next(scales_and_shifts)

    with ReferenceLayers(net.blocks) as layers:
        for _ in range(blocks):
            hidden = apply_adain(layers.apply_conv(c, C, 3)).relu()
            c = c + apply_adain(layers.apply_conv(hidden, C, 3))
    with ReferenceLayers(net.upsampling) as layers:
        for channels in (2 * width, width):
            # MUNIT pads by reflection here. docs/method.md lists this departure.
            c = layers.apply_conv(repeat_pixels(c), channels, 5, padding_mode="replicate")
            c = layers.apply_layer_norm(c).relu()
        return layers.apply_conv(c, 3, kernel).tanh()


@in_both_memory_formats
@pytest.mark.parametrize("width, blocks, kernel", [(2, 2, 7), (3, 1, 3)])
def test_autoencoder_matches_figure_4(width, blocks, kernel, memory_format):
    net = prepare_network(Autoencoder(width, blocks, kernel), memory_format)
    x = make_input(2, 3, 16, 32, memory_format=memory_format)
    c = net.content(x)
    s = net.style(x)
    expected_c = encode_reference_content(net, x, width, blocks, kernel)
    expected_s = encode_reference_style(net, x, width, kernel)
    expected_x = decode_reference_image(net, expected_c, expected_s, width, blocks, kernel)
    outputs = [c, s, net.decode(c, s)]
    assert_same_function(outputs, [expected_c, expected_s, expected_x], [x, *net.parameters()])


def downsample_by_mean(x):
    """Return the mean of the 3x3 window around every second pixel, clipped to the image."""
    kernel = torch.ones(3, 1, 3, 3, dtype=x.dtype)
    window_sums = F.conv2d(x, kernel, stride=2, padding=1, groups=3)
    return window_sums / F.conv2d(torch.ones_like(x), kernel, stride=2, padding=1, groups=3)


@in_both_memory_formats
def test_multi_scale_discriminator_matches_figure_4(memory_format):
    D = prepare_network(MultiScaleDiscriminator(width=2), memory_format)
    x = make_input(2, 3, 64, 80, memory_format=memory_format)
    half_size = downsample_by_mean(x)

    expected = []
    with ReferenceLayers(D) as layers:
        for features in (x, half_size, downsample_by_mean(half_size)):
            for channels in (2, 4, 8, 16):
                features = apply_leaky_relu(layers.apply_conv(features, channels, 4, stride=2))
            expected.append(layers.apply_conv(features, 1, kernel=1))
    assert_same_function(D(x), expected, [x, *D.parameters()])


def test_brightness_and_contrast_change_style_code_but_not_content_code():
    net = sra.Settings(width=4, blocks=1).generator()
    x = torch.randn(2, 3, 32, 32)
    assert_close(net.content(0.5 * x + 0.3), net.content(x), atol=1e-2, rtol=0)
    assert_differs(net.style(0.5 * x + 0.3), net.style(x))
