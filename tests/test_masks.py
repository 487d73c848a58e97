"""Reading masks from files, directories, PIL images and arrays."""

import io
from itertools import combinations

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import (
    SHARED_DATA,
    get_error_message,
    make_box_mask,
    make_noise_image,
    needs_shared,
    read_pixels,
    render_mask,
    run_piit,
)
from PIL import Image, ImageDraw, ImageFilter

import piit
from readers.errors import InputError
from readers.images import find_images, open_image
from readers.masks import read_class_masks
from readers.matching import LabelIndex, find_dataset

SIZE = (64, 48)
BOX_A = (4, 10, 24, 22)
BOX_B = (40, 20, 60, 40)
ADJACENT_BOX = (24, 10, 36, 22)
MASK_A = make_box_mask(SIZE, BOX_A)
MASK_B = make_box_mask(SIZE, BOX_B)
ADJACENT_MASK = make_box_mask(SIZE, ADJACENT_BOX)
MASK_AB = MASK_A | MASK_B


def get_boxes(segments):
    return sorted(segment.box for segment in segments)


def to_pil(values):
    return Image.fromarray(np.asarray(values, np.uint8))


def to_palette(indices, palette=(255, 255, 255)):
    image = to_pil(indices)
    image.putpalette([*palette, *[0] * (768 - len(palette))])  # brightness is not the ID
    return image


def round_trip(image, format_name, **options):
    file = io.BytesIO()
    image.save(file, format_name, **options)
    return Image.open(file)


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


@pytest.fixture
def read_file(tmp_path):
    """Return a function that saves an image, and reads it as --mask does."""

    def read_file(image, suffix=".png", selector="", size=SIZE, name="car"):
        path = save_image(tmp_path / f"mask{suffix}", image)
        image_path = tmp_path / "a.jpg"
        return LabelIndex([image_path], [], [(name, f"{path}{selector}")]).read_segments(
            image_path, size
        )

    return read_file


# ---- Encodings

MASKS = {
    "0/255": lambda: to_pil(255 * MASK_AB),
    "0/1": lambda: to_pil(MASK_AB),
    "1-bit": lambda: Image.fromarray(MASK_AB),
    "palette": lambda: to_palette(MASK_A + 2 * MASK_B),
    "palette of 0 and 255": lambda: to_palette(255 * MASK_AB),
    "16-bit": lambda: Image.fromarray((MASK_A * 256 + MASK_B * 512).astype(np.uint16)),
    "colors": lambda: to_pil(MASK_A[..., None] * [200, 0, 0] + MASK_B[..., None] * [0, 0, 9]),
    "soft": lambda: to_pil(255 * MASK_AB).filter(ImageFilter.GaussianBlur(1.5)),
    "soft and dim": lambda: to_pil(100 * MASK_AB).filter(ImageFilter.GaussianBlur(1)),
    "soft and red": lambda: to_pil(MASK_AB[..., None] * [128, 0, 0]).filter(
        ImageFilter.GaussianBlur(1)
    ),
    "cutout": lambda: to_pil(np.dstack([make_noise_image(*SIZE), 255 * MASK_AB])),
    "cutout with a palette": lambda: MASKS["cutout"]().quantize(64),
    "faint overlay": lambda: to_pil(MASK_AB[..., None] * [30, 144, 255, 3]),
    "opaque RGBA": lambda: to_pil(255 * MASK_AB).convert("RGBA"),
    "evenly translucent": lambda: to_pil(np.dstack([255 * MASK_AB, np.full(MASK_AB.shape, 100)])),
    "twice the size": lambda: to_pil(255 * MASK_AB).resize((128, 96), Image.Resampling.NEAREST),
    "half the size": lambda: to_pil(255 * MASK_AB).resize((32, 24), Image.Resampling.NEAREST),
}


@pytest.mark.parametrize("variant", MASKS)
def test_every_mask_variant_gives_two_cars(variant, read_file):
    assert get_boxes(read_file(MASKS[variant]())) == [BOX_A, BOX_B]
    assert get_boxes(read_class_masks({"car": MASKS[variant]()}, SIZE)) == [BOX_A, BOX_B]


def test_jpeg_mask(read_file):
    assert get_boxes(read_file(MASKS["0/255"](), ".jpg")) == [BOX_A, BOX_B]


def make_random_ids(rng, size, is_separated):
    """Return an ID map of ellipses. They overlap unless `is_separated` puts them on a grid."""
    image = Image.new("L", size)
    cells = rng.permutation(20)[: rng.integers(2, 21)]
    for instance_id, cell in enumerate(cells.tolist(), 1):
        corner = np.array([cell % 5, cell // 5]) * 40 + 18
        if not is_separated:
            corner = rng.integers(15, np.subtract(size, 45))
        extent = rng.integers(10, 28, size=2)
        ImageDraw.Draw(image).ellipse([*corner, *(corner + extent)], instance_id)
    return np.asarray(image)


def remap_ids(ids, rng, max_id):
    """Return `ids` with each nonzero ID replaced by a random one from 1 to `max_id`."""
    return np.append(0, 1 + rng.choice(max_id, ids.max(), replace=False))[ids]


def make_color_map(ids, rng):
    return to_pil(remap_ids(ids, rng, 2**24 - 1)[..., None] >> [0, 8, 16] & 255)


def stack_masks(ids):
    return ids == np.unique(ids)[1:, None, None]


ID_ENCODINGS = {
    "gray": lambda ids, rng: round_trip(to_pil(ids), "PNG"),
    "any grays": lambda ids, rng: round_trip(to_pil(remap_ids(ids, rng, 255)), "PNG"),
    "gray as RGB": lambda ids, rng: round_trip(to_pil(ids).convert("RGB"), "BMP"),
    "palette": lambda ids, rng: round_trip(to_palette(remap_ids(ids, rng, 254)), "PNG"),
    "transparent 0": lambda ids, rng: round_trip(to_palette(ids), "PNG", transparency=0),
    "16-bit": lambda ids, rng: round_trip(
        Image.fromarray(remap_ids(ids, rng, 65535).astype(np.uint16)), "PNG"
    ),
    "colors": lambda ids, rng: round_trip(make_color_map(ids, rng), "PNG"),
    "int64 array": lambda ids, rng: remap_ids(ids, rng, 2**40),
    "float array": lambda ids, rng: ids.astype(np.float32),
    "(1, H, W) tensor": lambda ids, rng: torch.tensor(ids)[None].int(),
    "(N, H, W) array": lambda ids, rng: stack_masks(ids),
    "(N, H, W) probabilities": lambda ids, rng: torch.tensor(
        0.1 + 0.8 * stack_masks(ids)
    ).bfloat16(),
    "tuple": lambda ids, rng: tuple(255 * stack_masks(ids)),
    "list of images": lambda ids, rng: [Image.fromarray(mask) for mask in stack_masks(ids)],
}
BINARY_ENCODINGS = {
    "1-bit": lambda mask, rng: round_trip(Image.fromarray(mask), "PNG"),
    "any gray": lambda mask, rng: round_trip(to_pil(mask * rng.integers(1, 256)), "PNG"),
    "alpha": lambda mask, rng: to_pil(np.dstack([mask * 0 + 9, mask * rng.integers(1, 256)])),
    "bool array": lambda mask, rng: mask,
    "tensor with a gradient": lambda mask, rng: torch.tensor(mask).float().requires_grad_(),
}
SOFT_ENCODINGS = {
    "blurred": lambda mask, rng: to_pil(255 * mask).filter(ImageFilter.GaussianBlur(1)),
    "blurred array": lambda mask, rng: np.array(SOFT_ENCODINGS["blurred"](mask, rng)),
    "16-bit": lambda mask, rng: SOFT_ENCODINGS["blurred array"](mask, rng).astype(np.uint16) * 257,
    "probabilities": lambda mask, rng: SOFT_ENCODINGS["blurred array"](mask, rng) / 255,
    "noisy": lambda mask, rng: (180 * mask + rng.integers(70, size=mask.shape)).astype(np.uint8),
    "JPEG": lambda mask, rng: round_trip(
        to_pil(255 * mask), "JPEG", quality=int(rng.integers(30, 96))
    ),
    "JPEG of quality 100": lambda mask, rng: round_trip(to_pil(255 * mask), "JPEG", quality=100),
    "gray JPEG": lambda mask, rng: round_trip(to_pil(128 * mask), "JPEG"),
    "WebP": lambda mask, rng: round_trip(to_pil(255 * mask), "WEBP"),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "encodings", [ID_ENCODINGS, BINARY_ENCODINGS, SOFT_ENCODINGS], ids=["ids", "binary", "soft"]
)
def test_random_instances_round_trip_in_every_encoding(encodings, seed):
    rng = np.random.default_rng(seed)
    size = (240, 192)
    ids = make_random_ids(rng, size, is_separated=encodings is not ID_ENCODINGS)
    expected_masks = stack_masks(ids)
    for encoding, encode in encodings.items():
        segments = read_class_masks(
            {"car": encode(ids if encodings is ID_ENCODINGS else ids > 0, rng)}, size
        )
        actual_masks = np.array([render_mask([segment], size) for segment in segments])
        assert len(actual_masks) == len(expected_masks), encoding
        for mask in expected_masks:
            error_count = (actual_masks != mask).sum((1, 2)).min()
            assert error_count <= (0.1 * mask.sum() if encodings is SOFT_ENCODINGS else 0), encoding


# ---- Instances


def test_adjacent_ids_stay_separate_and_occluded_car_stays_one(read_file):
    assert len(read_file(to_pil(MASK_A + 2 * ADJACENT_MASK))) == 2
    assert get_boxes(read_file(to_pil(MASK_AB & ~make_box_mask(SIZE, (48, 0, 51, 48))))) == [
        BOX_A,
        BOX_B,
    ]
    assert len(read_file(to_pil(MASK_AB), name="sky")) == 1


def test_diagonal_neighbors_are_connected(read_file):
    assert get_boxes(read_file(to_pil(np.eye(48, 64)))) == [(0, 0, 48, 48)]


def merge_groups(groups, is_near):
    """Return `groups`, after merging pairs for which `is_near` is true until none is left."""
    for a, b in combinations(groups, 2):
        if is_near(a, b):
            return merge_groups(
                [group for group in groups if group not in (a, b)] + [a | b], is_near
            )
    return groups


@pytest.mark.parametrize("seed", range(6))
def test_components_match_brute_force(seed, read_file):
    rng = np.random.default_rng(seed)
    blocks = []
    for left, top, width, height in rng.integers((0, 0, 1, 1), (64, 48, 12, 12), (14, 4)):
        block = make_box_mask(SIZE, (left, top, left + width, top + height))
        blocks.append(frozenset(map(tuple, np.argwhere(block))))

    def compute_gap(a, b):
        return np.linalg.norm(np.array(list(a))[:, None] - list(b), axis=2).min()

    def is_one_car(first, second):
        radii = {component: 1 + len({y for y, _ in component}) / 5 for component in first | second}
        return any(compute_gap(a, b) <= min(radii[a], radii[b]) for a in first for b in second)

    components = merge_groups(blocks, lambda a, b: compute_gap(a, b) < 2)
    components = [component for component in components if len(component) >= 16]
    cars = merge_groups([frozenset([component]) for component in components], is_one_car)
    mask = np.zeros(SIZE[::-1], bool)
    mask[tuple(np.transpose(list(frozenset().union(*blocks))))] = True

    segments = read_file(Image.fromarray(mask))
    actual = {
        frozenset(map(tuple, np.argwhere(render_mask([segment], SIZE)))) for segment in segments
    }
    assert actual == {frozenset().union(*car) for car in cars} and len(actual) > 1


def test_over_1000_instances_are_rejected(read_file):
    ids = np.zeros((120, 160), np.uint16)
    ids[2:-2:4, 2:-2:4] = np.arange(1, 29 * 39 + 1).reshape(29, 39)
    for mask in (ids, ids > 0):
        with pytest.raises(InputError, match="1131 .* over the limit of 1000"):
            read_file(Image.fromarray(mask), size=(160, 120))


def test_60_adjacent_cars_with_consecutive_ids(read_file):
    ids = np.pad(np.arange(1, 61).reshape(6, 10).repeat(12, 0).repeat(16, 1), 30)
    assert [segment.area for segment in read_file(to_pil(ids), size=(220, 132))] == [12 * 16] * 60


TINY_BOX = (30, 4, 32, 5)
TINY_MASK = make_box_mask(SIZE, TINY_BOX)


def test_tiny_instance_with_its_own_id_is_kept(read_file):
    for values in (127 * MASK_A + 255 * TINY_MASK, 255 * MASK_A + TINY_MASK):
        assert get_boxes(read_file(to_pil(values))) == [BOX_A, TINY_BOX]


def test_stray_pixels_of_a_binary_mask_are_dropped(read_file):
    mask = MASK_A | TINY_MASK | make_box_mask(SIZE, (40, 30, 45, 33))
    for array in (mask, 255 * mask, 0.9 * mask):
        assert get_boxes(read_class_masks({"car": array}, SIZE)) == [BOX_A]
    class_map = to_pil(np.where(mask[..., None], [64, 0, 128], [128, 64, 128]))
    assert get_boxes(read_file(class_map, selector=":#400080")) == [BOX_A]
    assert get_boxes(read_file(to_pil(7 + 19 * mask), selector=":26")) == [BOX_A]
    fragment = make_box_mask(SIZE, (30, 2, 33, 5))
    alpha = to_pil(255 * (MASK_A | fragment)).filter(ImageFilter.GaussianBlur(0.7))
    assert get_boxes(read_file(Image.merge("LA", [alpha, alpha]))) == [BOX_A]


@pytest.mark.parametrize("size, smallest_side", [(SIZE, 4), ((2000, 1500), 6)])
def test_stray_pixel_limit_grows_with_the_resolution(size, smallest_side):
    for side, count in ((smallest_side - 1, 1), (smallest_side, 2)):
        mask = make_box_mask(size, BOX_A) | make_box_mask(size, (40, 30, 40 + side, 30 + side))
        assert len(read_class_masks({"car": mask}, size)) == count


def test_tiny_components_are_kept_if_there_is_no_larger_one():
    mask = TINY_MASK | make_box_mask(SIZE, (40, 30, 42, 32))
    for array in (mask, 0.9 * mask):
        assert get_boxes(read_class_masks({"car": array}, SIZE)) == [TINY_BOX, (40, 30, 42, 32)]


def test_pascal_voc_void_is_not_an_instance(read_file):
    ids = 255 * (make_box_mask(SIZE, (2, 8, 26, 24)) | make_box_mask(SIZE, (38, 18, 62, 42)))
    ids[MASK_A] = 1
    ids[MASK_B] = 2
    assert (
        get_boxes(read_file(to_palette(ids)))
        == get_boxes(read_class_masks({"car": ids}, SIZE))
        == [BOX_A, BOX_B]
    )
    assert get_boxes(read_file(to_pil(MASK_A + 255 * MASK_B))) == [
        BOX_A,
        BOX_B,
    ]  # this 255 outlines nothing


# ---- Soft skies


def make_probabilities(cells, confidence, mode, size):
    """Return a segmenter's output: the sigmoid of noisy, upsampled low-resolution logits."""
    y, x = torch.meshgrid(*[torch.linspace(0, 1, cells)] * 2, indexing="ij")
    horizon = 0.4 + 0.15 * torch.sin(7 * x)
    noise = torch.randn(cells, cells, generator=torch.Generator().manual_seed(0))
    logits = confidence * (((horizon - y) * cells / 2).clamp(-1, 1) + noise / 10)
    return F.interpolate(logits[None, None], size[::-1], mode=mode).sigmoid()[0, 0].numpy()


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("confidence", [2, 8, 25])
@pytest.mark.parametrize("cells", [16, 64])
def test_segmenter_probabilities_give_one_sky(cells, confidence, mode):
    size = (640, 480)
    p = make_probabilities(cells, confidence, mode, size)
    for max_value, dtype in ((255, np.uint8), (65535, np.uint16)):
        values = (p * max_value).round().astype(dtype)
        for mask_input in (values, Image.fromarray(values)):
            (sky,) = read_class_masks({"sky": mask_input}, size)
            assert np.array_equal(render_mask([sky], size), values > values.max() / 2)
    assert np.array_equal(render_mask(read_class_masks({"sky": p}, size), size), p > 0.5)


def test_wide_gradients_and_blocks_are_not_instances(read_file):
    size = (1500, 48)
    gradient = np.interp(np.arange(1500), [0, 800, 1400], [0, 0, 255]).astype(np.uint8)
    gradient = np.tile(gradient, (48, 1))
    assert np.array_equal(
        render_mask(read_class_masks({"car": gradient}, size), size), gradient > 127
    )

    blocks = np.zeros((12, 16), np.uint8)
    blocks[2:10, 2:14] = np.random.default_rng(0).integers(1, 255, (8, 12))
    blocks[3:9, 3:13] = 255
    blocks = blocks.repeat(4, 0).repeat(4, 1)
    with pytest.raises(InputError, match="car=FILE:soft"):
        read_file(to_pil(blocks))
    assert np.array_equal(
        render_mask(read_file(to_pil(blocks), selector=":soft"), SIZE), blocks > 127
    )


@pytest.mark.parametrize("name", ["car", "sky"])
def test_faint_soft_mask_needs_a_selector(name, read_file):
    faint = to_pil(20 * MASK_A + 40 * MASK_B).filter(ImageFilter.GaussianBlur(1.5))
    with pytest.raises(InputError, match=f"mask.png: .*not bright on black.*{name}=FILE:soft"):
        read_file(faint, name=name)
    assert read_file(faint, selector=":soft", name=name) == []


# ---- Ambiguous masks and their selectors


@pytest.mark.parametrize(
    "image, suffix",
    [
        (to_pil(255 * ~MASK_AB), ".png"),
        (Image.fromarray(~MASK_AB), ".png"),
        (to_palette(~MASK_AB), ".png"),
        (to_pil(255 * ~MASK_AB).convert("RGB"), ".jpg"),
    ],
)
def test_black_thing_on_white_needs_a_selector(image, suffix, read_file):
    with pytest.raises(InputError, match="black car on white: car=FILE:0"):
        read_file(image, suffix)
    assert get_boxes(read_file(image, suffix, selector=":0")) == [BOX_A, BOX_B]


def test_unambiguous_masks_may_cover_the_border(read_file):
    full_box = [(0, 0, *SIZE)]
    assert get_boxes(read_file(to_pil(255 * ~MASK_AB), name="sky")) == full_box
    assert get_boxes(read_file(to_pil(255 * ~MASK_AB), selector=":ids")) == full_box
    assert get_boxes(read_file(Image.new("L", SIZE, 255))) == full_box
    assert get_boxes(read_class_masks({"car": ~MASK_AB}, SIZE)) == full_box


@pytest.mark.parametrize("car", [BOX_A, (0, 10, 24, 48)], ids=["whole", "truncated"])
@pytest.mark.parametrize("encoding", [to_pil, to_palette])
def test_trimap_needs_a_selector(encoding, car, read_file):
    band = make_box_mask(SIZE, (max(0, car[0] - 3), 7, 27, car[3] + 3))
    trimap = encoding(np.where(make_box_mask(SIZE, car), 255, 128 * band))
    with pytest.raises(InputError, match="trimap: select one of 128, 255 as car=FILE:VALUE"):
        read_file(trimap)
    assert get_boxes(read_file(trimap, selector=":255")) == [car]


def test_class_map_needs_a_selector(read_file):
    classes = to_pil(7 + 19 * MASK_AB)
    with pytest.raises(InputError, match="select one of 7, 26"):
        read_file(classes)
    assert get_boxes(read_file(classes, selector=":26")) == [BOX_A, BOX_B]
    assert get_boxes(read_file(classes.convert("RGB"), selector=":26")) == [BOX_A, BOX_B]
    assert len(read_file(classes, selector=":ids")) == 2


def make_class_map(sky, building, road, car):
    classes = np.full(SIZE[::-1], road)
    classes[:16] = building
    classes[:8] = sky
    return np.where(MASK_AB, car, classes)


CLASS_MAPS = {
    "zero margin": np.pad(make_class_map(3, 2, 7, 21)[2:-2, 2:-2], 2),
    "the road is 0": make_class_map(10, 2, 0, 21),
    "the sky is 0": make_class_map(0, 0, 3, 21),
    "255 is unlabeled": make_class_map(10, 255, 0, 21),
}


@pytest.mark.parametrize("variant", CLASS_MAPS)
@pytest.mark.parametrize("name", ["car", "sky"])
def test_class_map_is_never_read_as_one_class(variant, name, read_file):
    classes = CLASS_MAPS[variant]
    with pytest.raises(InputError, match=f"mask.png: .*class map.*21.*{name}=FILE:VALUE"):
        read_file(to_pil(classes), name=name)
    with pytest.raises(InputError, match=f"the mask '{name}': .*class map.*From Python"):
        read_class_masks({name: classes}, SIZE)
    assert np.array_equal(
        render_mask(read_file(to_pil(classes), selector=":21", name=name), SIZE),
        MASK_AB,
    )


def test_colors_are_listed_and_selected_as_rrggbb(read_file):
    classes = to_pil(np.where(MASK_AB[..., None], [0, 0, 142], [128, 64, 129]))
    with pytest.raises(InputError, match="select one of #804081, #00008e as"):
        read_file(classes)
    assert get_boxes(read_file(classes, selector=":#00008E")) == [BOX_A, BOX_B]
    assert get_boxes(read_file(classes.quantize(), selector=":#00008e")) == [BOX_A, BOX_B]


def test_transparent_hole_needs_a_selector(read_file):
    inverted_cutout = to_pil(np.dstack([make_noise_image(*SIZE), 255 * ~MASK_AB]))
    with pytest.raises(InputError, match="around a hole.*car=FILE:clear or FILE:opaque"):
        read_file(inverted_cutout)
    assert get_boxes(read_file(inverted_cutout, selector=":clear")) == [BOX_A, BOX_B]
    assert np.array_equal(
        render_mask(read_file(inverted_cutout, selector=":opaque"), SIZE), ~MASK_AB
    )
    with pytest.raises(InputError, match="no transparency"):
        read_file(to_pil(MASK_AB), selector=":clear")


def test_photograph_is_rejected_as_mask(read_file):
    with pytest.raises(InputError, match="not bright on black: .*photograph"):
        read_file(make_noise_image(*SIZE))


def test_other_aspect_ratio_is_rejected(read_file):
    with pytest.raises(InputError, match="64x48 and the image is 64x60"):
        read_file(to_pil(MASK_A), size=(64, 60))


def test_exif_orientation_applies_to_masks(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path / "mask.png"
    to_pil(MASK_AB).transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    for mask_input in (path, str(path), f"{path}:1", Image.open(path)):
        assert get_boxes(read_class_masks({"car": mask_input}, SIZE)) == [BOX_A, BOX_B]


@pytest.mark.parametrize(
    "mask_input",
    [
        None,
        7,
        "no such file.png",
        MASK_AB.tolist(),
        MASK_AB[0],
        MASK_AB[None, None],
        MASK_AB[:0],
        np.dstack([MASK_AB] * 3),
        MASK_AB.astype(str),
        MASK_AB.astype(complex),
        np.where(MASK_AB, np.nan, 0),
        np.where(MASK_AB, 4.0, -4.0),
        MASK_AB * 2.5,
        [[MASK_AB]],
    ],
    ids=lambda mask_input: f"{type(mask_input).__name__} {np.shape(mask_input)}",
)
def test_invalid_python_mask_raises_input_error(mask_input):
    with pytest.raises(InputError, match="the mask 'car'|no such file.png"):
        read_class_masks({"car": mask_input}, SIZE)


def test_translate_accepts_tensor_masks(tiny_runs):
    things = [piit.load(tiny_runs["redraw"], "tra", device="cpu")]
    stack = torch.tensor(np.stack([MASK_A, ADJACENT_MASK, MASK_B]))
    for mask_input, count in ((stack, 3), (tuple(stack), 3), (stack.any(0), 2), (stack[:0], 0)):
        assert piit.translate(make_noise_image(*SIZE), {"Car": mask_input}, things).found == {
            "car": count
        }


# ---- Directories of masks


def test_mask_directory(tiny_runs, tmp_path, capsys):
    for name, mask in (("a", MASK_A), ("x/a", MASK_B), ("black", 0 * MASK_A)):
        save_image(tmp_path / f"photos/{name}.jpg", make_noise_image(*SIZE))
        save_image(tmp_path / f"masks/{name}.png", to_pil(mask))
    save_image(tmp_path / "photos/unlisted.jpg", make_noise_image(*SIZE))
    arguments = ["--image", tmp_path / "photos", "--thing", tiny_runs["redraw"], "--stages"]
    arguments += ["--out", tmp_path / "out"]

    assert "one mask for 4 images" in get_error_message(
        run_piit, arguments, f"--mask=car={tmp_path}/masks/a.png"
    )
    run_piit(arguments, f"--mask=car={tmp_path}/masks")
    output = capsys.readouterr()
    assert "black.jpg: 0 car: nothing to translate" in output.out and "unlisted.jpg" in output.err
    first = read_pixels(tmp_path / "out/masks/a.png")
    second = read_pixels(tmp_path / "out/masks/x/a.png")
    assert (
        first[MASK_A].all()
        and second[MASK_B].all()
        and not first[MASK_B].any()
        and not second[MASK_A].any()
    )


@pytest.fixture
def match_directory(tmp_path):
    """Return a function that writes images and masks, and returns the boxes of each image."""

    def match_directory(image_paths, masks, image="photos", directory="masks"):
        for name in image_paths:
            save_image(tmp_path / "photos" / name, make_noise_image(*SIZE))
        for name, mask in masks.items():
            save_image(tmp_path / directory / name, to_pil(mask))
        index = LabelIndex(find_images(tmp_path / image), [], [("car", str(tmp_path / directory))])
        assert index.files <= {tmp_path / directory / name for name in masks}
        assert len(index.files) >= len(index.labeled_images) / 2
        return {
            image_path.relative_to(tmp_path / "photos").as_posix(): get_boxes(
                index.read_segments(image_path, SIZE)
            )
            for image_path in index.labeled_images
        }

    return match_directory


@pytest.mark.parametrize(
    "name",
    [
        "a.1" + end
        for end in ".png .jpg.png _mask.png -Seg.tif _car.png _0.png _mask001.png".split()
    ],
)
def test_mask_name_may_have_a_suffix(name, match_directory):
    masks = {name: MASK_A, "b.png": MASK_B, "a.1_overlay.png": MASK_B, "a.1_sky.png": MASK_B}
    assert match_directory(["a.1.jpg", "b.jpg"], masks) == {"a.1.jpg": [BOX_A], "b.jpg": [BOX_B]}


def test_numbered_masks_are_one_instance_each(match_directory):
    masks = {"a_0.png": MASK_A, "a_1.png": ADJACENT_MASK, "b_mask001.png": MASK_AB}
    expected = {"a.jpg": [BOX_A, ADJACENT_BOX], "b.jpg": [(4, 10, 60, 40)]}
    assert match_directory(["a.jpg", "b.jpg"], masks) == expected


def test_numbered_object_masks(match_directory):
    masks = {"a_object0.png": MASK_A, "a_Object1.png": ADJACENT_MASK}
    assert match_directory(["a.jpg"], masks) == {"a.jpg": [BOX_A, ADJACENT_BOX]}


@pytest.mark.parametrize("suffix", ["_L", "-pred", ".bin", " copy", "_category_v2"])
def test_sole_mask_may_have_an_unknown_suffix(suffix, match_directory):
    masks = {f"a{suffix}.png": MASK_A, f"a_1{suffix}.png": MASK_B}
    expected = {"a.jpg": [BOX_A], "a_1.jpg": [BOX_B]}
    assert match_directory(["a.jpg", "a_1.jpg"], masks) == expected


@pytest.mark.parametrize(
    "names",
    [
        ["a_L.png", "a_P.png"],
        ["aL.png"],
        ["a_sky.png"],
        ["a_Dogs_mask.png"],
        ["a_mask_person1.png"],
        ["a_pear.png", "c_car.png"],
    ],
    ids=" ".join,
)
def test_unknown_suffix_is_skipped_if_ambiguous_or_another_class(names, match_directory):
    masks = dict.fromkeys([*names, "b.png"], MASK_A)
    assert match_directory(["a.jpg", "b.jpg", "c.jpg"], masks).keys() - {"c.jpg"} == {"b.jpg"}


def test_mask_never_matches_another_image(match_directory):
    image_paths = ["a.jpg", "a_1.jpg", "b.jpg", "b.png", "day1/c.jpg", "day2/c.jpg"]
    masks = {"a_1.png": MASK_A, "b.jpg.png": MASK_B, "day1/c.png": MASK_A}
    assert match_directory(image_paths, masks) == {
        "a_1.jpg": [BOX_A],
        "b.jpg": [BOX_B],
        "day1/c.jpg": [BOX_A],
    }
    for image, stem in (("photos/a.jpg", "a"), ("photos/day2", "c")):
        with pytest.raises(
            InputError, match=f"masks: no mask .* expected {stem}.png, {stem}_mask.png"
        ):
            match_directory([], masks, image=image)


def test_two_unnumbered_masks_of_one_image_are_rejected(match_directory):
    with pytest.raises(InputError, match="a.png and .*a_mask.png are masks of the same image"):
        match_directory(["a.jpg"], {"a.png": MASK_A, "a_mask.png": MASK_B})


@pytest.mark.parametrize(
    "directory, name",
    [("photos", "a_mask.png"), ("photos/cars", "a.png"), ("photos", "a_car001.png")],
)
def test_masks_in_the_image_directory(directory, name, match_directory):
    assert match_directory(["a.jpg", "b.jpg"], {name: MASK_A}, directory=directory) == {
        "a.jpg": [BOX_A]
    }


def make_cutout(mask):
    return to_pil(np.dstack([make_noise_image(*SIZE), 255 * mask]))


def test_cutouts_are_their_own_masks(tmp_path):
    masks = {"a.png": MASK_A, "a_1.png": MASK_B, "red_car.png": MASK_B, "x/a.png": MASK_B}
    for name, mask in masks.items():
        save_image(tmp_path / name, make_cutout(mask))
    save_image(tmp_path / "opaque.jpg", make_noise_image(*SIZE))
    save_image(tmp_path / "b.png", make_cutout(MASK_A))
    save_image(tmp_path / "b_mask.png", make_cutout(MASK_B))  # has priority over the alpha of b.png
    expected = {tmp_path / name: mask for name, mask in (masks | {"b.png": MASK_B}).items()}

    mask_flags = [("car", str(tmp_path))]
    entries = find_dataset(tmp_path, None, mask_flags).entries
    assert entries.keys() == expected.keys()
    for path, mask in expected.items():
        assert np.array_equal(render_mask(entries[path].read(SIZE), SIZE), mask)
        segments = LabelIndex([path], [], mask_flags).read_segments(path, SIZE)
        assert np.array_equal(render_mask(segments, SIZE), mask)


def test_tightly_cropped_cutout_is_not_a_hole(read_file):
    mask = make_box_mask(SIZE, (1, 1, 63, 47))
    assert np.array_equal(render_mask(read_file(make_cutout(mask)), SIZE), mask)


def test_training_on_mask_directories(tmp_path, capsys):
    image_paths = [
        save_image(tmp_path / f"cars/images/{k}.jpg", make_noise_image(*SIZE)) for k in range(3)
    ]
    masks = [
        save_image(tmp_path / f"cars/Masks/{k}_mask.png", to_pil(255 * MASK_B)) for k in range(3)
    ]
    save_image(tmp_path / "cars/images/bare.jpg", make_noise_image(*SIZE))
    mask_input = (("car", f"{tmp_path}/cars/Masks"),)
    for dataset in (
        find_dataset(tmp_path / "cars/images", None, mask_input),
        find_dataset(tmp_path / "cars", None, name="Car"),
    ):
        assert dataset.labels == tmp_path / "cars/Masks" and dataset.classes == {"car"}
        files = {image_path: entry.files for image_path, entry in dataset.entries.items()}
        assert files == {image_path: (mask,) for image_path, mask in zip(image_paths, masks)}
    assert capsys.readouterr().out.count("1 images have no mask") == 2

    extra_mask = save_image(tmp_path / "more/0.png", to_pil(255 * MASK_A))
    combined = find_dataset(
        tmp_path / "cars/images", None, (*mask_input, ("car", str(extra_mask.parent)))
    )
    assert (
        get_boxes(combined.entries[image_paths[0]].read(SIZE)) == [BOX_A, BOX_B]
        and combined.selected_values == ""
    )

    with pytest.raises(InputError, match="no mask name matches an image"):
        find_dataset(tmp_path / "cars/images/bare.jpg", None, (("car", f"{tmp_path}/cars/Masks"),))


@needs_shared
def test_weizmann_horses_in_original_layout():
    dataset = find_dataset(SHARED_DATA / "horses", None, name="Horse")
    assert dataset.classes == {"horse"} and len(dataset.entries) == 327
    for image_path, entry in list(dataset.entries.items())[::20]:
        size = open_image(image_path).size
        mask = read_pixels(SHARED_DATA / "horses/masks" / f"{image_path.stem}.png")
        rendered = render_mask(entry.read(size), size)
        assert not rendered[mask == 0].any()
        assert (~rendered[mask != 0]).sum() < 16  # only stray pixels are dropped
