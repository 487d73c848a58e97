"""`piit.translate`, `piit.load` and the flags of piit.py."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import (
    ROOT,
    get_error_message,
    make_box_mask,
    make_noise_image,
    read_pixels,
    read_run_checkpoint,
    run_piit,
    run_train,
)
from PIL import Image

import piit
import tra
from extensions import styles
from readers.images import to_tensor
from runtime import checkpoints

EXAMPLE = ROOT / "examples/street.png"


@pytest.fixture
def car_arguments(synthetic_root):
    """The flags that select a synthetic image of cars, and its labels."""
    labels = synthetic_root / "annotations/panoptic_val2017.json"
    return ["--image", synthetic_root / "val2017/0001.png", "--annotations", labels]


@pytest.fixture
def sheep_arguments(synthetic_root):
    labels = synthetic_root / "annotations/instances_train2017.json"
    return ["--image", synthetic_root / "train2017/0002.png", "--annotations", labels]


# ---- Eq. 1 and Eq. 2

EDGE_CASE_SIZES = [(8, 8), (1, 1), (37, 50), (501, 333), (300, 2)]


def get_affected_box(box):
    """Return a box that bounds the new instance for `box`, its inpainting margin and its shadow."""
    left, top, right, bottom = box
    radius = 2 * max(right - left, bottom - top) + 8
    return max(left - radius, 0), max(top - radius, 0), right + radius, bottom + radius


@pytest.mark.parametrize("seed", range(8))
def test_translate_preserves_size_and_pixels_outside_the_mask(seed, tiny_runs):
    rng = np.random.default_rng(seed)
    size = EDGE_CASE_SIZES[seed] if seed < 5 else tuple(rng.integers(3, 200, 2).tolist())

    def make_random_mask():
        left, top = rng.integers(size)
        box = left, top, left + rng.integers(1, 80), top + rng.integers(1, 60)
        return make_box_mask(size, box)

    pixels = np.asarray(make_noise_image(*size, seed))
    cars = [make_random_mask() for _ in range(5)]
    masks = {"car": cars, "person": make_random_mask(), "sky": make_random_mask()}
    things = [piit.load(tiny_runs["tra"] if seed % 2 else "car", "tra")]
    stuff = {"sky": piit.load(tiny_runs["sra"] if seed % 3 else "sky", "sra")}
    result = piit.translate(Image.fromarray(pixels), masks, things, stuff, styles=2)

    mask = np.asarray(result.mask) > 0
    assert result.found["car"] == 5
    for style in result.styles:
        assert style.size == size and np.array_equal(np.asarray(style)[~mask], pixels[~mask])


@pytest.mark.parametrize("thing_run, stuff_run", [("car", "sky"), ("tra", "sra")])
def test_translate_modifies_only_selected_classes(thing_run, stuff_run, tiny_runs):
    """The preserved pixels are derived from the labels, not from `result.mask`."""
    size = (600, 300)
    pixels = np.asarray(make_noise_image(20, 15).resize(size))
    car_box = (60, 200, 100, 222)
    car = make_box_mask(size, car_box)
    sky = make_box_mask(size, (0, 0, 600, 40))
    person = make_box_mask(size, (96, 195, 104, 228))  # in front of the car
    masks = {"car": [car], "person": [person], "sky": sky}
    things = [piit.load(tiny_runs.get(thing_run, thing_run), "tra")]
    stuff = {"sky": piit.load(tiny_runs.get(stuff_run, stuff_run), "sra")}
    if thing_run == "tra":  # after two steps, G's masks are arbitrary: return the input masks
        G = things[0].G
        things[0].G = lambda x, a, present: (G(x, a, present)[0], a)
    result = piit.translate(Image.fromarray(pixels), masks, things, stuff, styles=2)

    near_sky = make_box_mask(size, (0, 0, 600, 80))
    preserved = person | ~(near_sky | make_box_mask(size, get_affected_box(car_box)))
    assert preserved.mean() > 0.5 and not np.asarray(result.mask)[preserved].any()
    for style in result.styles:
        changed = (np.asarray(style) != pixels).any(2)
        assert not changed[preserved].any()
        assert changed[car & ~person].mean() > 0.9 and changed[sky].mean() > 0.5


# ---- Transparency and metadata

CUT_OUT_SIZE = (160, 120)
CUT_OUT_CAR = make_box_mask(CUT_OUT_SIZE, (30, 70, 130, 100))


def make_cut_out(hidden_color):
    """Return an RGBA car on a transparent background, with a translucent corner."""
    pixels = np.array(make_noise_image(8, 6).resize(CUT_OUT_SIZE).convert("RGBA"))
    pixels[~CUT_OUT_CAR] = *hidden_color, 0
    pixels[:5, :5] = 10, 20, 30, 100
    return Image.fromarray(pixels)


@pytest.mark.parametrize("paper", [False, True])
def test_generated_instance_is_opaque_and_other_alpha_is_unchanged(paper):
    def generate_white_rotated(x, a, present):  # white on white: only the alpha channel shows it
        return torch.ones_like(x), a.transpose(2, 3)

    size = (120, 120)
    car = make_box_mask(size, (20, 50, 100, 70))
    sheep = car.T
    model = tra.Model(generate_white_rotated, "car", "sheep", tra.Settings(size=120), "cpu")
    pixels = np.array(make_cut_out((0, 0, 0)).crop((0, 0, *size)))
    pixels[10:, :, 3] = 255 * car[10:]
    result = piit.translate(Image.fromarray(pixels), {"car": [car]}, [model], paper=paper)

    for image in (result.things, result.styles[0]):
        output = np.asarray(image)
        assert np.array_equal(output[..., 3], np.where(sheep, 255, pixels[..., 3]))
        assert (output[sheep] == 255).all()
        is_hidden = output[..., 3] == 0
        assert np.array_equal(output[is_hidden], pixels[is_hidden])
    assert np.asarray(result.mask)[sheep].all()


@pytest.mark.parametrize("run, paper", [("sheep", False), ("instagan", True)])
def test_hidden_colors_do_not_affect_visible_pixels(run, paper):
    things = [piit.load(run, "tra")]
    first, second = (
        np.asarray(piit.translate(image, {"car": [CUT_OUT_CAR]}, things, paper=paper).styles[0])
        for image in (make_cut_out((0, 0, 0)), make_cut_out((255, 0, 255)))
    )
    is_visible = first[..., 3] > 0
    assert (first[..., 3] == 255)[~CUT_OUT_CAR].sum() > 100  # the sheep is taller than the car
    assert np.array_equal(first[..., 3], second[..., 3])
    assert np.array_equal(first[is_visible], second[is_visible])


def test_dpi_is_preserved(tiny_runs, tmp_path):
    make_noise_image(20, 20).save(tmp_path / "a.jpg", dpi=(300, 300))
    run_piit("--image", tmp_path / "a.jpg", "--stuff", f"all={tiny_runs['sra']}", "--out", tmp_path)
    with Image.open(tmp_path / "a.png") as result:
        assert result.info["dpi"] == pytest.approx((300, 300), abs=0.01)


# ---- Fig. 5


def test_figure_5_shows_masks_input_tra_output_and_styles(tiny_runs):
    size = 256  # the height of a thumbnail, so that nothing is resized
    image = make_noise_image(16, 16).resize((size, size))
    car = make_box_mask(image.size, (60, 150, 160, 210))
    sky = make_box_mask(image.size, (0, 0, size, 80))
    models = [piit.load("car", "tra")], {"sky": piit.load(tiny_runs["sra"], "sra")}
    result = piit.translate(image, {"car": [car], "sky": sky}, *models, styles=2)

    row = np.asarray(result.figure)[-1 - size : -1]
    overlay, *panels = (panel[:, 1:-1] for panel in np.split(row, 5, axis=1))
    expected = [np.asarray(stage) for stage in (image, result.things, *result.styles)]
    assert len({stage.tobytes() for stage in expected}) == 4
    assert np.array_equal(panels, expected)
    assert np.array_equal((overlay != expected[0] // 2).any(2), car | sky)


def test_output_paths_and_style_seeds(car_arguments, tiny_runs, tmp_path):
    arguments = [*car_arguments, "--thing", "car", "--stuff", f"sky={tiny_runs['sra']}"]
    run_piit(arguments, "--styles", 3, "--seed", 5, "--stages", "--out", tmp_path / "a")
    names = {path.relative_to(tmp_path / "a").as_posix() for path in tmp_path.rglob("0001*")}
    expected = {"0001.png", "figures/0001.jpg", "things/0001.png", "masks/0001.png"}
    assert names == expected | {f"styles/0001-{index}.png" for index in (1, 2, 3)}

    run_piit(arguments, "--seed", 7, "--out", tmp_path / "b")
    first = read_pixels(tmp_path / "a/0001.png")
    third = read_pixels(tmp_path / "a/styles/0001-3.png")
    assert np.array_equal(first, read_pixels(tmp_path / "a/styles/0001-1.png"))
    assert np.array_equal(third, read_pixels(tmp_path / "b/0001.png"))
    assert not np.array_equal(first, third)


# ---- Styles


@pytest.mark.parametrize("paper", [False, True])
def test_style_of_a_region_is_independent_of_other_regions(paper, tiny_runs):
    image = make_noise_image(8, 8).resize((32, 32))
    masks = {
        "sky": make_box_mask(image.size, (0, 0, 32, 10)),
        "road": make_box_mask(image.size, (0, 22, 32, 32)),
    }
    model = piit.load(tiny_runs["sra"], "sra")

    def render_region(name, regions):
        stuff = dict.fromkeys(regions, model)
        result = piit.translate(image, masks, stuff=stuff, styles=3, seed=4, paper=paper)
        return np.array([np.asarray(style)[masks[name]] for style in result.styles])

    for name in masks:
        expected = render_region(name, [name])
        assert len({style.tobytes() for style in expected}) == 3
        assert np.array_equal(render_region(name, ["sky", "road"]), expected)
        assert np.array_equal(render_region(name, ["road", "sky"]), expected)


def test_reference_image_sets_the_style_of_only_its_region(tiny_runs):
    model = piit.load(tiny_runs["sra"], "sra")
    reference = make_noise_image(40, 40)
    codes = piit.build_style_codes({"sky": model, "road": model}, range(2), {"Road": reference})
    assert len(codes) == 2
    for seed, (sky_code, road_code) in enumerate(codes):
        assert torch.equal(sky_code, styles.sample_style(model, seed))
        assert torch.equal(road_code, styles.encode_reference_style(model, to_tensor(reference)))


def test_seed_changes_only_stuff_and_thing_seed_only_things(tmp_path):
    def render_sky_and_things(*flags):
        run_piit("--image", EXAMPLE, *flags, "--stages", "--out", tmp_path)
        sky = read_pixels(tmp_path / "street.png")[:100]
        return sky, read_pixels(tmp_path / "things/street.png")

    baseline = render_sky_and_things()
    for flag, expected in (("--thing-seed", [True, False]), ("--seed", [False, True])):
        assert list(map(np.array_equal, baseline, render_sky_and_things(flag, 1))) == expected


# ---- Invalid arguments


def test_translate_rejects_invalid_arguments():
    tra_model = piit.load("car", "tra")
    sra_model = piit.load("sky", "sra")
    masks = {
        "car": make_box_mask((20, 20), (2, 10, 12, 16)),
        "sky": make_box_mask((20, 20), (0, 0, 20, 5)),
    }
    cases = [
        ("at least one model", {}),
        ("things must", {"things": [sra_model]}),
        ("things must", {"things": tra_model}),
        ("stuff must", {"stuff": {"sky": tra_model}}),
        ("stuff must", {"stuff": sra_model}),
        ("styles must .* not 0", {"things": [tra_model], "styles": 0}),
        ("masks must", {"things": [tra_model], "masks": masks["car"]}),
        ("needs --stuff sky", {"things": [tra_model], "relight": True}),
    ]
    for pattern, arguments in cases:
        with pytest.raises(piit.InputError, match=pattern):
            piit.translate(make_noise_image(20, 20), **{"masks": masks} | arguments)


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--mask sky", "NAME=PATH"),
        ("--style-from sky", "NAME=PATH"),
        ("--stuff sky=sunset --stuff Sky=storm", "twice"),
        ("--stuff sky --styles 61", "--styles must be from 1 to 60, not 61"),
        ("--thing-seed -1", "--thing-seed must"),
        ("--help", "--style-from NAME=PATH"),
    ],
)
def test_help_and_argument_errors_do_not_import_torch(flags, expected, tmp_path):
    command = [sys.executable, "-X", "importtime", ROOT / "piit.py", "--image", EXAMPLE]
    process = subprocess.run(command + flags.split(), cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == (0 if flags == "--help" else 2)
    assert expected in (process.stdout or process.stderr.splitlines()[-1])
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "argparse" in modules and "torch" not in modules


@pytest.mark.parametrize("flag", ["--thing", "--stuff"])
def test_image_passed_as_a_model_suggests_style_from(flag, tmp_path):
    arguments = ["--image", EXAMPLE, "--out", tmp_path]
    assert "--style-from" in get_error_message(run_piit, arguments, flag, f"sky={EXAMPLE}")


# ---- Selecting models and instances


def test_only_selects_instances_by_index():
    image = make_noise_image(200, 100)
    small = make_box_mask(image.size, (10, 60, 40, 80))
    large = make_box_mask(image.size, (120, 50, 180, 90))
    masks = {"car": [small, large]}
    things = [piit.load("car", "tra")]
    mask = np.asarray(piit.translate(image, masks, things, only=[2]).mask)
    assert mask[small].all() and not mask[large].any()
    with pytest.raises(piit.InputError, match="has 2 instances"):
        piit.translate(image, masks, things, only=[3])


def test_model_applies_to_any_source_class(tiny_runs, tmp_path, capsys):
    image = make_noise_image(20, 10).resize((400, 100))
    truck = make_box_mask(image.size, (20, 50, 70, 80))
    car = make_box_mask(image.size, (320, 50, 370, 80))
    model = piit.load("truck=sheep", "tra", device="cpu")
    assert (model.source, model.target) == ("truck", "sheep")
    result = piit.translate(image, {"Truck": [truck], "car": [car]}, [model])
    changed = (np.asarray(result.things) != np.asarray(image)).any(2)
    assert result.found == {"truck": 1} and changed[truck].mean() > 0.9 and not changed[car].any()

    image.save(tmp_path / "road.png")
    arguments = ["--image", tmp_path / "road.png"]
    for name, mask in (("truck", truck), ("car", car)):
        Image.fromarray(mask).save(tmp_path / f"{name}.png")
        arguments += ["--mask", f"{name}={tmp_path / name}.png"]
    run_piit(arguments, "--thing", "truck=sheep", "--out", tmp_path / "shipped")
    assert np.array_equal(read_pixels(tmp_path / "shipped/road.png"), result.things)

    run = shutil.copytree(tiny_runs["tra"], tmp_path / "lr=0.1")  # this = is part of the path
    for thing, expected in ((f"TRUCK={run}", "1 truck"), (run, "1 car")):
        run_piit(arguments, "--thing", thing, "--out", tmp_path / "custom")
        assert expected in capsys.readouterr().out.splitlines()[-1]
    message = get_error_message(run_piit, arguments, "--thing", "trucks=sheep")
    assert "trucks" in message and "truck" in message.replace("trucks", "")
    assert "shep: " in get_error_message(run_piit, arguments, "--thing", "truck=shep")


def test_thing_car_is_an_alias_of_car_to_sheep(tmp_path):
    for thing in ("car", "sheep", "car=sheep"):
        run_piit("--image", EXAMPLE, "--thing", thing, "--out", tmp_path / thing)
    assert len({path.read_bytes() for path in tmp_path.glob("*/street.png")}) == 1
    assert not np.array_equal(read_pixels(tmp_path / "car/street.png"), read_pixels(EXAMPLE))


def test_default_models_give_distinct_skies(tmp_path, capsys):
    run_piit("--image", EXAMPLE, "--styles", 4, "--out", tmp_path)
    assert "using the shipped models" in capsys.readouterr().out
    sky_colors = [read_pixels(path)[:50].mean((0, 1)) for path in tmp_path.glob("styles/*")]
    assert len(sky_colors) == 4 and np.ptp(sky_colors, axis=0).mean() > 20


def test_shipped_weights_have_their_targets_and_are_under_30_megabytes():
    targets = {name: piit.load(name, "tra").target for name in ("sheep", "horse", "instagan")}
    assert targets == {"sheep": "sheep", "horse": "horse", "instagan": "sheep"}
    paths = list(checkpoints.WEIGHTS_DIRECTORY.iterdir())
    assert {path.stem for path in paths} == {*targets, "sky", "munit"}
    assert sum(path.stat().st_size for path in paths) < 30e6


def test_after_trains_on_the_output_of_the_first_model(train_commands, tiny_runs, tmp_path, capsys):
    command = [*train_commands["tra"], "--source", "person", "--batch", 6, "--steps", 1]
    chained_run = tmp_path / "chained"
    run_train(command, "--after", tiny_runs["tra"], "--out", chained_run)
    assert f"--thing {tiny_runs['tra']} --thing {chained_run}" in capsys.readouterr().out
    run_train(command, "--out", tmp_path / "single")
    assert (chained_run / "log.csv").read_text() != (tmp_path / "single/log.csv").read_text()
    message = get_error_message(run_train, command, "--out", chained_run)
    assert "after" in message.replace(str(chained_run), "") and "car to sheep" in message


# ---- --paper and --reverse


def test_paper_preserves_the_image_size(car_arguments, tiny_runs, tmp_path):
    stuff_flags = ["--stuff", f"sky={tiny_runs['sra']}"]
    for thing_flags in (["--thing", tiny_runs["tra"]], []):
        run_piit(car_arguments, thing_flags, stuff_flags, "--paper", "--out", tmp_path)
        assert read_pixels(tmp_path / "0001.png").shape == read_pixels(car_arguments[1]).shape


def test_redraw_model_rejects_paper_and_reverse(car_arguments, tiny_runs, tmp_path):
    arguments = [*car_arguments, "--thing", tiny_runs["redraw"], "--out", tmp_path / "out"]
    assert "--paper needs" in get_error_message(run_piit, arguments, "--paper")
    assert "car to sheep" in get_error_message(run_piit, arguments, "--reverse")
    assert not (tmp_path / "out").exists()


def test_sky_model_rejects_paper(car_arguments, train_commands, tmp_path):
    run_train(train_commands["sra"], "--top", 0.35, "--steps", 1, "--out", tmp_path / "run")
    arguments = [*car_arguments, "--stuff", f"sky={tmp_path / 'run'}", "--out", tmp_path / "out"]
    assert "--paper needs" in get_error_message(run_piit, arguments, "--paper")


def test_reverse_translates_the_target_class(sheep_arguments, tiny_runs, tmp_path, capsys):
    pixels = read_pixels(sheep_arguments[1])
    arguments = [*sheep_arguments, "--thing", tiny_runs["tra"]]
    message = get_error_message(run_piit, arguments, "--out", tmp_path / "a")
    assert "nothing was translated" in message
    assert "0 car: nothing to translate" in capsys.readouterr().out
    run_piit(arguments, "--reverse", "--out", tmp_path / "b")
    assert np.array_equal(read_pixels(tmp_path / "a/0002.png"), pixels)
    assert not np.array_equal(read_pixels(tmp_path / "b/0002.png"), pixels)


def test_reverse_loads_the_networks_of_the_other_domain(tiny_runs):
    def find_domains(network, kind):
        name, weight = next(network.named_parameters())
        weights = read_run_checkpoint(tiny_runs[kind])["generators"]
        return [domain for domain in "ir" if torch.equal(weights[f"{domain}.{name}"], weight)]

    for reverse, (source, target) in ((False, "ir"), (True, "ri")):
        tra_model = piit.load(tiny_runs["tra"], "tra", reverse, device="cpu", plain=True)
        sra_model = piit.load(tiny_runs["sra"], "sra", reverse, device="cpu", plain=True)
        assert find_domains(tra_model.G, "tra") == [target]
        assert find_domains(sra_model.net_i, "sra") == [source]
        assert find_domains(sra_model.net_r, "sra") == [target]


@pytest.mark.parametrize("flags", [["--paper"], ["--paper", "--reverse"]], ids=" ".join)
def test_paper_defaults_to_instagan_and_munit(flags, synthetic_root, tmp_path, capsys):
    name = "0002.png" if "--reverse" in flags else "0001.png"
    labels = synthetic_root / "annotations/panoptic_train2017.json"
    arguments = ["--image", synthetic_root / "train2017" / name, "--annotations", labels, *flags]
    run_piit(arguments, "--stages", "--out", tmp_path / "default")
    assert "instagan for each" in capsys.readouterr().out
    run_piit(arguments, "--thing", "instagan", "--stuff", "sky=munit", "--out", tmp_path / "named")

    result = read_pixels(tmp_path / "default" / name)
    assert np.array_equal(result, read_pixels(tmp_path / "named" / name))
    assert not np.array_equal(result, read_pixels(tmp_path / "default/things" / name))


# ---- In a notebook

NOTEBOOK = """
import gc, os, pickle, random, signal, sys, warnings
import numpy as np, torch
from PIL import Image, ImageFile

def get_global_state():
    cudnn = torch.backends.cudnn
    return {
        "Pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "warnings": list(warnings.filters),
        "random": (random.getstate(), pickle.dumps(np.random.get_state()), np.geterr()),
        "torch random": torch.get_rng_state().tolist(),
        "cuDNN": (cudnn.benchmark, cudnn.deterministic, cudnn.enabled),
        "torch": (torch.is_grad_enabled(), torch.get_num_threads(), torch.get_default_dtype()),
        "process": (gc.isenabled(), signal.getsignal(signal.SIGINT), sys.stdout.errors),
        "environment": (dict(os.environ), list(sys.path)),
    }

def assert_state_unchanged(stage):
    changed = [name for name, value in get_global_state().items() if value != before[name]]
    assert not changed, (stage, changed)

image = Image.open("examples/street.png")
car, sky = np.zeros((2, image.height, image.width), bool)
car[355:462, 75:255] = sky[:150] = True
before = get_global_state()
import piit
assert_state_unchanged("import")
os.chdir(sys.argv[1])  # the checkout was importable only as the working directory
Image.fromarray(sky).save("sky.png")
things, stuff = [piit.load("car", "tra")], {"sky": piit.load("sky", "sra")}
assert_state_unchanged("load")
result = piit.translate(image, {"car": [car], "sky": "sky.png"}, things, stuff, styles=2)
assert isinstance(result, piit.Result) and issubclass(piit.InputError, ValueError)
assert len(list(result.styles)) == 2 and result.figure
assert_state_unchanged("translate")
"""


def test_python_api_preserves_global_state_and_survives_chdir(tmp_path):
    command = [sys.executable, "-c", NOTEBOOK, tmp_path]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
