"""Boxes, segments, samples and batches, compared with Pillow and with sets of pixel coordinates."""

from itertools import combinations, product

import numpy as np
import pytest
import torch
from conftest import are_equal, make_box_mask, make_random_batch
from PIL import Image
from torch.testing import assert_close

import data
from data import Photos, Sample, Segment

pytestmark = pytest.mark.usefixtures("seeded")

SIZE = (13, 9)  # not square, so that a swap of width and height changes the result


def make_noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def make_segment(name, box, **flags):
    return Segment.of(name, torch.from_numpy(make_box_mask(SIZE, box)), **flags)[0]


def get_box_pixels(box):
    left, top, right, bottom = box
    return set(product(range(left, right), range(top, bottom)))


def get_mask_pixels(mask, left=0, top=0):
    """Return the (column, row) of each True element of `mask`, whose corner is at (left, top)."""
    return {(left + column, top + row) for row, column in mask.nonzero().tolist()}


def resize_with_pillow(x, size, resample):
    channels = [Image.fromarray(channel).resize(size, resample) for channel in x.numpy()]
    return torch.from_numpy(np.stack(channels))


# ---- Images and boxes


def test_to_float_is_linear_and_to_uint8_inverts_it():
    levels = torch.arange(256).byte()
    assert_close(data.to_float(levels), torch.linspace(-1, 1, 256))
    assert_close(data.to_uint8(data.to_float(levels)), levels)


def test_to_uint8_rounds_and_saturates():
    levels = torch.tensor([-40.0, 0.4, 0.6, 254.4, 254.6, 300.0])
    assert data.to_uint8(2 * levels / 255 - 1).tolist() == [0, 0, 1, 254, 255, 255]


@pytest.mark.parametrize("shape", [(9, 13), (3, 9, 13), (2, 3, 9, 13)])
def test_size_and_full_box_list_width_before_height(shape):
    assert data.get_size(torch.zeros(shape)) == (13, 9)
    assert data.get_full_box(torch.zeros(shape)) == (0, 0, 13, 9)


@pytest.mark.parametrize("size", [(5, 4), (20, 31)])
def test_resize_matches_pillow(size):
    x = torch.rand(3, 9, 13)
    assert_close(data.resize(x, size), resize_with_pillow(x, size, Image.BILINEAR))
    assert_close(data.resize(x, size, "bicubic"), resize_with_pillow(x, size, Image.BICUBIC))


def test_box_to_slices_crops_image_and_crop_of_image():
    x = make_noise(3, 9, 13)
    box = (4, 2, 9, 5)
    assert_close(x[data.box_to_slices(box)], x[:, 2:5, 4:9])
    crop = x[:, 1:8, 3:12]
    assert_close(crop[data.box_to_slices(box, origin=(3, 1, 12, 8))], x[:, 2:5, 4:9])


def test_intersect_boxes_matches_set_intersection():
    intervals = list(combinations(range(-1, 3), 2))
    boxes = [(left, top, right, bottom) for left, right in intervals for top, bottom in intervals]
    for first, second in product(boxes, repeat=2):
        expected = get_box_pixels(first) & get_box_pixels(second)
        intersection = data.intersect_boxes(first, second)
        assert get_box_pixels(intersection) == expected if expected else intersection is None


# ---- Segments


@pytest.mark.parametrize("corner", [(), (20, 30)], ids=["origin", "offset"])
def test_segment_stores_mask_cropped_to_bounding_box(corner):
    mask = torch.zeros(9, 13, dtype=torch.bool)
    mask[[1, 2, 4, 6], [5, 3, 10, 7]] = True
    pixels = get_mask_pixels(mask, *corner)
    columns, rows = zip(*pixels)

    (segment,) = Segment.of("car", mask, *corner)
    mask.zero_()  # the segment must own a copy, and not a view that keeps the full mask in memory
    assert segment.box == (min(columns), min(rows), max(columns) + 1, max(rows) + 1)
    assert segment.mask.shape == (6, 8)
    assert get_mask_pixels(segment.mask, *segment.box[:2]) == pixels
    assert segment.area == 4 and isinstance(segment.area, int)
    assert all(isinstance(coordinate, int) for coordinate in segment.box)


def test_segment_of_transposed_mask_is_contiguous():
    (segment,) = Segment.of("car", torch.ones(9, 13, dtype=torch.bool).T)
    assert segment.mask.is_contiguous()


def test_empty_mask_has_no_segment():
    assert Segment.of("car", torch.zeros(9, 13, dtype=torch.bool)) == []


def test_segment_is_translatable_thing_by_default():
    car = make_segment("car", (1, 1, 4, 4))
    assert (car.name, car.thing, car.frozen, car.generated) == ("car", True, False, False)
    sky = make_segment("sky", (1, 1, 4, 4), thing=False, frozen=True, generated=True)
    assert (sky.name, sky.thing, sky.frozen, sky.generated) == ("sky", False, True, True)


def test_segments_compare_by_identity():
    first = make_segment("car", (1, 1, 4, 4))
    second = make_segment("car", (1, 1, 4, 4))
    assert first != second and len({first, second, first}) == 2


@pytest.mark.parametrize("box", [(0, 0, 13, 9), (4, 2, 9, 8), (-3, -2, 5, 4), (30, 30, 32, 33)])
def test_union_mask_matches_set_union(box):
    pixels = set()
    segments = []
    for corner in [(1, 0), (3, 2), (6, 3)]:
        mask = torch.rand(5, 6) < 0.6
        pixels |= get_mask_pixels(mask, *corner)
        segments += Segment.of("car", mask, *corner)

    union = data.build_union_mask(segments, box)
    left, top, right, bottom = box
    assert union.dtype == torch.bool and union.shape == (bottom - top, right - left)
    assert get_mask_pixels(union, left, top) == pixels & get_box_pixels(box)


def test_class_mask_covers_one_class_or_all_pixels():
    boxes = [(0, 0, 3, 2), (5, 5, 8, 9), (9, 0, 13, 4)]
    segments = [make_segment(name, box) for name, box in zip(["sky", "car", "sky"], boxes)]
    x = make_noise(3, 9, 13)
    expected = make_box_mask(SIZE, boxes[0]) | make_box_mask(SIZE, boxes[2])
    assert_close(data.get_class_mask("sky", segments, x), torch.from_numpy(expected))
    assert_close(data.get_class_mask("all", segments, x), torch.ones(9, 13, dtype=torch.bool))
    assert not data.get_class_mask("road", segments, x).any()


def test_instances_are_translatable_and_sorted_by_area_then_box():
    small_left = make_segment("car", (0, 0, 2, 2))
    small_right = make_segment("car", (5, 0, 7, 2))
    large = make_segment("car", (8, 0, 12, 4))
    excluded = [
        make_segment("bus", (0, 0, 9, 9)),
        make_segment("car", (0, 0, 9, 9), frozen=True),
        make_segment("car", (0, 0, 9, 9), generated=True),
    ]
    segments = [small_right, *excluded, small_left, large]
    assert data.instances(segments, "car") == [large, small_left, small_right]


# ---- Samples


def test_flip_reverses_columns_of_image_and_masks():
    sample = Sample(make_noise(3, 4, 5), make_noise(2, 4, 5))
    columns = [4, 3, 2, 1, 0]
    assert are_equal(sample.flip_horizontally(), [tensor[:, :, columns] for tensor in sample])


@pytest.mark.parametrize("side", [6, 20])
def test_squash_resizes_image_and_each_mask_like_pillow(side):
    x = make_noise(3, 9, 13)
    boxes = [(1, 2, 9, 7), (6, 0, 13, 5)]
    masks = torch.from_numpy(np.stack([make_box_mask(SIZE, box) for box in boxes])).byte() * 255

    sample = data.squash(x, [make_segment("car", box) for box in boxes], side)
    # PyTorch and Pillow both use fixed-point arithmetic for uint8, with different precisions.
    assert_close(sample.x, resize_with_pillow(x, (side, side), Image.BICUBIC), atol=1, rtol=0)
    expected_masks = resize_with_pillow(masks, (side, side), Image.BILINEAR)
    assert_close(sample.masks, expected_masks, atol=1, rtol=0)
    assert sample.masks.amax((1, 2)).tolist() == [255, 255]
    assert data.squash(x, [], side).masks.shape == (0, side, side)


def test_random_crop_uses_every_offset_and_drops_invisible_masks():
    x = torch.arange(36).byte().view(1, 6, 6).repeat(3, 1, 1)  # each value is 6 * row + column
    masks = torch.zeros(3, 6, 6, dtype=torch.uint8)
    masks[0, 0, 1] = 255  # inside some of the crops
    masks[1, 2, 3] = 128  # inside every crop, and just above the threshold
    masks[2, 2, 3] = 127  # inside every crop, and just below the threshold

    rng = np.random.default_rng(0)
    offsets = set()
    for _ in range(100):
        crop = data.random_crop(Sample(x, masks), 2, rng)
        top, left = divmod(int(crop.x[0, 0, 0]), 6)
        visible_indices = [0, 1] if top == 0 and left <= 1 else [1]
        assert torch.equal(crop.x, x[:, top : top + 4, left : left + 4])
        assert torch.equal(crop.masks, masks[visible_indices, top : top + 4, left : left + 4])
        offsets.add((left, top))
    assert offsets == set(product(range(3), repeat=2))


# ---- Batches


def test_collation_scales_samples_and_pads_with_empty_masks():
    samples = [Sample(make_noise(3, 4, 5), make_noise(count, 4, 5)) for count in (1, 0, 2)]
    batch = Photos.of(samples)
    assert batch.N == 2
    assert batch.present.tolist() == [[True, False], [False, False], [True, True]]
    assert (batch.masks[~batch.present] == -1).all()
    for sample, x, masks, present in zip(samples, *batch, strict=True):
        assert_close(x, sample.x / 255 * 2 - 1)
        assert_close(masks[present], sample.masks / 255 * 2 - 1)


@pytest.mark.parametrize("start, count", [(0, 0), (0, 2), (1, 2), (2, 3), (4, 2)])
def test_select_slots_pads_beyond_last_slot(start, count):
    batch = make_random_batch(3, 1, size=4)
    expected_masks = torch.full((2, count, 4, 4), -1.0)
    expected_present = torch.zeros(2, count, dtype=torch.bool)
    for slot in range(start, min(start + count, 3)):
        expected_masks[:, slot - start] = batch.masks[:, slot]
        expected_present[:, slot - start] = batch.present[:, slot]
    assert_close(batch.select_slots(start, count), (batch.x, expected_masks, expected_present))


def test_remove_padding_keeps_slots_of_image_with_most_instances():
    batch = make_random_batch(1, 3, 2, 1, size=4)
    assert_close(batch.select_slots(0, 5).remove_padding(), batch)


def test_concat_batches_inverts_split_samples():
    batch = make_random_batch(1, 3, 2, size=4)
    samples = batch.split_samples()
    assert_close(samples, [[field[index : index + 1] for field in batch] for index in range(3)])
    assert_close(data.concat_batches(samples), batch)


def test_detach_and_to_apply_to_every_field():
    batch = make_random_batch(1, 2, size=4)
    batch.x.requires_grad_()
    batch.masks.requires_grad_()
    assert_close(batch.detach(), batch)
    assert not any(field.requires_grad for field in batch.detach())

    moved_batch = batch.to(torch.device("meta"))
    assert [field.shape for field in moved_batch] == [field.shape for field in batch]
    assert all(field.is_meta for field in moved_batch)
