"""The names and links in the docs exist, and their quick examples run as written."""

import re
import runpy
import shlex
import shutil
import sys

import pytest
from conftest import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]


def assert_names_defined(cell, directory):
    """`cell` must name at least one `module.function`, and each must exist under `directory`."""
    names = re.findall(r"`([\w.]+)\.(\w+)`", cell)
    assert names
    for module, name in names:
        source = (directory / f"{module.replace('.', '/')}.py").read_text("utf-8")
        assert re.search(rf"(?m)^(def|class) {name}\b", source), name


def test_readme_table_maps_every_equation_and_figure_to_code():
    row_pattern = r"(?m)^\| ((?:Eq|Fig|Sec)\..*?) \|.*?\| (.*?) \| (.*?) \|$"
    rows = re.findall(row_pattern, README.read_text("utf-8"))
    references = " ".join(paper for paper, _, _ in rows)
    assert all(
        f"{kind}. {number}" in references for kind in ("Eq", "Fig") for number in range(1, 6)
    )
    for _, functions, tests in rows:
        assert_names_defined(functions, ROOT)
        assert_names_defined(tests, ROOT / "tests")


def get_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for file, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        assert (page.parent / file).exists()
        if anchor:
            assert anchor in get_anchors(page.parent / file)


def find_code_blocks(*languages):
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    blocks = re.findall(r"(?ms)^```([\w ]+)\n(.*?)^```", text)
    return [(language, block) for language, block in blocks if language in languages]


def test_commands_are_valid_in_zsh_powershell_and_cmd():
    """These shells share no syntax for comments, line continuation, variables or globbing."""
    for _, block in find_code_blocks("sh", "sh slow"):
        for line in block.splitlines():
            assert re.fullmatch(r"[\w ./=:-]*", re.sub(r'"[^"$`!]*"', "", line)), line


def test_quick_examples_run(tmp_path, monkeypatch):
    """Blocks marked `sh slow` need data, downloads or minutes. All the others run."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    scripts = []
    for language, block in find_code_blocks("sh", "python"):
        if language == "python":
            exec(block, {})
        else:
            scripts += re.findall(r"(?m)^python (\w+\.py .*)", block)
    assert len(scripts) >= 10
    for script in scripts:
        name, *arguments = shlex.split(script)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / name), run_name="__main__")
    assert (tmp_path / "sheep.png").exists() and (tmp_path / "out/again/street.png").exists()
