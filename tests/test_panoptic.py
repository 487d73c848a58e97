"""Sec. 3.2, tested with stub networks whose outputs have a closed form."""

import numpy as np
import pytest
import torch
from conftest import CPU, make_box_mask, make_noise_image
from PIL import Image
from torch.testing import assert_close

import panoptic
import piit
import sra
import tra
from data import Segment
from extensions.crops import CropModel
from extensions.settings import TRASettings

pytestmark = pytest.mark.usefixtures("seeded")

SIZE = (64, 64)
CAR_BOX = (4, 30, 24, 44)
PERSON_BOX = (50, 40, 56, 60)
SKY_BOX = (0, 0, 64, 28)
SHEEP_BOX = (4, 20, 24, 34)  # CAR_BOX, shifted up by 10 rows into SKY_BOX


class OffsetGenerator:
    """A stub of G_r that adds `level` to the entire image, and shifts each mask up by `shift`."""

    def __init__(self, level, shift=0):
        self.level = level
        self.shift = shift
        self.inputs = []  # in 0..255

    def __call__(self, x, a, present):
        self.inputs.append(((x + 1) * 127.5).round())
        return x + self.level / 127.5, a.roll(-self.shift, 2)

    def build_model(self, source, target):
        return tra.Model(self, source, target, tra.Settings(size=64), CPU)


class ConstantGenerator(OffsetGenerator):
    """A stub of G_r that fills the entire image with the gray value `level`."""

    def __call__(self, x, a, present):
        return torch.full_like(x, self.level / 127.5 - 1), a.roll(-self.shift, 2)


class OffsetAutoencoder:
    """A stub autoencoder that adds `level`, and the style code's first element, to the image."""

    def __init__(self, level):
        self.level = level

    def content(self, x):
        return x

    def decode(self, c, s):
        return c + (self.level + round(s[0, 0].item())) / 127.5

    def build_model(self):
        return sra.Model(self, self, sra.Settings(size=64), CPU)


def get_style_offset(seed):
    """Return the value that `OffsetAutoencoder` adds for the style code of `seed`."""
    return round(sra.random_style(seed)[0, 0].item())


def make_mask(box):
    return torch.from_numpy(make_box_mask(SIZE, box))


def make_segment(name, box, **flags):
    return Segment.of(name, make_mask(box), **flags)[0]


def make_street_segments():
    return [
        make_segment("car", CAR_BOX),
        make_segment("person", PERSON_BOX),
        make_segment("sky", SKY_BOX, thing=False),
        make_segment("grass", (0, 24, 64, 30), thing=False),
    ]


def make_gray_tensor(level):
    return torch.full((3, 64, 64), level, dtype=torch.uint8)


def make_gray_image(level, size=SIZE):
    return Image.new("RGB", size, (level, level, level))


def make_style(value):
    return torch.full((1, 8), float(value))


def get_red_channel(image):
    return np.asarray(image)[..., 0]


# ---- Eq. 3 and Eq. 5


@pytest.mark.parametrize("is_soft", [False, True])
def test_paste_region_matches_equation_5(is_soft):
    height = panoptic.CHUNK_ROWS + 3
    x, x_hat = torch.randint(256, (2, 3, height, 2), dtype=torch.uint8)
    B = torch.randint(5, (height, 2)) / 4 if is_soft else torch.rand(height, 2) < 0.5
    result = panoptic.paste_region(x, x_hat, B)
    assert result.dtype == torch.uint8 and result.shape == x.shape

    elements = [tensor.flatten().tolist() for tensor in (result, x, x_hat, B.expand(3, -1, -1))]
    for value, original, translated, alpha in zip(*elements):
        assert value == round(alpha * translated + (1 - alpha) * original)


def test_paste_region_saturates_float_input():
    x = torch.zeros(3, 1, 2, dtype=torch.uint8)
    x_hat = torch.tensor([-20.0, 300.0]).expand(3, 1, 2)  # bicubic resampling can overshoot
    assert panoptic.paste_region(x, x_hat, torch.ones(1, 2)).tolist() == 3 * [[[0, 255]]]


def test_paste_regions_matches_equation_3_for_two_models():
    stuff = {
        "sky": OffsetAutoencoder(10).build_model(),
        "grass": OffsetAutoencoder(-20).build_model(),
    }
    x_thing = make_gray_tensor(50)
    regions = panoptic.find_regions(x_thing, make_street_segments(), stuff)
    for value in range(3):
        result = panoptic.paste_regions(
            x_thing, regions, [make_style(value), make_style(2 * value)]
        )
        expected = make_gray_tensor(50)
        expected[:, :28] = 50 + 10 + value
        expected[:, 24:30] = 50 - 20 + 2 * value  # in rows 24 to 27, the later region overrides
        assert_close(result, expected)

    with pytest.raises(ValueError):  # each region needs a style code
        panoptic.paste_regions(x_thing, regions, [make_style(0)])


# ---- Regions and generated instances


@pytest.mark.parametrize("alpha", [True, 0.5], ids=["binary-mask", "alpha-matte"])
@pytest.mark.parametrize(
    "name, subtracted_boxes",
    [
        ("sky", [SHEEP_BOX, PERSON_BOX]),
        ("sheep", [PERSON_BOX]),
        ("tree", [SHEEP_BOX]),
        ("all", []),
    ],
)
def test_find_regions_subtracts_generated_instances_of_other_classes(name, subtracted_boxes, alpha):
    segments = [
        make_segment("car", CAR_BOX),  # not generated, so it is never subtracted
        make_segment("sheep", SHEEP_BOX, generated=True),
        make_segment("tree", PERSON_BOX, generated=True),
    ]
    x_thing = make_gray_tensor(50)
    model = OffsetAutoencoder(10).build_model()
    full_region = panoptic.Region(torch.full(SIZE, alpha), sra.restyler(model, x_thing))

    def find_full_region(*arguments):
        assert arguments == (name, model, x_thing, segments)
        return full_region

    (region,) = panoptic.find_regions(x_thing, segments, {name: model}, find_full_region)
    expected = torch.full(SIZE, alpha)
    for box in subtracted_boxes:
        expected[make_mask(box)] = 0
    assert_close(region.B, expected)
    assert_close(region.restyle(make_style(0)), make_gray_tensor(60))
    assert (full_region.B == alpha).all()  # the result of `find` is not modified


def test_labeled_regions_exclude_generated_instances_of_other_classes():
    segments = [*make_street_segments(), make_segment("sheep", SHEEP_BOX, generated=True)]
    stuff = dict.fromkeys(["sky", "sheep", "all"], OffsetAutoencoder(10).build_model())
    sky, sheep, full_image = panoptic.find_regions(make_gray_tensor(50), segments, stuff)
    assert_close(sky.B, make_mask(SKY_BOX) & ~make_mask(SHEEP_BOX))
    assert_close(sheep.B, make_mask(SHEEP_BOX))
    assert full_image.B.all()


# ---- Fig. 1 and Fig. 2


def build_chained_models():
    return [
        OffsetGenerator(60, shift=10).build_model("car", "sheep"),
        OffsetGenerator(-25).build_model("person", "tree"),
    ]


def test_translate_things_chains_models_and_skips_absent_classes():
    original_segments = make_street_segments()
    things = [OffsetGenerator(7).build_model("bus", "cow"), *build_chained_models()]
    x_thing, segments = panoptic.translate_things(make_gray_tensor(100), original_segments, things)
    assert_close(x_thing, make_gray_tensor(100 + 60 - 25))
    assert len(original_segments) == 4 and segments[:4] == original_segments
    generated = [(segment.name, segment.box, segment.generated) for segment in segments[4:]]
    assert generated == [("sheep", SHEEP_BOX, True), ("tree", PERSON_BOX, True)]


def test_translate_applies_tra_models_and_then_sra_as_in_figure_2():
    stuff = {"sky": OffsetAutoencoder(10).build_model()}
    result = piit.translate(
        make_gray_image(100), make_street_segments(), build_chained_models(), stuff, paper=True
    )
    expected = np.full(SIZE, 100 + 60 - 25)
    assert np.array_equal(get_red_channel(result.things), expected)
    is_sky = make_box_mask(SIZE, SKY_BOX) & ~make_box_mask(SIZE, SHEEP_BOX)
    expected[is_sky] += 10 + get_style_offset(0)
    assert np.array_equal(get_red_channel(result.styles[0]), expected)


def test_translate_supports_each_level_of_figure_1():
    sheep = [OffsetGenerator(60).build_model("car", "sheep")]
    dusk = OffsetAutoencoder(10).build_model()
    pixels = {"sky": (5, 40), "car": (37, 14), "person": (50, 53), "unlabeled": (60, 35)}

    def find_changed_classes(things, stuff):
        result = piit.translate(make_gray_image(100), make_street_segments(), things, stuff)
        red = get_red_channel(result.styles[0])
        return {name for name, pixel in pixels.items() if red[pixel] != 100}

    assert find_changed_classes([], {"all": dusk}) == {"sky", "car", "person", "unlabeled"}
    assert find_changed_classes([], {"sky": dusk}) == {"sky"}
    assert find_changed_classes(sheep, {}) == {"car"}
    assert find_changed_classes([], {"person": dusk}) == {"person"}
    assert find_changed_classes(sheep, {"sky": dusk}) == {"sky", "car"}


# ---- With the extensions


def test_default_translation_passes_output_of_first_model_to_second():
    first, second = build_chained_models()
    image = make_gray_image(100)
    first_output = get_red_channel(piit.translate(image, make_street_segments(), [first]).things)
    output = get_red_channel(piit.translate(image, make_street_segments(), [first, second]).things)
    assert first_output[25, 10] > 130
    assert np.array_equal(second.G.inputs[0][0, 0], first_output)
    assert output[25, 10] == first_output[25, 10]
    assert output[50, 53] < 90


def test_default_translation_modifies_only_pixels_of_selected_things_and_regions():
    things = [
        ConstantGenerator(200, shift=10).build_model("car", "sheep"),
        ConstantGenerator(50).build_model("person", "tree"),
    ]
    stuff = {
        "sky": OffsetAutoencoder(10).build_model(),
        "grass": OffsetAutoencoder(-20).build_model(),
    }
    result = piit.translate(make_gray_image(100), make_street_segments(), things, stuff, seed=1)
    image = np.asarray(result.styles[0])
    is_changed = np.asarray(result.mask) > 0

    assert (image[make_box_mask(SIZE, SHEEP_BOX)] == 200).all()  # also where it overlaps the sky
    assert (image[make_box_mask(SIZE, PERSON_BOX)] == 50).all()
    offset = get_style_offset(1)
    assert image[[5, 26, 50], 40, 0].tolist() == [110 + offset, 80 + offset, 100]
    assert (image[~is_changed] == 100).all() and not is_changed[50, 40]


def test_generated_instance_is_restyled_but_not_translated_again():
    labeled_sheep_box = (40, 30, 60, 44)
    segments = [make_segment("car", CAR_BOX), make_segment("sheep", labeled_sheep_box)]
    things = [
        ConstantGenerator(200).build_model("car", "sheep"),
        ConstantGenerator(50).build_model("sheep", "cow"),
    ]
    stuff = {"sheep": OffsetAutoencoder(10).build_model()}
    result = piit.translate(make_gray_image(0), segments, things, stuff)
    assert get_red_channel(result.things)[35, [10, 50]].tolist() == [200, 50]
    restyled_level = 210 + get_style_offset(0)
    assert get_red_channel(result.styles[0])[35, [10, 50]].tolist() == [restyled_level, 50]

    _, segments = panoptic.translate_things(make_gray_tensor(0), segments, things)
    assert [segment.box for segment in segments if segment.name == "cow"] == [labeled_sheep_box]


@pytest.mark.parametrize("cabin_box", [(60, 80, 90, 92), (110, 80, 140, 92)], ids=["left", "right"])
def test_paper_mode_blends_generated_crop_around_both_masks_without_seam(cabin_box):
    image = make_gray_image(100, size=(200, 140))
    car = make_box_mask(image.size, (60, 92, 140, 110)) | make_box_mask(image.size, cabin_box)
    # The crop box is (52, 22, 148, 118). It has G's input size, so no pixel is resampled.
    cfg = TRASettings(size=96, mode="crops", crop_aspect=1.0, crop_margin=0.1)
    model = CropModel(OffsetGenerator(60, shift=40), "car", "sheep", cfg, CPU, aspect=1.0)

    result = piit.translate(image, {"car": [car]}, [model], paper=True)
    difference = get_red_channel(result.things).astype(int) - 100
    assert (difference[car] == 60).all() and (difference[np.roll(car, -40, 0)] == 60).all()
    assert not difference[:30].any() and not difference[:, :52].any()
    assert max(np.abs(np.diff(difference, axis=axis)).max() for axis in (0, 1)) < 15


@pytest.mark.parametrize("paper", [False, True])
def test_edits_to_paper_files_change_output_of_shipped_models(paper, monkeypatch):
    """The extensions must call the paper's code, so that a reader's edit of it takes effect."""
    things = [piit.load("instagan" if paper else "sheep", "tra")]
    stuff = {"sky": piit.load("munit" if paper else "sky", "sra")}
    image = make_noise_image(4, 4).resize(SIZE)
    generate_instances = tra.generate_instances
    build_restyler = sra.restyler

    def translate_image():
        result = piit.translate(image, make_street_segments(), things, stuff, paper=paper)
        return np.asarray(result.styles[0])

    def generate_inverted_instances(model, batch):
        fake = generate_instances(model, batch)
        return fake._replace(x=-fake.x)

    def build_darkening_restyler(model, x):
        return lambda s_r: build_restyler(model, x)(s_r) // 2

    baseline = translate_image()
    edits = [
        (tra, "generate_instances", generate_inverted_instances),
        (sra, "restyler", build_darkening_restyler),
        (panoptic, "translate_things", lambda x, segments, *_: (x, segments)),
        (panoptic, "paste_region", lambda x, x_hat, B: x),
    ]
    for module, name, replacement in edits:
        with monkeypatch.context() as patch:
            patch.setattr(module, name, replacement)
            assert not np.array_equal(translate_image(), baseline), f"{name} was not called"
