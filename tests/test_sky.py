"""Sky translation: named styles, alpha matting, clouds and relighting."""

from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np
import pytest
import torch
from conftest import CPU, SHARED_DATA, make_box_mask, make_noise_image, needs_shared
from evaluate import FITS
from PIL import Image, ImageDraw

import panoptic
import piit
import sra
from data import Segment, to_float
from extensions import sky, styles
from extensions.filters import dilate, erode
from readers.matching import LabelIndex

SIZE = 240, 160
BLUE = 125, 160, 210
WHITE = 238, 238, 242
NIGHT = 22, 26, 36
GROUND = 90, 80, 70
SKY = make_box_mask(SIZE, (0, 0, 240, 100))
BUILDING = make_box_mask(SIZE, (60, 20, 180, 100))


@cache
def load_model(name):
    return piit.load(name, "sra", device="cpu")


def make_street(sky_color=BLUE):
    return np.where(SKY[..., None], sky_color, GROUND).astype(np.uint8)


def translate_stuff(image, masks, model_name="sunset", classes=("sky",), **options):
    """Return the results (styles, H, W, 3), and the mask of the pixels that may have changed."""
    stuff = dict.fromkeys(classes, load_model(model_name))
    result = piit.translate(Image.fromarray(image), masks, stuff=stuff, **options)
    return np.array([np.asarray(style) for style in result.styles], int), np.array(result.mask) > 0


def compute_sky_colors(image, model_name, style_count, **options):
    """Return the mean color of the new sky in each style, (style_count, 3)."""
    results, _ = translate_stuff(image, {"sky": SKY}, model_name, styles=style_count, **options)
    return results[:, SKY].mean(1)


# ---- Named styles


@pytest.mark.parametrize("sky_color", [BLUE, WHITE])
@pytest.mark.parametrize("style_name", FITS)
def test_named_style_matches_its_name_and_varies_with_seed(style_name, sky_color):
    colors = compute_sky_colors(make_street(sky_color), style_name, 10)
    assert all(FITS[style_name](*color) for color in colors)
    assert np.ptp(colors, axis=0).max() > 15


def test_consecutive_seeds_cycle_through_named_styles():
    colors = compute_sky_colors(make_street(), "sky", 3)
    assert all(FITS[name](*color) for name, color in zip(["sunset", "storm", "blue"], colors))
    assert min(np.abs(first - second).mean() for first, second in combinations(colors, 2)) > 40


def test_sunset_is_brightest_at_horizon():
    (result,), _ = translate_stuff(make_street(WHITE), {"sky": SKY})
    assert result[90:100].mean() > result[:10].mean() + 20


def test_seed_reproduces_single_style():
    expected = compute_sky_colors(make_street(), "sky", 6)[4:]
    assert np.array_equal(compute_sky_colors(make_street(), "sky", 2, seed=4), expected)


def test_model_without_named_styles_samples_from_prior():
    model = replace(load_model("sky"), named_styles={})
    assert torch.equal(styles.sample_style(model, 7), sra.random_style(7))


def test_find_named_styles_excludes_dull_images_and_outliers():
    def make_flat_images(*colors):
        return to_float(torch.tensor(colors)[..., None, None].expand(-1, 3, 32, 32))

    model = load_model("sky")
    outliers = [(170, 160, 150), (140, 130, 125), (185, 140, 115), (150, 200, 60)]
    oranges = [(230, 120 + 5 * index, 70) for index in range(4)]
    examples = {"warm": make_flat_images(*outliers, *oranges), "cold": make_flat_images(BLUE)}
    codes = styles.find_named_styles(model, examples)["warm"]
    nearest_indices = torch.cdist(codes, model.net_r.style(examples["warm"])).argmin(1)
    assert sorted(nearest_indices.tolist()) == [4, 5, 6, 7]


@pytest.mark.parametrize(("name", "color"), [("sunset", (225, 110, 60)), ("storm", (75, 80, 92))])
def test_style_from_encodes_sky_of_reference_and_ignores_ground(name, color):
    reference = Image.new("RGB", (50, 50), color)
    reference.paste((40, 200, 40), (0, 25, 50, 50))
    (new_color,) = compute_sky_colors(make_street(), "sky", 1, style_from={"sky": reference})
    assert FITS[name](*new_color) and np.abs(new_color - color).max() < 30


def test_style_from_includes_bottom_rows_of_reference_without_ground():
    rows = np.uint8([[[125, 150, 160]], [[165, 150, 150]], [[250, 150, 70]], [[240, 100, 50]]])
    references = {"sky": Image.fromarray(rows).resize((320, 200))}
    (result,), _ = translate_stuff(make_street(), {"sky": SKY}, "sky", style_from=references)
    red, _, blue = result[90:100].mean((0, 1))
    assert red > blue + 80


@pytest.mark.parametrize("style_name", FITS)
def test_night_sky_stays_dark(style_name):
    (color,) = compute_sky_colors(make_street(NIGHT), style_name, 1)
    assert 15 < color.mean() and color.max() < 50


def test_lamp_inside_label_of_night_sky_keeps_its_color():
    image = make_street(NIGHT)
    image[30:50, 100:120] = 90, 230, 250
    (result,), _ = translate_stuff(image, {"sky": SKY})
    assert np.abs(result[30:50, 100:120] - (90, 230, 250)).max() < 40


# ---- Alpha matting


def make_bare_tree(scale):
    """Return the mask of the twigs, and that of the crown, which a coarse sky label excludes."""
    twigs = Image.new("1", (480 * scale, 360 * scale))
    rng = np.random.default_rng(0)

    def draw_branch(start, step, depth):
        end = start + step
        line = start.real, start.imag, end.real, end.imag
        ImageDraw.Draw(twigs).line(line, fill=1, width=scale * max(1, depth - 3))
        for angle in (-0.55, 0, 0.55) if depth else ():
            draw_branch(end, 0.72 * step * np.exp(1j * (angle + rng.normal(0, 0.15))), depth - 1)

    draw_branch(scale * (240 + 300j), scale * -70j, 5)
    downsampled = torch.tensor(np.array(twigs.convert("L").reduce(scale)) > 0)[None].float()
    crown = erode(dilate(downsampled, 40), 30)[0, :300].numpy() > 0
    return np.array(twigs), np.pad(crown, ((0, 60), (0, 0))).repeat(scale, 0).repeat(scale, 1)


@pytest.mark.parametrize(("sky_color", "scale"), [(BLUE, 1), ((255, 255, 255), 1), (WHITE, 3)])
def test_matte_includes_gaps_of_tree_and_excludes_twigs(sky_color, scale):
    twigs, crown = make_bare_tree(scale)
    above_ground = np.indices(crown.shape)[0] < 300 * scale
    image = np.where(above_ground[..., None], sky_color, GROUND).astype(np.uint8)
    image[twigs] = 70, 50, 35
    (result,), _ = translate_stuff(image, {"sky": above_ground & ~crown})

    change = np.abs(result - image).sum(2)
    alpha = change / change[:, :1].clip(1)  # relative to the open sky in the same row
    assert alpha[crown & ~twigs].mean() > 0.98 and alpha[crown & twigs].mean() < 0.02


def test_half_covered_pixel_has_alpha_of_one_half():
    image = make_street(WHITE)
    image[40:100, 100:140] = 40
    image[40:100, 99] = (np.array(WHITE) + 40) // 2
    label = SKY & ~make_box_mask(SIZE, (94, 34, 146, 100))
    (result,), _ = translate_stuff(image, {"sky": label}, "storm")
    open_sky = result[70, 60]
    assert np.abs(result[70, 94:99] - open_sky).max() < 4
    assert np.abs(result[70, 99] - (open_sky + 40) / 2).max() < 4
    assert (result[70, 100:140] == 40).all()


def test_wire_inside_label_keeps_its_color():
    image = make_street(WHITE)
    image[50:52] = 45
    (result,), _ = translate_stuff(image, {"sky": SKY})
    assert np.abs(result[50:52] - 45).max() < 4 and np.abs(result[49] - result[45]).max() < 12


@pytest.mark.parametrize(
    ("sky_color", "wall_color"), [(BLUE, (240, 240, 235)), (WHITE, (200, 200, 200))]
)
def test_pale_wall_adjacent_to_sky_keeps_its_color(sky_color, wall_color):
    image = make_street(sky_color)
    image[BUILDING] = wall_color
    (result,), _ = translate_stuff(image, {"sky": SKY & ~BUILDING})
    assert (result[24:100, 64:176] == wall_color).all()
    assert np.abs(result[BUILDING] - wall_color).mean() < 2


ROWS, COLUMNS = np.indices(SKY.shape)
FACADES = {
    "plain": np.zeros_like(SKY),
    "windows": (ROWS % 8 < 4) & (COLUMNS % 6 < 3),
    "grid": (ROWS % 9 == 2) | (COLUMNS % 8 == 4),
    "tilted grid": ((ROWS + COLUMNS / 2) % 12 < 2) | ((COLUMNS - ROWS / 2) % 12 < 2),
}


@pytest.mark.parametrize("facade", FACADES)
def test_unlabeled_building_with_color_of_sky_keeps_its_color(facade):
    image = make_street(WHITE)
    image[BUILDING & FACADES[facade]] = 50
    (result,), _ = translate_stuff(image, {"sky": SKY & ~BUILDING})
    is_changed = (result != image).any(2)
    assert not is_changed[32:, 72:168].any()
    assert is_changed[BUILDING].mean() < 0.15 and is_changed[SKY & ~BUILDING].all()


@pytest.mark.parametrize(
    ("radiance", "style_name"),
    [((200, 245, 380), "sunset"), ((300, 330, 420), "sunset"), ((380, 245, 200), "blue")],
)
def test_twigs_against_overexposed_sky_do_not_turn_violet(radiance, style_name):
    twigs, crown = make_bare_tree(2)
    coverage = twigs.reshape(360, 2, 480, 2, 1).mean((1, 3))
    twig_color = 70, 50, 35
    image = (coverage * twig_color + (1 - coverage) * radiance).clip(0, 255).astype(np.uint8)
    (result,), _ = translate_stuff(image, {"sky": ~crown[::2, ::2]}, style_name)

    def compute_magenta(pixels):
        return pixels[..., [0, 2]].min(-1) - pixels[..., 1]

    expected = coverage * twig_color + (1 - coverage) * result[:, :1]  # column 0 is open sky
    is_mixed = (coverage[..., 0] > 0) & (coverage[..., 0] < 1)
    assert (compute_magenta(result) - compute_magenta(expected))[is_mixed].mean() < 15


@pytest.mark.parametrize("name", ["building", "airplane", "street-sign"])
@pytest.mark.parametrize("label", [SKY, SKY & ~BUILDING], ids=["overlapping", "disjoint"])
def test_labeled_segment_is_unchanged_except_at_its_boundary(name, label):
    image = np.full_like(make_street(), WHITE)
    (result,), mask = translate_stuff(image, {"sky": label, name: BUILDING})
    is_changed = (result != image).any(2)
    assert is_changed[SKY & ~BUILDING].all() and mask[is_changed].all()
    assert not mask[22:98, 62:178].any() and not mask[108:].any()


def test_matte_fills_gap_between_label_and_labeled_white_building():
    gap = make_box_mask(SIZE, (50, 10, 190, 100)) & ~BUILDING
    image = make_street(WHITE)
    (result,), _ = translate_stuff(image, {"sky": SKY & ~gap & ~BUILDING, "building": BUILDING})
    assert np.abs(result - result[:, :1])[gap].mean() < 4


@pytest.mark.parametrize("name", ["tree-merged", "vegetation", "fence"])
def test_matte_extends_into_porous_classes(name):
    hedge = make_box_mask(SIZE, (0, 60, 20, 100))
    (result,), _ = translate_stuff(make_street(), {"sky": SKY & ~hedge, name: hedge})
    assert np.abs(result[70, 10] - result[70, 30]).max() < 8


@pytest.mark.parametrize("name", ["sky", "sky-other-merged", "water", "skyscraper"])
def test_only_sky_extends_beyond_its_label(name):
    label = make_box_mask(SIZE, (0, 0, 230, 100))
    (result,), mask = translate_stuff(make_street(), {name: label}, classes=[name])
    expected = SKY if name in ("sky", "sky-other-merged") else label
    assert np.array_equal(mask, expected)
    assert np.array_equal((result != make_street()).any(2), expected)


@pytest.mark.parametrize("name", ["sky", "road"])
def test_generated_instance_is_subtracted_from_region(name):
    x = torch.from_numpy(make_street()).permute(2, 0, 1)
    sheep = torch.from_numpy(make_box_mask(SIZE, (100, 60, 150, 120)))
    segments = Segment.of(name, torch.from_numpy(SKY), thing=False)
    segments += Segment.of("sheep", sheep, generated=True)
    stuff = {name: load_model("sky")}
    (region,) = panoptic.find_regions(x, segments, stuff, sky.build_matted_region)
    assert torch.equal(region.B > 0, torch.from_numpy(SKY) & ~sheep)


def test_sky_is_blended_over_earlier_region():
    """Where the sky's alpha is below 1, the style of `all` must show, not the original color."""
    image = make_street(WHITE)
    masks = {"sky": SKY & ~BUILDING}
    (only_all,), _ = translate_stuff(image, masks, classes=["all"])
    (only_sky,), _ = translate_stuff(image, masks)
    (both,), _ = translate_stuff(image, masks, classes=["all", "sky"])
    assert only_all[BUILDING][:, 2].max() < WHITE[2] - 40
    assert (both[..., 2] <= np.maximum(only_all, only_sky[:, :1])[..., 2] + 4)[SKY].all()


@pytest.mark.parametrize("size", [(1, 1), (2, 1), (1, 7), (5, 5), (2000, 1), (3, 1900)])
@pytest.mark.parametrize("name", ["sky", "water"])
def test_translate_accepts_any_image_size(size, name):
    image = np.full((*size[::-1], 3), BLUE, np.uint8)
    (result,), mask = translate_stuff(image, {name: np.ones(size[::-1], bool)}, classes=[name])
    assert mask.all() and FITS["sunset"](*result.mean((0, 1)))


@pytest.mark.parametrize("level", [0, 255])
def test_black_or_white_sky_produces_no_nan(level):
    (color,) = compute_sky_colors(make_street((level,) * 3), "sunset", 1, relight=True)
    assert color.max() < 3 if level == 0 else FITS["sunset"](*color)


def test_dilate_geodesic_matches_bellman_ford():
    cost = np.random.default_rng(0).random((9, 11), np.float32)
    distance = np.full(cost.shape, np.inf)
    distance[4, 5] = 0
    mask = sky.dilate_geodesic(torch.tensor(distance == 0)[None].float(), torch.tensor(cost))
    for _ in range(cost.size):
        for row, column in np.ndindex(cost.shape):
            neighbors = distance[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2]
            distance[row, column] = min(distance[row, column], neighbors.min() + cost[row, column])
    assert 9 < mask.sum() < cost.size and np.array_equal(mask[0], distance < 1)


@needs_shared
def test_matte_excludes_real_white_building_and_includes_gaps_of_real_tree():
    def find_changed_pixels(file_name):
        path = SHARED_DATA / "cars-sheep/val2017" / file_name
        annotations = SHARED_DATA / "cars-sheep/annotations/panoptic_val2017.json"
        image = np.asarray(Image.open(path))
        segments = LabelIndex([path], [annotations], []).read_segments(path, image.shape[1::-1])
        (result,), _ = translate_stuff(image, segments, classes=["sky-other-merged"])
        return np.abs(result - image).max(2) > 30

    assert find_changed_pixels("000000393093.jpg")[40:130, 120:300].mean() < 0.02
    assert find_changed_pixels("000000191013.jpg")[200:400, 380:].mean() < 0.001  # a tilted mural
    assert find_changed_pixels("000000146831.jpg")[:40, 70:130].mean() > 0.75  # a bare tree
    assert find_changed_pixels("000000085376.jpg")[120:200, 280:390].mean() > 0.9


# ---- Clouds

CLOUD = make_box_mask(SIZE, (100, 40, 135, 52))


def make_cloudy_street():
    return np.where(CLOUD[..., None], 235, make_street()).astype(np.uint8)


@pytest.mark.parametrize("style_name", FITS)
def test_cloud_is_preserved_without_halo(style_name):
    cloudless, _ = translate_stuff(make_street(), {"sky": SKY}, style_name, styles=3)
    cloudy, _ = translate_stuff(make_cloudy_street(), {"sky": SKY}, style_name, styles=3)
    assert np.abs(cloudy - cloudless)[:, ~CLOUD].max() < 8
    assert (cloudy - cloudless)[:, CLOUD].mean((1, 2)).min() > 25


def test_cloud_takes_color_of_new_style():
    (result,), _ = translate_stuff(make_cloudy_street(), {"sky": SKY})
    red, _, blue = result[CLOUD].mean(0)
    assert red > blue + 60


class SharpeningAutoencoder:
    """A mock of a full-image SRA model. It darkens the image, and adds halos to bright areas."""

    def content(self, x):
        return x

    def decode(self, c, s):
        return 2 * c - torch.max_pool2d(c, 3, 1, 1) - 0.3


def test_full_image_model_adds_no_halo_to_cloud():
    model = sra.Model(SharpeningAutoencoder(), SharpeningAutoencoder(), sra.Settings(size=32), CPU)
    cloudless, cloudy = (
        np.array(piit.translate(Image.fromarray(image), {"sky": SKY}, [], {"sky": model}).styles[0])
        for image in (make_street(), make_cloudy_street())
    )
    assert np.abs(cloudless[:80] - (np.array(BLUE) - 38)).max() < 3
    assert np.abs(cloudy.astype(int) - cloudless)[~CLOUD].max() < 8


def test_other_region_keeps_its_detail():
    image = np.asarray(make_noise_image(*SIZE)) // 4 + 100
    (result,), _ = translate_stuff(image, {"road": ~SKY}, "storm", classes=["road"])
    residual = (result - image)[~SKY].reshape(60, 240, 3)
    assert np.abs(residual).mean() > 5
    assert np.diff(residual, axis=1).std() < 2  # it is 26 for the noise itself


# ---- Relighting


@pytest.mark.parametrize("style_name", FITS)
def test_relight_scales_ground_by_cube_root_of_sky_ratio(style_name):
    (unlit,), _ = translate_stuff(make_street(), {"sky": SKY}, style_name)
    (relit,), mask = translate_stuff(make_street(), {"sky": SKY}, style_name, relight=True)
    gain = np.minimum(np.cbrt(unlit[SKY].mean(0) / BLUE), 1.05)
    assert np.abs(relit[~SKY] - gain * GROUND).max() <= 0.51
    assert np.array_equal(relit[SKY], unlit[SKY]) and mask.all()


def test_relight_adds_no_halo():
    """A mixed pixel must stay between the colors of the foreground and the sky."""
    B = torch.linspace(0, 1, 50)[None]
    x = torch.lerp(torch.tensor(60.0), torch.tensor(240.0), B).expand(3, 1, 50).byte()
    y = torch.lerp(torch.tensor(60.0), torch.tensor(90.0), B).expand(3, 1, 50).byte()
    relit = sky.relight_image(x, y, B)[0, 0].int()
    assert relit[0] < 50 and relit[-1] == 90 and set(relit.diff().tolist()) <= {0, 1, 2}


def test_relight_without_sky_changes_nothing():
    (result,), mask = translate_stuff(make_street(), {"sky": np.zeros_like(SKY)}, relight=True)
    assert np.array_equal(result, make_street()) and not mask.any()
