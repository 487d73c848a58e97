"""The CSV tables of a run, its progress line, and its plots."""

import csv
import errno
import shutil
from contextlib import closing

import numpy as np
import pytest
from conftest import read_files, read_pixels, read_run_checkpoint, run_train

from training import logger
from training.logger import Logger, Table, compute_ticks, draw_plot

ORIGINAL = "step,loss\n1,0.5\n2,1e-05\n3,nan\n"


def append_row(path, step):
    with closing(Table(path, step - 1)) as table:
        table.add_row(step, {"loss": 0.25})


def read_steps(path):
    return [int(row["step"]) for row in csv.DictReader(path.read_text("utf-8").splitlines())]


def lock_tables(monkeypatch):
    """Make opening a table for writing fail, as it does while Excel has the file open."""

    def open_locked_file(path, mode):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    monkeypatch.setattr(logger, "open", open_locked_file, raising=False)


@pytest.mark.parametrize(
    "step, expected", [(4, ORIGINAL), (2, "step,loss\n1,0.5\n"), (1, "step,loss\n")]
)
def test_resume_drops_only_rows_after_checkpoint(step, expected, tmp_path):
    (tmp_path / "log.csv").write_bytes(ORIGINAL.encode())
    append_row(tmp_path / "log.csv", step)
    assert read_files(tmp_path) == {"log.csv": f"{expected}{step},0.25\n".encode()}


def test_new_column_is_empty_in_earlier_rows(tmp_path):
    with closing(Table(tmp_path / "log.csv", 0)) as table:
        table.add_row(1, {"loss": 1})
        table.flush_rows()
        table.add_row(2, {"loss": 2, "added": 3})
    assert (tmp_path / "log.csv").read_text() == "step,loss,added\n1,1,\n2,2,3\n"
    assert table.get_curves()["added"].tolist() == [[2, 3]]


EDITS = {  # the saved bytes, and the steps that can be recovered from them
    "semicolons": (b"step;loss\n1;0,5\n2;1E-05\n", []),
    "decimal commas": (b'step,loss\n1,"0,5"\n2,1E-05\n', [2]),
    "quotes": (b'"step","loss"\n"1","0.5"\n', []),
    "CRLF and BOM": (ORIGINAL.replace("\n", "\r\n").encode("utf-8-sig"), [1, 2, 3]),
    "UTF-16": (ORIGINAL.encode("utf-16"), []),
    "cp1252": ("step,loss,qualité\n1,0.5,\n2,0.5,très bien\n".encode("cp1252"), [1]),
    "sorted": (b"step,loss\n3,1\n1,2\n2,3\n", [1, 2, 3]),
    "deleted rows": (b"step,loss\n1,1\n3,3\n", [1, 3]),
    "deleted header": (b"1,1\n2,2\n", []),
    "extra column": (b"step,loss,mean\n1,1,\n2,2,1.5\n", [1, 2]),
    "summary row": (f"{ORIGINAL},\nmean,0.2\n".encode(), [1, 2, 3]),
    "truncated": (f"{ORIGINAL}4".encode(), [1, 2, 3]),
    "binary": (bytes(range(256)), []),
}


@pytest.mark.parametrize("content, recovered_steps", EDITS.values(), ids=EDITS)
def test_edited_table_is_kept_and_continued(content, recovered_steps, tmp_path):
    path = tmp_path / "log.csv"
    path.write_bytes(content)
    append_row(path, 4)
    assert any(saved.startswith(content) for saved in read_files(tmp_path).values())
    assert read_steps(path) == [*recovered_steps, 4]
    assert Table(path, 4).get_curves()["loss"][-1].tolist() == [4, 0.25]


def test_each_edit_during_training_is_kept(tmp_path):
    path = tmp_path / "log.csv"
    edits = [b"step;loss\n1;0,50\n", b"step;loss\n2;0,50\n"]
    with closing(Table(path, 0)) as table:
        for step, content in enumerate(edits, 1):
            table.add_row(step, {"loss": 0.5})
            table.flush_rows()
            path.write_bytes(content)
    assert set(read_files(tmp_path).values()) == {*edits, b"step,loss\n1,0.5\n2,0.5\n"}


def test_locked_table_is_written_after_unlock(tmp_path, monkeypatch):
    path = tmp_path / "log.csv"
    with closing(Table(path, 0)) as table:
        for step in (1, 2, 3):
            table.add_row(step, {"loss": 0.5})
            table.flush_rows()
            lock_tables(monkeypatch)
        assert read_steps(path) == [1]
        monkeypatch.undo()
    assert read_steps(path) == [1, 2, 3] and list(read_files(tmp_path)) == ["log.csv"]


def test_run_with_locked_tables_writes_copies(train_commands, tiny_runs, tmp_path, monkeypatch):
    run = shutil.copytree(tiny_runs["sra"], tmp_path / "run")
    lock_tables(monkeypatch)
    run_train(train_commands["sra"], "--steps", 4, "--out", run)
    assert read_steps(run / "log-to-step-4.csv") == [1, 2, 3, 4]
    assert read_steps(run / "metrics-to-step-4.csv") == [2, 4]


def test_run_resumes_with_edited_tables(train_commands, tiny_runs, tmp_path):
    run = shutil.copytree(tiny_runs["sra"], tmp_path / "run")
    edits = set()
    for path in (run / "log.csv", run / "metrics.csv"):
        path.write_text(path.read_text().replace(",", ";").replace(".", ","), "utf-16")
        edits.add(path.read_bytes())
    run_train(train_commands["sra"], "--steps", 3, "--out", run)
    assert read_run_checkpoint(run)["step"] == 3
    assert edits < set(read_files(run).values())
    assert read_steps(run / "log.csv") == read_steps(run / "metrics.csv") == [3]
    assert read_pixels(run / "losses.png").std() > 0


def test_progress_line_shows_means_since_previous_line(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(logger, "PROGRESS_INTERVAL", float("inf"))
    log = Logger(tmp_path / "log.csv", 0, 4)
    for step, loss in enumerate([100, 1, 2, 6], 1):
        log.add_row(step, {"cycle_r": loss, "skipped": step == 3})
    first_line, last_line = capsys.readouterr().out.splitlines()
    assert first_line.startswith("step 1/4") and first_line.endswith("cycle_r 100.00")
    assert last_line.startswith("step 4/4") and last_line.endswith("cycle_r 3.00  1 skipped")


@pytest.mark.parametrize(
    "values, expected",
    [
        ([1, 800], [0, 200, 400, 600, 800]),
        ([0.11, 0.23], [0, 0.05, 0.1, 0.15, 0.2, 0.25]),
        ([-3, 4], [-4, -2, 0, 2, 4]),
        ([0], [0, 0.2]),
    ],
)
def test_ticks_are_round_and_cover_values(values, expected):
    assert compute_ticks(np.array(values)) == pytest.approx(expected)


def test_plot_maps_values_linearly_including_negative_ones():
    curves = {1: np.array([[0, -4], [10, -4]]), 2: np.array([[0, -1], [10, -1]])}
    curves[3] = np.array([[0, 0], [10, 0]])
    column = np.asarray(draw_plot("loss", curves))[:, 150]
    colors = [tuple(bytes.fromhex(logger.COLORS[index][1:])) for index in curves]
    low, middle, zero = ((column == color).all(1).argmax() for color in colors)
    assert 0 < zero < middle < low
    assert (middle - zero) / (low - zero) == pytest.approx(1 / 4, abs=0.02)
