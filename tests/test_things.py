"""TRA with the extensions: inpainting, occlusion, placement and relighting."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from conftest import CPU, SHARED_DATA, make_box_mask, make_noise_image, needs_shared
from evaluate import ILLUMINATIONS, score_video

import piit
import tra
from data import (
    Photos,
    Segment,
    box_to_slices,
    build_union_mask,
    get_class_mask,
    get_full_box,
    get_size,
    resize,
    to_uint8,
)
from extensions.crops import CropModel, crop_instance, is_facing_right
from extensions.filters import erode
from extensions.inpainting import remove_instances
from extensions.placement import replace_instances
from extensions.redraw import RedrawModel, render_latent_codes
from extensions.settings import TRASettings
from readers.images import to_tensor

SIZE = 320, 240
FULL_BOX = 0, 0, *SIZE
ROAD_LEVEL = 120
MAGENTA = 250, 0, 250

# ---- Inputs and stub models


def make_segment(name, box, size=SIZE, **flags):
    return Segment.of(name, torch.from_numpy(make_box_mask(size, box)), **flags)[0]


def make_car(left=100, top=140, name="car"):
    """Return a side view of 110x50 pixels, with its hood on the right."""
    mask = torch.ones(50, 110, dtype=torch.bool)
    mask[:22, 75:] = False
    return Segment.of(name, mask, left, top)[0]


def fill_segment(x, segment, color):
    mask = build_union_mask([segment], get_full_box(x))
    x[:, mask] = torch.tensor(color).byte().expand(3)[:, None]


def make_street(*cars):
    """Return a noisy road below a row of colored houses, with `cars` in red."""
    noise = np.random.default_rng(0).integers(-6, 7, SIZE[::-1])
    x = torch.from_numpy(ROAD_LEVEL + noise).byte().repeat(3, 1, 1)
    house_colors = [240, (200, 60, 40), 15, (50, 150, 60), (60, 90, 200)] * 2
    for index, color in enumerate(house_colors):
        fill_segment(x, make_segment("house", (32 * index, 0, 32 * index + 32, 90)), color)
    for car in cars:
        fill_segment(x, car, (170, 40, 40))
    return x


def get_generated_instance(segments):
    (instance,) = [segment for segment in segments if segment.generated]
    return instance


def get_interior_pixels(y, segments):
    """Return the pixels (3, count) of the generated instance, without its boundary."""
    mask = build_union_mask([get_generated_instance(segments)], get_full_box(y))
    return y[:, erode(mask[None].float(), 2)[0] > 0].float()


@pytest.fixture(scope="module")
def sheep_model():
    return piit.load("sheep", "tra", device="cpu")


def make_stub_model(source="car", target="sheep", inputs=None, level=1.0, **settings):
    """Return a crop model that generates a body of the gray `level`, with its higher end left.

    G appends its image and mask to the list `inputs`.
    """
    cfg = TRASettings(mode="crops", size=96, **settings)
    margin = round(96 * cfg.crop_margin / (1 + 2 * cfg.crop_margin))
    b = torch.full((1, 1, 96, 96), -1.0)
    b[..., 48:-margin, margin:-margin] = 1
    b[..., margin:48, margin:40] = 1

    def G(x, a, present):
        if inputs is not None:
            inputs.append((to_uint8(x[0]), a))
        return torch.full_like(x, level), b

    return CropModel(G, source, target, cfg, CPU, 1.2)


def make_empty_mask_model():
    """Return a crop model that generates no instance, so that the inpainting is visible."""
    return replace(make_stub_model(), G=lambda x, a, present: (x, torch.full_like(a, -1)))


def make_redraw_stub(inputs, code=0, latent_codes=None):
    cfg = TRASettings(mode="redraw", size=96, code=code)
    G = make_stub_model(inputs=inputs).G
    return RedrawModel(G, "car", "sheep", cfg, CPU, 1.2, latent_codes)


# ---- Inpainting


def test_inpainting_changes_only_car_margin_and_shadow():
    car = make_car()
    x = make_street(car)
    fill_segment(x, make_segment("bumper", (97, 170, 100, 180)), MAGENTA)
    fill_segment(x, make_segment("shadow", (100, 190, 210, 198)), 30)
    y = remove_instances(x, [car], [car])
    assert (y[:, 100:].int() - ROAD_LEVEL).abs().max() < 25
    y[:, 132:204, 92:218] = x[:, 132:204, 92:218]
    assert torch.equal(y, x)


def test_inpainting_extends_colors_and_masks_of_stuff():
    car = make_car()
    sky = make_segment("sky", (0, 0, 320, 165), thing=False)
    road = make_segment("road", (0, 165, 320, 240), thing=False)
    x = make_street()
    fill_segment(x, sky, 220)
    fill_segment(x, car, 0)
    for stuff in (sky, road):
        stuff.mask &= ~build_union_mask([car], stuff.box)

    y, segments = replace_instances(make_empty_mask_model(), x, [sky, road, car])
    assert y[:, 140:160].min() > 200 and y[:, 170:].max() < 140
    assert [segment.name for segment in segments] == ["sky", "road"]
    assert not any(segment.thing for segment in segments)
    sky_mask = get_class_mask("sky", segments, x)
    assert sky_mask[:163].all() and not sky_mask[167:].any()
    assert get_class_mask("road", segments, x)[167:].all()


def test_output_segments_partition_image():
    cars = [make_car(), make_car(130, 130), make_car(230, 10)]
    person = make_segment("person", (140, 120, 150, 220))
    sky = make_segment("sky", FULL_BOX, thing=False)
    _, segments = replace_instances(make_stub_model(), make_street(*cars), [sky, person, *cars])
    assert sorted(segment.name for segment in segments) == ["person", *3 * ["sheep"], "sky"]
    assert sum(segment.area for segment in segments) == 320 * 240
    assert build_union_mask(segments, FULL_BOX).all()


def test_large_inpainting_region_has_road_texture():
    noise = torch.from_numpy(np.random.default_rng(0).normal(0, 8, (1, 100, 200)))
    x = (ROAD_LEVEL + resize(noise, (800, 400), "bicubic")).round().byte().repeat(3, 1, 1)
    car = make_segment("car", (150, 100, 650, 300), get_size(x))
    y = remove_instances(x, [car], [])
    crop = box_to_slices(car.box)
    assert 0.7 < y[crop].float().std() / x[crop].float().std() < 1.3


def test_adjacent_car_does_not_bleed_into_inpainting():
    cars = [make_car(40), make_car(152)]
    y = remove_instances(make_street(*cars), cars, cars).int()
    assert (y[0] - y[1])[100:].max() < 5


@pytest.mark.parametrize("box, expected", [((100, 140, 210, 200), ROAD_LEVEL), (FULL_BOX, 200)])
def test_inpainting_without_background_is_not_black(box, expected):
    """The fill has the color of the surrounding bus, or of the car if that covers the image."""
    x = torch.full((3, 240, 320), ROAD_LEVEL, dtype=torch.uint8)
    car = make_segment("car", box)
    fill_segment(x, car, 200)
    y = remove_instances(x, [car], [car, *Segment.of("bus", ~build_union_mask([car], FULL_BOX))])
    assert (y == expected).all()


# ---- Occlusion. The car's box is (100, 140, 210, 190).


def remove_car(*things):
    """Return the car's mask, the mask of the pixels that its removal changes, and the segments."""
    car = make_car()
    x = make_street(car)
    for thing in things:
        fill_segment(x, thing, MAGENTA)
    y, segments = replace_instances(make_empty_mask_model(), x, [*things, car])
    assert torch.equal(remove_instances(x, [car], [*things, car]), y)
    return build_union_mask([car], FULL_BOX), (y != x).any(0), segments


BACKGROUND_BOXES = {
    "facade": (10, 10, 310, 215),
    "distant facade": (10, 10, 310, 170),
    "distant facade behind half": (150, 10, 310, 170),
    "ground": (0, 160, 320, 240),
    "ground up to the horizon": (0, 100, 320, 240),
    "ground at the wheels": (0, 182, 320, 240),
    "ground under half": (0, 160, 150, 240),
}


@pytest.mark.parametrize("name", ["anything", "car park", "bus_lane"])
@pytest.mark.parametrize("case", BACKGROUND_BOXES)
def test_overlapping_background_does_not_change_result(case, name):
    car = make_car()
    x = make_street(car)
    background = make_segment(name, BACKGROUND_BOXES[case])
    expected, _ = replace_instances(make_stub_model(), x, [car])
    y, _ = replace_instances(make_stub_model(), x, [car, background])
    assert torch.equal(y, expected)


def test_parking_lot_is_background_even_if_one_car_is_on_its_edge():
    cars = [make_car(20), make_car(180)]
    x = make_street(*cars)
    parking_lot = make_segment("parking lot", (0, 100, 240, 240))
    expected = remove_instances(x, cars, cars)
    assert torch.equal(remove_instances(x, cars, [*cars, parking_lot]), expected)


PARTS = {
    "driver": [("person", (130, 144, 155, 170))],
    "protruding driver": [("person", (130, 134, 155, 170))],
    "wheel inside": [("wheel", (115, 168, 137, 190))],
    "protruding wheels": [("Tire", (115, 178, 140, 203)), ("front_wheel", (170, 178, 195, 203))],
    "adjacent wheel": [("wheel", (115, 191, 140, 206))],
    "protruding plate": [("license plate", (205, 175, 220, 183))],
    "unnamed part": [("anything", (190, 170, 209, 180))],
    "equal duplicate": [("truck", (100, 140, 210, 190))],
    "larger duplicate": [("truck", (96, 136, 214, 194))],
    "smaller duplicate": [("anything", (105, 144, 205, 190))],
    "duplicate with wheel": [("truck", (98, 138, 212, 200)), ("wheel", (115, 178, 137, 200))],
}


@pytest.mark.parametrize("case", PARTS)
def test_parts_are_removed_with_car(case):
    parts = [make_segment(name, box) for name, box in PARTS[case]]
    car_mask, is_changed, segments = remove_car(*parts)
    assert is_changed[car_mask | build_union_mask(parts, FULL_BOX)].all() and not segments


def test_driver_in_hole_of_car_mask_is_removed():
    car = make_car()
    driver = make_segment("person", (130, 144, 155, 170))
    x = make_street(car)
    fill_segment(x, driver, MAGENTA)
    car.mask[box_to_slices(driver.box, car.box)] = False
    y, segments = replace_instances(make_empty_mask_model(), x, [car, driver])
    assert y[1][box_to_slices(driver.box)].min() > 90 and not segments


OCCLUDERS = {
    "in front": ("thing", (130, 110, 150, 210)),
    "child": ("thing", (130, 150, 145, 189)),
    "dog with the shape of a wheel": ("dog", (115, 170, 140, 192)),
    "larger than the car": ("thing", (110, 60, 170, 240)),
    "behind the hood": ("thing", (185, 142, 195, 162)),
    "adjacent": ("thing", (0, 60, 320, 142)),
    "wide and upright": ("thing", (150, 60, 320, 230)),
    "wide person": ("person", (90, 150, 230, 240)),
    "cyclist above the ground": ("person", (130, 100, 160, 180)),
    "bus before the lower half": ("School_Bus 2", (0, 160, 320, 240)),
    "bus with the car in its window": ("bus", (0, 60, 320, 230)),
    "distant wheel": ("wheel", (220, 170, 240, 190)),
    "door of a building": ("door", (120, 90, 150, 141)),
}


@pytest.mark.parametrize("case", OCCLUDERS)
def test_occluder_is_unchanged(case):
    car = make_car()
    occluder = make_segment(*OCCLUDERS[case])
    x = make_street(car)
    fill_segment(x, occluder, MAGENTA)
    crop = box_to_slices(occluder.box)
    y, segments = replace_instances(make_stub_model(), x, [car, occluder])
    assert torch.equal(y[crop], x[crop])
    assert get_class_mask(occluder.name, segments, x)[crop].all()
    assert torch.equal(remove_instances(x, [car], [car, occluder])[crop], x[crop])


def test_child_before_far_end_of_oblique_car_is_unchanged():
    car = make_car()
    car.mask[35:, :50] = False  # the far end touches the ground at row 175
    child = make_segment("person", (115, 148, 127, 177))
    x = make_street(car)
    fill_segment(x, child, MAGENTA)
    crop = box_to_slices(child.box)
    assert torch.equal(remove_instances(x, [car], [car, child])[crop], x[crop])


@pytest.mark.parametrize("name", ["car", "anything"])
@pytest.mark.parametrize("box", [(60, 160, 260, 230), (150, 150, 300, 220), (104, 143, 214, 193)])
def test_unselected_instance_in_front_is_unchanged(box, name):
    _, is_changed, _ = remove_car(make_segment(name, box, frozen=True))
    assert is_changed.any() and not is_changed[box_to_slices(box)].any()


DISTANT_BOXES = {"narrow": (80, 125, 150, 165), "wide": (20, 60, 300, 175)}


@pytest.mark.parametrize("case", DISTANT_BOXES)
def test_bus_behind_car_does_not_change_result(case):
    car = make_car()
    x = make_street(car)
    expected, _ = replace_instances(make_stub_model(), x, [car])
    y, _ = replace_instances(make_stub_model(), x, [car, make_segment("bus", DISTANT_BOXES[case])])
    assert torch.equal(y, expected)


@pytest.mark.parametrize("case", DISTANT_BOXES)
def test_unselected_instance_behind_loses_only_its_overlap_with_car(case):
    vehicle = make_segment("car", DISTANT_BOXES[case], frozen=True)
    car_mask, is_changed, segments = remove_car(vehicle)
    visible_mask = build_union_mask([vehicle], FULL_BOX) & ~car_mask
    assert is_changed[car_mask].all() and not is_changed[visible_mask].any()
    assert torch.equal(build_union_mask(segments, FULL_BOX), visible_mask)


def test_bus_between_two_cars_occludes_only_far_car():
    cars = [make_car(), make_segment("car", (230, 90, 280, 115))]
    bus = make_segment("bus", (20, 60, 260, 175))
    x = make_street(*cars)
    is_changed = (remove_instances(x, cars, [*cars, bus]) != x).any(0)
    assert is_changed[build_union_mask(cars[:1], FULL_BOX)].all()
    assert not is_changed[90:115, 230:260].any() and is_changed[90:115, 260:280].all()


def test_wheel_between_two_cars_belongs_to_car_with_more_overlap():
    unselected_car = make_segment("car", (208, 140, 318, 190), frozen=True)
    own_wheel = make_segment("wheel", (186, 180, 206, 200))
    other_wheel = make_segment("wheel", (209, 180, 229, 200))
    _, is_changed, _ = remove_car(unselected_car, own_wheel, other_wheel)
    assert is_changed[box_to_slices(own_wheel.box)].all()
    assert not is_changed[box_to_slices(other_wheel.box)].any()


def test_second_model_preserves_instances_of_first():
    car = make_car()
    bus = make_segment("bus", (130, 165, 170, 189))
    first, generated = replace_instances(make_stub_model(), make_street(car), [car])
    second, _ = replace_instances(make_stub_model("bus"), first, [*generated, bus])
    mask = build_union_mask(generated, FULL_BOX)
    assert torch.equal(second[:, mask], first[:, mask])


# ---- The input of each kind of model


def test_crop_model_receives_original_crops():
    cars = [make_car(), make_car(170, 110)]
    x = make_street(*cars)
    inputs = []
    model = make_stub_model(inputs=inputs, crop_margin=1 / 6)
    replace_instances(model, x, cars)
    for car, (input_image, _) in zip(reversed(cars), inputs, strict=True):
        assert torch.equal(input_image, crop_instance(x, car, model.settings).x)


def test_redraw_model_receives_inpainted_crop_as_in_training():
    car = make_car()
    x = make_street(car)
    inputs = []
    model = make_redraw_stub(inputs)
    replace_instances(model, x, [car])
    expected = Photos.of([crop_instance(remove_instances(x, [car], [car]), car, model.settings)])
    torch.testing.assert_close(inputs, [(to_uint8(expected.x[0]), expected.masks)])


@pytest.mark.parametrize("latent_codes", [torch.eye(4)[:3], None], ids=["real", "random"])
def test_identical_cars_get_different_latent_codes(latent_codes):
    cars = [make_car(0), make_car(200), make_car(100, 30)]
    inputs = []
    replace_instances(make_redraw_stub(inputs, 4, latent_codes), make_street(), cars)
    masks = [a for _, a in inputs]
    assert len(masks) == 3 and not any(torch.equal(a, b) for a, b in combinations(masks, 2))
    if latent_codes is not None:
        torch.testing.assert_close(sum(masks)[0], render_latent_codes(latent_codes, 96).sum(0))


def test_full_image_model_output_is_pasted_only_inside_its_mask():
    def G(x, a, present):
        return torch.full_like(x, 200 / 127.5 - 1), a.roll(-10, 2)

    x = torch.full((3, 64, 64), 100, dtype=torch.uint8)
    model = tra.Model(G, "car", "sheep", tra.Settings(size=64), CPU)
    y, segments = replace_instances(model, x, [make_segment("car", (4, 30, 24, 44), (64, 64))])
    x[:, 20:34, 4:24] = 200
    assert torch.equal(y, x) and get_generated_instance(segments).box == (4, 20, 24, 34)


# ---- Placement


def generate_instance(model, source, *other_segments):
    _, segments = replace_instances(model, make_street(source), [source, *other_segments])
    return get_generated_instance(segments)


@pytest.mark.parametrize("crop_margin", [1 / 14, 1 / 2])
def test_instance_keeps_area_and_bottom_edge_and_shrinks_to_avoid_occlusion(crop_margin):
    model = make_stub_model(crop_margin=crop_margin)
    unoccluded = generate_instance(model, make_car())
    height, width = unoccluded.mask.shape
    assert height * width == pytest.approx(110 * 50, rel=0.08) and 1 < width / height < 1.6

    shrunk = generate_instance(model, make_car(), make_segment("bus", (0, 0, 320, 140)))
    assert shrunk.mask.shape[1] < 0.9 * width
    assert abs(unoccluded.box[3] - 190) <= 1 and abs(shrunk.box[3] - 190) <= 1


def test_fixed_crop_aspect_keeps_area_and_limits_stretch():
    model = replace(make_stub_model(crop_aspect=1.4), aspect=1.4)
    height, width = generate_instance(model, make_car()).mask.shape
    assert width / height == pytest.approx(1.4 * 1.25, abs=0.04)
    assert width * height == pytest.approx(110 * 50, rel=0.04)


@pytest.mark.parametrize("target", ["sheep", "car"])
def test_gap_between_legs_or_wheels_is_not_pasted(target):
    def G(x, a, present):
        b = torch.full_like(a, -1)
        b[..., 50:80, 10:40] = b[..., 50:80, 50:86] = 1
        return x, b

    model = replace(make_stub_model("thing", target), G=G)
    assert not generate_instance(model, make_car(name="thing")).mask.any(0).all()


@pytest.mark.parametrize(
    "source, target, is_higher_on_right",
    [
        ("car", "sheep", True),  # the head replaces the low hood
        ("School_Buses", "horse", True),
        ("caribou", "sheep", False),  # the head replaces the head
        ("sheep", "car", True),
        ("truck", "car", False),
    ],
)
def test_generated_instance_has_orientation_of_source(source, target, is_higher_on_right):
    model = make_stub_model(source, target)
    original = make_car(name=source)
    flipped = replace(original, mask=original.mask.flip(1))
    assert is_facing_right(generate_instance(model, original)) == is_higher_on_right
    assert is_facing_right(generate_instance(model, flipped)) != is_higher_on_right


def test_generated_instance_has_soft_shadow():
    car = make_car()
    y, segments = replace_instances(make_stub_model(), make_street(car), [car])
    left, _, right, bottom = get_generated_instance(segments).box
    row_means = y[0, bottom + 1 : bottom + 25, left + 10 : right - 10].float().mean(1)
    assert row_means[0] < 0.75 * ROAD_LEVEL and abs(row_means[-1] - ROAD_LEVEL) < 3
    assert ((row_means > 0.78 * ROAD_LEVEL) & (row_means < 0.97 * ROAD_LEVEL)).sum() >= 3


def test_all_sixty_cars_are_translated():
    x = torch.full((3, 240, 400), 30, dtype=torch.uint8)
    boxes = [
        (left, top, left + 24, top + 14) for left in range(8, 400, 40) for top in range(20, 240, 38)
    ]
    cars = [make_segment("car", box, get_size(x)) for box in boxes]
    for car in cars:
        fill_segment(x, car, 250)
    y, segments = replace_instances(make_redraw_stub([], 4, torch.eye(4)), x, cars)
    assert len(cars) == len(segments) == 60
    for box in boxes:
        bright_fraction = (y[1][box_to_slices(box)] > 50).float().mean()
        assert 0.25 < bright_fraction < 0.9  # it is 1 for an untranslated car


@pytest.mark.parametrize("size", [(1, 1), (2, 1), (1, 40), (8, 8), (300, 2), (37, 50)], ids=str)
@pytest.mark.parametrize("crop_aspect", [0, 1.4])
def test_extreme_image_and_instance_sizes(size, crop_aspect):
    x = to_tensor(make_noise_image(*size))
    width, height = size
    boxes = (0, 0, 1, 1), (0, height - 1, width, height), (width - 1, 0, width, height)
    cars = [make_segment("car", box, size) for box in boxes]
    sky = make_segment("sky", get_full_box(x), size, thing=False)
    y, segments = replace_instances(make_stub_model(crop_aspect=crop_aspect), x, [*cars, sky])
    assert y.shape == x.shape and y.dtype == x.dtype
    assert sum(segment.area for segment in segments) == width * height


# ---- Relighting


@pytest.mark.parametrize("name", ILLUMINATIONS)
def test_generated_instance_follows_illumination(name, sheep_model):
    illuminate = ILLUMINATIONS[name]
    car = make_car()
    x = make_street(car)
    y, segments = replace_instances(sheep_model, x, [car])
    relit, _ = replace_instances(sheep_model, illuminate(x).round().byte(), [car])
    mask = build_union_mask(segments, FULL_BOX)
    expected = (illuminate(y) - y)[:, mask]
    actual = (relit.float() - y)[:, mask]
    assert 0.7 < (actual * expected).sum() / expected.square().sum() < 1.3
    if name == "gray":
        assert (relit.amax(0) - relit.amin(0)).max() <= 1


@pytest.mark.parametrize("ground_color", [(110, 100, 95), (110, 150, 50)])
def test_blue_sky_or_lawn_does_not_tint_white_instance(ground_color):
    car = make_car()
    x = make_street()
    fill_segment(x, make_segment("ground", FULL_BOX), ground_color)
    fill_segment(x, make_segment("sky", (0, 0, 320, 40)), (130, 170, 240))
    fill_segment(x, car, 90)
    red, green, blue = get_interior_pixels(*replace_instances(make_stub_model(), x, [car])).mean(1)
    assert max(green, blue) < 1.3 * red  # the sky's blue is 1.85 times its red


def test_lamp_at_night_is_not_white_point():
    car = make_car()
    x = make_street(car) // 6
    fill_segment(x, make_segment("lamp", (40, 40, 100, 80)), 255)
    assert get_interior_pixels(*replace_instances(make_stub_model(), x, [car])).mean() < 130


@pytest.mark.parametrize("level", [0, 100])
def test_instance_is_visible_in_uniform_image(level):
    x = torch.full((3, 240, 320), level, dtype=torch.uint8)
    y, segments = replace_instances(make_stub_model(), x, [make_car()])
    assert get_interior_pixels(y, segments).min() > level + 10


def test_lawn_does_not_tint_black_instance():
    car = make_car()
    x = make_street()
    fill_segment(x, make_segment("lawn", FULL_BOX), (20, 140, 20))
    fill_segment(x, car, 230)
    y, segments = replace_instances(make_stub_model(level=-1.0), x, [car])
    red, green, _ = get_interior_pixels(y, segments).mean(1)
    assert green < red + 10


# ---- The shipped model `sheep`


def test_no_latent_code_generates_yellow_sheep(sheep_model):
    """The ratio of blue to red is at least 0.72 for cream wool, and about 0.58 for yellow wool."""
    batch = Photos.of([crop_instance(make_street(), make_car(), sheep_model.settings)])
    assert len(sheep_model.latent_codes) > 10
    for code in sheep_model.latent_codes:
        masks = render_latent_codes(code[None], sheep_model.settings.size)
        y, b, _ = tra.generate_instances(sheep_model, batch._replace(masks=masks))
        red, _, blue = to_uint8(y[0])[:, b[0, 0] > 0].float().mean(1)
        assert blue > 0.66 * red


def test_seed_determines_generated_instance(sheep_model):
    car = make_car()
    x = make_street(car)
    y, segments = replace_instances(sheep_model, x, [car])
    mask = build_union_mask(segments, FULL_BOX)
    assert torch.equal(replace_instances(sheep_model, x, [car], 0)[0], y)
    for seed in (1, 2**62 - 1):
        reseeded, _ = replace_instances(sheep_model, x, [car], seed)
        assert (reseeded.float() - y)[:, mask].abs().mean() > 12


def test_generated_mask_is_stable_under_shift_and_label_noise(sheep_model):
    shifted_car = make_car(105)
    x = make_street(shifted_car)
    shifted_car.mask[-1, ::2] = False
    expected = build_union_mask([generate_instance(sheep_model, make_car())], FULL_BOX).roll(5, 1)
    actual = build_union_mask(replace_instances(sheep_model, x, [shifted_car])[1], FULL_BOX)
    assert (actual & expected).sum() > 0.95 * (actual | expected).sum()


@needs_shared
def test_video_frames_get_same_instance_and_orientation(sheep_model, tmp_path):
    for directory, suffix in (("frames", "jpg"), ("masks", "png")):
        (tmp_path / directory).mkdir()
        for index in range(0, 40, 13):
            name = f"{directory}/{index:05}.{suffix}"
            (SHARED_DATA / "clip" / name).copy(tmp_path / name)
    metrics = score_video(sheep_model, tmp_path)
    assert metrics["clip: frames with an instance"] == "4 of 4" and metrics["clip: flips"] == 0
    assert metrics["clip: largest difference"] < 10  # two different sheep give about 25
