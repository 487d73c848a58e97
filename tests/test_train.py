"""Training: the command line, the data, the extensions of a step, and whether a run learns."""

import re
import shlex
from collections import defaultdict
from dataclasses import fields, replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    CPU,
    SHARED_DATA,
    TINY_FLAGS,
    are_equal,
    get_error_message,
    make_box_mask,
    make_noise_image,
    make_random_batch,
    needs_shared,
    read_pixels,
    read_run_checkpoint,
    render_mask,
    run_piit,
    run_train,
)
from oracles import compute_l1_distance, flatten_values
from PIL import Image, ImageDraw

import piit
import scenes
from data import Photos
from extensions import crops, redraw
from extensions.settings import PRESETS
from readers.matching import LabelIndex, find_dataset
from runtime import figures
from runtime.config import get_flag_name
from train import Trainer
from training import datasets
from training.datasets import build_sra_data, build_tra_data

pytestmark = pytest.mark.usefixtures("seeded")

TINY_SRA = replace(PRESETS["sra"]["demo"], width=2, d_width=2)
TINY_CROPS = replace(PRESETS["tra"]["standard"], size=32, mode="two-pass")
LOSS_COLUMNS = {
    f"{name}_{domain}"
    for name in ("adversarial", "cycle", "identity", "context", "area", "discriminator")
    for domain in "ir"
}


def make_sra_batch():
    return {domain: make_random_batch(0, 0).x for domain in "ir"}


def read_log_columns(run_directory):
    return set((run_directory / "log.csv").read_text().splitlines()[0].split(","))


def get_printed_arguments(capsys):
    """Return the arguments of the piit.py command in the last line of the output."""
    return shlex.split(capsys.readouterr().out.splitlines()[-1])[2:]


# ---- The command line


@pytest.mark.parametrize("kind", ["tra", "sra"])
def test_help_groups_every_setting_and_labels_its_defaults(kind, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setenv("PYTHON_COLORS", "0")
    with pytest.raises(SystemExit):
        run_train(kind, "--help")
    groups = dict(re.findall(r"(?m)^(\S.*):\n((?:  .*\n)+)", capsys.readouterr().out))
    expected_flags = {
        "data": "--source",
        "run": "--init",
        "common settings": "--steps",
        "loss weights": "--lambda-adversarial",
        "the paper's other settings": "--width",
        "the settings of our extensions": "--ema-decay",
    }
    assert list(groups)[-6:] == list(expected_flags)
    assert all(f"  {flag} " in groups[title] for title, flag in expected_flags.items())

    entries = re.split(r"(?m)^  (?=-)", "".join(groups.values()))
    help_by_flag = {re.match(r"[\w-]*", entry)[0]: " ".join(entry.split()) for entry in entries}
    for field in fields(PRESETS[kind]["paper"]):  # a description, and then the defaults
        pattern = r"^(\S+ ){3,}\((all presets|paper[\w, ]*): [^()]+\)$"
        assert re.search(pattern, help_by_flag[get_flag_name(field.name)]), field.name
    assert help_by_flag["--seed"].endswith("(all presets: 0)")
    assert "(paper: 7; demo, small, standard" in help_by_flag["--kernel"]


def test_run_without_data_trains_on_synthetic_dataset(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_train("tra", "--steps", 4, "--snapshot-every", 2)
    run_directory = tmp_path / "runs/tra-car-sheep-demo"
    assert len(list(run_directory.glob("snapshots/*.pt"))) == 2
    assert len(list(run_directory.glob("previews/*.jpg"))) == 2
    assert read_log_columns(run_directory) > LOSS_COLUMNS
    assert (run_directory / "losses.png").exists()
    assert piit.load(run_directory / "snapshots/0000002.pt", "tra").target == "sheep"

    run_piit(get_printed_arguments(capsys))
    assert len(list(run_directory.glob("translations/*.png"))) == scenes.VALIDATION_COUNT


@pytest.mark.parametrize("kind, flags", [("tra", ["--source", "sheep"]), ("sra", [])])
def test_printed_command_works_on_synthetic_dataset(kind, flags, synthetic_root, tmp_path, capsys):
    """The validation split has no sheep."""
    (tmp_path / "scenes").symlink_to(synthetic_root)
    run_train(kind, TINY_FLAGS[kind], flags, "--steps", 1, "--out", tmp_path)
    run_piit(get_printed_arguments(capsys))
    assert list(tmp_path.glob("translations/*.png"))


@pytest.mark.parametrize(
    "name, flags, expects_paper",
    [
        ("tra", ["--source", "sheep", "--target", "car"], True),
        ("tra", ["--source", "person", "--after", "instagan"], True),
        ("tra", ["--source", "person", "--after", "sheep"], False),
        ("standard", [], True),
        ("redraw", [], False),
        ("sra", [], True),
        ("sra", ["--top", 0.5], False),
    ],
)
def test_printed_command_applies_the_runs_own_generator(
    name, flags, expects_paper, train_commands, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    run_train(train_commands[name], flags, "--limit", 2, "--steps", 1, "--out", "my run")
    arguments = get_printed_arguments(capsys)
    assert ("--paper" in arguments) == expects_paper
    run_piit(arguments)  # it exits with an error if it translates nothing
    assert len(list(tmp_path.glob("my run/translations/*.png"))) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["my run"]


def test_default_preset_trains_all_losses_in_both_directions(tiny_runs):
    assert read_log_columns(tiny_runs["standard"]) > LOSS_COLUMNS


def test_width_may_exceed_max_width(train_commands, tmp_path):
    flags = ["--width", 6, "--max-width", 4, "--steps", 1, "--out", tmp_path]
    run_train(train_commands["tra"], flags)
    assert read_run_checkpoint(tmp_path)["step"] == 1


# ---- Representative instances


def write_ellipse_dataset(root, backgrounds, speck_count=0):
    """Write one image of an ellipse for each of `backgrounds`. Return the dataset of "car"."""
    (root / "images").mkdir(parents=True)
    (root / "masks").mkdir()
    for index, background in enumerate(backgrounds):
        image = Image.new("RGB", (160, 120), background)
        mask = Image.new("L", image.size)
        box = 30, 30, 110 + 2 * index, 90
        ImageDraw.Draw(image).ellipse(box, (150, 10 * index, 30))
        ImageDraw.Draw(mask).ellipse(box, 255)
        image.save(root / f"images/{index}.png")
        mask.save(root / f"masks/{index}_0.png")
        for number in range(1, speck_count + 1):
            speck = make_box_mask(image.size, (20 * number, 100, 20 * number + 12, 110))
            Image.fromarray(speck).save(root / f"masks/{index}_{number}.png")
    return find_dataset(root, None, name="car")


def get_representative_names(dataset, **settings):
    cfg = replace(TINY_CROPS, **settings)
    domain = build_tra_data(cfg, ("car", dataset), ("car", dataset)).representatives["r"]
    return {path.stem for path in domain.paths}


@pytest.mark.parametrize("white_count", [5, 9, 10])
def test_objects_on_white_are_selected_like_any_others(white_count, tmp_path):
    backgrounds = ["white"] * white_count + ["gray"] * (10 - white_count)
    on_white = write_ellipse_dataset(tmp_path / "white", backgrounds)
    on_gray = write_ellipse_dataset(tmp_path / "gray", ["gray"] * 10)
    assert get_representative_names(on_white) == get_representative_names(on_gray)


def test_dark_head_is_not_representative_of_the_target_in_composited_mode(tmp_path):
    dataset = write_ellipse_dataset(tmp_path, ["gray"] * 6)
    for index in range(6):
        image = Image.new("RGB", (160, 120), "silver")
        if index == 4:  # a tenth of the instance is black, so its mean is still bright
            image.paste("black", (30, 30, 65, 50))
        image.save(tmp_path / f"images/{index}.png")
    assert "4" in get_representative_names(dataset, mode="two-pass")
    assert "4" not in get_representative_names(dataset, mode="composited")


def test_rare_drawing_on_white_is_excluded_and_counted(tmp_path, capsys):
    dataset = write_ellipse_dataset(tmp_path, ["gray"] * 8 + ["white", "gray"])
    assert "8" in get_representative_names(dataset, keep_drawings=True)
    assert "8" not in get_representative_names(dataset)
    assert "5 representative instances of 10, excluding 1 on white" in capsys.readouterr().out


@pytest.mark.parametrize("background", ["white", "gray"])
def test_specks_are_never_representative(background, tmp_path, capsys):
    """They are the majority, and their identical silhouettes are closest to the mean."""
    dataset = write_ellipse_dataset(tmp_path, [background] * 4, speck_count=5)
    training_data = build_tra_data(TINY_CROPS, ("car", dataset), ("car", dataset))
    assert re.search("2 representative instances of 24, .* 20 under", capsys.readouterr().out)
    assert min(training_data.aspects) > 1.3  # a speck's is 1.2


@pytest.mark.parametrize("name", ["standard", "redraw"])
def test_check_reads_all_images_and_draws_the_batches_of_training(
    name, train_commands, tmp_path, monkeypatch, capsys
):
    """The preset's limit is below the number of images."""
    monkeypatch.setitem(PRESETS["tra"], name, replace(PRESETS["tra"][name], limit=3))
    rows = []
    draw_rows = figures.draw_labeled_rows
    with monkeypatch.context() as patch:
        patch.setattr(figures, "draw_labeled_rows", lambda new: rows.extend(new) or draw_rows(new))
        run_train(train_commands[name], "--check", "--out", tmp_path)
    assert capsys.readouterr().out.count(": 12 kept") == 2
    assert read_pixels(tmp_path / "check.jpg").std() > 0

    batches = []
    train_step = Trainer.train_step
    monkeypatch.setattr(
        Trainer, "train_step", lambda self, batch: batches.append(batch) or train_step(self, batch)
    )
    run_train(train_commands[name], "--steps", 1, "--out", tmp_path)
    assert len(rows) == 3 * len(batches[0])
    for (label, drawn), (key, trained) in zip(rows, batches[0].items()):
        assert label == key.replace("_", " ") and torch.equal(drawn.x[:2], trained.x)


def test_two_pass_mode_reconstructs_and_discriminates_only_representatives(synthetic_root):
    cfg = replace(TINY_CROPS, typical=2, min_area=0)
    dataset = find_dataset(synthetic_root, None)
    training_data = build_tra_data(cfg, ("car", dataset), ("sheep", dataset))
    images = defaultdict(set)

    for step, domain in product(range(8), "ir"):
        for batch, real, settings in record_passes(cfg, training_data.get_batch(step)):
            is_reconstructed = settings.lambda_cycle and settings.lambda_identity
            role = "reconstructed" if is_reconstructed else "translated"
            images[role, domain] |= {x.numpy().tobytes() for x in batch[domain].x}
            images["real", domain] |= {x.numpy().tobytes() for x in real[domain].x}
    for domain in "ir":
        assert len(images["real", domain]) == 2
        assert images["reconstructed", domain] == images["real", domain]
        assert len(images["translated", domain]) > 6


def record_passes(cfg, batch):
    """Return the inputs, the real samples and the settings of each call of `tra.step`."""
    passes = []

    def record_pass(batch, cfg, real=None):
        passes.append((batch, real or batch, cfg))
        return {}

    crops.step(record_pass, batch, cfg)
    return passes


@pytest.mark.parametrize("typical, pass_count", [(2, 2), (0, 1)])
def test_composited_mode_gives_d_real_instances_on_the_background_of_gs_input(
    typical, pass_count, synthetic_root
):
    cfg = replace(TINY_CROPS, mode="composited", typical=typical)
    dataset = find_dataset(synthetic_root, None)
    batch, original_batch = (
        build_tra_data(settings, ("car", dataset), ("sheep", dataset)).get_batch(0)
        for settings in (cfg, replace(cfg, mode="two-pass"))
    )
    passes = record_passes(cfg, batch)
    assert len(passes) == pass_count
    for inputs, real, _ in passes[:-1]:
        assert all(torch.equal(real[domain].x, inputs[domain].x) for domain in "ir")
    for (inputs, real, _), (source, target) in product(passes, ("ir", "ri")):
        original = original_batch[f"representative_{target}" if typical else target]
        assert torch.equal(real[target].masks, original.masks)
        is_inside = (original.masks == 1).expand_as(original.x)
        assert torch.equal(real[target].x[is_inside], original.x[is_inside])
        # Both instances are at the bottom of their crops, so the top row is background.
        errors = [(real[target].x - other.x)[..., 0, :] for other in (inputs[source], original)]
        assert errors[0].abs().mean() < errors[1].abs().mean() / 2


def test_background_keeps_the_layout_and_loses_the_instance_and_the_texture():
    layout = torch.linspace(-0.5, 0.5, 128)[:, None].expand(1, 3, 128, 128)
    masks = -torch.ones(1, 1, 128, 128)
    masks[..., 50:90, 30:100] = 1
    x = torch.where(masks > 0, 1, layout + 0.3 * (torch.arange(128) % 2 * 2 - 1))
    backgrounds = crops.extract_backgrounds(Photos(x, masks, torch.ones(1, 1, dtype=torch.bool)))
    torch.testing.assert_close(backgrounds.x, layout, atol=0.1, rtol=0)


@pytest.mark.parametrize("mode, expected", [("composited", True), ("two-pass", False)])
def test_only_composited_generator_depends_on_the_mean_color(mode, expected):
    torch.manual_seed(0)
    G = replace(TINY_CROPS, mode=mode, depth=2).generator()
    x, a = torch.rand(1, 4, 32, 32).split([3, 1], 1)
    y, darker_y = (G(image, a, torch.ones(1, 1, dtype=torch.bool))[0] for image in (x, x - 1))
    assert bool((y - darker_y).abs().max() > 0.01) == expected


@pytest.mark.parametrize("box", [(100, 100, 240, 130), (150, 30, 190, 130)], ids=["low", "tall"])
def test_crop_of_fixed_aspect_is_aligned_with_bottom_of_instance(box):
    cfg = replace(TINY_CROPS, crop_aspect=1.4, crop_margin=0.1)
    assert crops.get_crop_box(box, cfg) == (86, 20, 254, 140)  # around (100, 30, 240, 130)


# ---- Reading the data


def test_limit_selects_a_seeded_subset(synthetic_root):
    def select_paths(seed):
        cfg = replace(TINY_SRA, limit=4, seed=seed)
        return build_sra_data(cfg, synthetic_root / "day", synthetic_root / "dusk").i.paths

    assert select_paths(0) == select_paths(0) != select_paths(1) and len(set(select_paths(0))) == 4


@pytest.mark.parametrize("alpha", [255, 40])
@pytest.mark.parametrize("cfg", [PRESETS["tra"]["demo"], TINY_CROPS, TINY_SRA])
def test_hidden_colors_of_cutouts_do_not_affect_training(cfg, alpha, tmp_path):
    mask = make_box_mask((64, 48), (10, 10, 50, 40))
    batches = []
    for index, hidden in enumerate([255, np.asarray(make_noise_image(64, 48))]):
        directory = tmp_path / str(index)
        directory.mkdir()
        colors = np.where(mask[..., None], (255, 0, 0), hidden)
        Image.fromarray(np.dstack([colors, alpha * mask]).astype(np.uint8)).save(
            directory / "a.png"
        )
        if cfg.kind == "sra":
            batches.append(build_sra_data(cfg, directory, directory).get_batch(0))
        else:
            dataset = find_dataset(directory, None, (("car", str(directory)),))
            batches.append(build_tra_data(cfg, ("car", dataset), ("car", dataset)).get_batch(0))
    assert are_equal(*batches)
    x = batches[0]["i"] if cfg.kind == "sra" else batches[0]["i"].x
    assert x[0, :, 20, 20].tolist() == [1, -1, -1]


def test_reading_many_images_reports_progress(train_commands, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(datasets, "PROGRESS_INTERVAL", 0)
    run_train(train_commands["standard"], "--steps", 1, "--out", tmp_path)
    run_train(train_commands["sra"], "--check", "--out", tmp_path)
    output = capsys.readouterr().out
    assert all(f"{name}: read 11 of 12 images" in output for name in ("car", "sheep", "dusk"))


@pytest.fixture(scope="module")
def masked_root(tmp_path_factory):
    """Four scenes of each class, with a COCO file, and with a mask directory for each class."""
    root = tmp_path_factory.mktemp("masked")
    specs = [("car", "day"), ("sheep", "day")] * 4
    scenes.write_split(root, "train2017", specs, [0], (64, 64))
    for image_id, (thing, style) in enumerate(specs, 1):
        _, ids, names = scenes.draw([0, image_id], thing, style, (64, 64))
        (root / thing).mkdir(exist_ok=True)
        for segment_id, name in enumerate(names, 1):
            if name == thing:
                path = root / thing / f"{image_id:04}_{segment_id}.png"
                Image.fromarray(ids == segment_id).save(path)
    return root


@pytest.mark.parametrize("masked_domains", ["both", "both separately", "source", "target"])
def test_mask_directories_train_like_coco_annotations(masked_domains, masked_root, tmp_path):
    images = masked_root / "train2017"
    cars = ["--mask", f"Car={masked_root / 'car'}"]
    sheep = ["--mask", f"sheep={masked_root / 'sheep'}"]
    data_flags = {
        "both": ["--data", images, *cars, *sheep],
        "both separately": ["--data", images, *cars, "--target-data", images, *sheep],
        "source": ["--data", images, *cars, "--target-data", masked_root],
        "target": ["--data", masked_root, "--target-data", images, *sheep],
    }
    command = ["tra", *TINY_FLAGS["tra"], "--batch", 2, "--steps", 2]
    run_train(command, "--data", masked_root, "--out", tmp_path / "coco")
    run_train(command, data_flags[masked_domains], "--out", tmp_path / "masks")
    assert (tmp_path / "masks/log.csv").read_text() == (tmp_path / "coco/log.csv").read_text()


def test_unusable_images_are_counted_and_never_in_the_printed_command(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    for name in ("car", "sheep"):
        write_ellipse_dataset(Path(name), ["gray"] * 3)
    Image.new("L", (160, 120)).save("car/masks/0_0.png")
    Path("car/images/1.png").write_bytes(b"")
    command = ["tra", *TINY_FLAGS["tra"], "--data", "car", "--target-data", "sheep", "--batch", 3]
    run_train(command, "--check")
    assert "1 dropped with no visible instance at --size 36, 1 dropped as unreadable, 1 kept" in (
        capsys.readouterr().out
    )
    run_train(command, "--steps", 1)
    assert Path(get_printed_arguments(capsys)[1]).name == "2.png"

    # The unreadable image may be deleted with its mask, but another mask may not change.
    Path("car/images/1.png").unlink()
    Path("car/masks/1_0.png").unlink()
    run_train(command, "--steps", 2)
    Image.new("L", (160, 120)).save("sheep/masks/0_0.png")
    assert "masks is " in get_error_message(run_train, command, "--steps", 3)


def test_run_does_not_resume_with_another_mask_value(masked_root, tmp_path):
    images = masked_root / "train2017"
    maps = tmp_path / "maps"
    maps.mkdir()
    ids = np.zeros((64, 64), np.uint8)
    ids[10:30, 10:30] = 1
    ids[40:60, 10:30] = 2
    for path in images.iterdir():
        Image.fromarray(ids).save(maps / path.name)
    command = ["tra", *TINY_FLAGS["tra"], "--data", images, "--target-data", masked_root]
    command += ["--steps", 1, "--out", tmp_path / "run"]
    run_train(command, "--mask", f"car={maps}:1")
    assert "mask values is 2" in get_error_message(run_train, command, "--mask", f"car={maps}:2")


def test_mask_of_untrained_class_is_rejected(masked_root, tmp_path):
    command = ["tra", *TINY_FLAGS["tra"], "--data", masked_root / "train2017", "--out", tmp_path]
    message = get_error_message(run_train, command, "--mask", f"cars={masked_root / 'car'}")
    assert "expected the --source car or --target sheep" in message


@needs_shared
def test_horse_dataset_trains_without_conversion(train_commands, tmp_path, capsys):
    horses = ["--target", "horse", "--target-data", SHARED_DATA / "horses"]
    run_train(train_commands["tra"], horses, "--steps", 2, "--out", tmp_path)
    image_count = len(list(SHARED_DATA.glob("horses/photos/*")))
    output = capsys.readouterr()
    assert f"is horse: {image_count} images" in output.out and "skipped" not in output.err
    assert piit.load(tmp_path, "tra").target == "horse"


@pytest.mark.parametrize("kind", ["tra", "sra"])
@pytest.mark.parametrize("plain", [True, False])
def test_constant_image_gives_finite_gradients(kind, plain, tmp_path):
    Image.new("RGB", (70, 70), "white").save(tmp_path / "white.png")
    cfg = replace(PRESETS["sra"]["paper"], size=64)
    batch = build_sra_data(cfg, tmp_path, tmp_path).get_batch(0)["i"]
    if kind == "tra":
        batch = Photos(batch, torch.randn(1, 1, 64, 64).sign(), torch.tensor([[True]]))
    trainer = Trainer(replace(PRESETS[kind]["paper"], width=4, d_width=4), CPU, plain)
    losses = trainer.train_step({"i": batch, "r": batch})
    moments = [state["exp_avg_sq"] for state in trainer.optimizer_G.state.values()]
    assert not losses["skipped"] and moments and all(moment.isfinite().all() for moment in moments)


# ---- Differentiable augmentation


def test_augmentation_shifts_image_and_masks_together_by_up_to_a_sixteenth():
    masks = torch.full((1, 1, 32, 32), -1.0)
    masks[..., 10, 20] = 1
    batch = Photos(masks.repeat(1, 3, 1, 1), masks, torch.tensor([[True]]))
    positions = set()
    for _ in range(300):
        x, shifted_masks, present = crops.apply_diff_augment(batch)
        assert x[0, 0].argmax() == shifted_masks.argmax()
        assert shifted_masks.sum() == masks.sum() and present.all()
        positions.add(divmod(shifted_masks.argmax().item(), 32))
    assert positions == {(row, column) for row in range(8, 13) for column in range(18, 23)}


def test_augmentation_jitters_brightness_contrast_and_saturation_per_image():
    colors = torch.tensor([[0.0, 0, 0], [1.0, 1, 1], [0.5, 0, -0.5]])  # gray, white and orange
    image = colors.T[:, None].expand(3, 3, 3)  # one column per color, and too small to shift
    x = image.repeat(500, 1, 1, 1).requires_grad_()
    batch = Photos(x, torch.ones(500, 1, 3, 3), torch.ones(500, 1, dtype=torch.bool))
    augmented = crops.apply_diff_augment(batch).x

    brightness, white, orange = augmented[:, 0, 0].unbind(1)  # the red channel of each color
    contrast = white - brightness
    saturation = (orange - brightness) / (0.5 * contrast)
    assert flatten_values(*brightness.aminmax()) == pytest.approx((-0.25, 0.25), abs=0.02)
    assert flatten_values(*contrast.aminmax()) == pytest.approx((0.6, 1.4), abs=0.02)
    assert flatten_values(*saturation.aminmax()) == pytest.approx((0.5, 1.5), abs=0.02)

    augmented.sum().backward()  # G's gradients pass through the augmentation
    torch.testing.assert_close(x.grad, contrast.view(-1, 1, 1, 1).expand_as(x))


@pytest.mark.parametrize("name", ["tra", "redraw"])
def test_augment_flag_changes_the_losses(name, train_commands, tmp_path):
    for flag in ("--augment", "--no-augment"):
        run_train(train_commands[name], flag, "--steps", 1, "--out", tmp_path / flag)
    assert len({path.read_text() for path in tmp_path.glob("*/log.csv")}) == 2


# ---- Compositing, and the redraw objective


def test_blend_images_is_equation_5_with_soft_mask():
    background, foreground = torch.randn(2, 2, 3, 4, 4)
    masks = torch.linspace(-1, 1, 32).view(2, 1, 4, 4)
    blended = crops.blend_images(background, foreground, masks)
    for index in np.ndindex(*background.shape):
        image, _, row, column = index
        alpha = (masks[image, 0, row, column] + 1) / 2
        expected = alpha * foreground[index] + (1 - alpha) * background[index]
        assert abs(blended[index] - expected) < 1e-6


def test_generated_and_real_instances_have_the_source_background():
    source = make_random_batch(1, 1)
    real = make_random_batch(1, 1)
    real = real._replace(masks=real.masks.sign())
    expected = torch.where(real.masks > 0, real.x, source.x)

    generator = redraw.MaskedGenerator(lambda *_: (real.x, real.masks))
    for x, masks, *_ in (generator(*source), crops.composite_on_background(source, real)):
        assert torch.equal(x, expected) and torch.equal(masks, real.masks)


def test_redraw_loss_compares_only_first_half_of_batch():
    fake = make_random_batch(1, 1)
    real = make_random_batch(1, 1)
    expected = compute_l1_distance([fake.x[0]], [real.x[0]])
    expected += compute_l1_distance([fake.masks[0]], [real.masks[0]]) / 2
    assert redraw.compute_redraw_loss(fake, real).item() == pytest.approx(expected, rel=1e-4)


# ---- The trainer


def test_ema_decay_warms_up_to_its_setting():
    trainer = Trainer(replace(TINY_SRA, ema_decay=0.3, lr=0.01), CPU, plain=True)

    def flatten_weights(networks):
        return torch.cat([weight.detach().flatten() for weight in networks.parameters()])

    expected = flatten_weights(trainer.G)
    for decay in (0, 1 / 10, 2 / 11, 3 / 12, 0.3, 0.3):
        trainer.train_step(make_sra_batch())
        expected = decay * expected + (1 - decay) * flatten_weights(trainer.G)
        torch.testing.assert_close(flatten_weights(trainer.ema_generators), expected)
    assert (expected - flatten_weights(trainer.G)).abs().max() > 1e-3


@pytest.mark.parametrize("decay", [0, 0.9])
def test_inference_uses_ema_weights(decay, train_commands, tmp_path):
    def load_weights(path):
        return piit.load(path, "tra", device="cpu", plain=True).G.state_dict()

    run_train(train_commands["tra"], "--ema-decay", decay, "--steps", 3, "--out", tmp_path)
    checkpoint = read_run_checkpoint(tmp_path)
    assert are_equal(checkpoint["generators"], checkpoint["G"]) == (decay == 0)

    ema = {name[2:]: weight for name, weight in checkpoint["generators"].items() if name[0] == "r"}
    assert are_equal(load_weights(tmp_path), ema)
    rounded = {name: weight.half().float() for name, weight in ema.items()}
    assert are_equal(load_weights(tmp_path / "snapshots/0000003.pt"), rounded)


def test_loaded_adam_moments_have_memory_format_of_their_parameters():
    saved = Trainer(TINY_SRA, CPU, plain=True)
    saved.train_step(make_sra_batch())
    loaded = Trainer(TINY_SRA, CPU)
    loaded.G.to(memory_format=torch.channels_last)  # as on a CPU with bfloat16
    loaded.load_state_dict(saved.state_dict(), Path("checkpoint.pt"))
    expected = saved.optimizer_G.state_dict()["state"]
    assert are_equal(loaded.optimizer_G.state_dict()["state"], expected)
    for parameter, state in loaded.optimizer_G.state.items():
        assert state["exp_avg"].stride() == parameter.stride()


def compute_mean_color(synthetic_root, split, name, **models):
    """Return the mean color of the class `name` in `split`, after translation by any `models`."""
    paths = sorted((synthetic_root / split).iterdir())
    labels = LabelIndex(paths, [synthetic_root / f"annotations/panoptic_{split}.json"], [])
    pixels = []
    for path in paths:
        image = Image.open(path)
        segments = labels.read_segments(path, image.size)
        outputs = list(piit.translate(image, segments, **models).styles) if models else [image]
        mask = render_mask([segment for segment in segments if segment.name == name], image.size)
        pixels.append(np.mean(outputs, 0)[mask])
    return np.concatenate(pixels).mean(0)


@pytest.mark.parametrize("name", ["redraw", "sra"])
def test_short_run_outperforms_untrained_networks(name, train_commands, synthetic_root, tmp_path):
    """On held-out scenes, the mean color of cars approaches sheep's, and of the sky, dusk's."""

    def compute_color_error(lr, step_count):
        run_directory = tmp_path / str(step_count)
        flags = ["--width", 8, "--d-width", 8, "--lr", lr, "--steps", step_count]
        run_train(train_commands[name], flags, "--out", run_directory)
        if name == "sra":
            stuff = {"sky": piit.load(run_directory, "sra")}
            color = compute_mean_color(synthetic_root, "val2017", "sky", stuff=stuff, styles=8)
            return np.abs(color - compute_mean_color(synthetic_root, "dusk", "sky")).mean()
        things = [piit.load(run_directory, "tra")]
        color = compute_mean_color(synthetic_root, "val2017", "car", things=things)
        return np.abs(color - compute_mean_color(synthetic_root, "train2017", "sheep")).mean()

    step_count = 300 if name == "sra" else 150  # near step 150, SRA's sky overshoots into red
    assert compute_color_error(0.002, step_count) < 0.75 * compute_color_error(0.0, 1)
