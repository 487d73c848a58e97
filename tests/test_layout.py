"""The paper's five files are self-contained, and a file imports only from the layers above it."""

import ast
import graphlib
import os
import shutil
import subprocess
import sys

from conftest import ROOT, read_pixels

PAPER = {"data", "models", "tra", "sra", "panoptic"}
PACKAGES = {"extensions", "readers", "runtime", "training"}
COMMANDS = {"piit", "train", "scenes"}
TOOLS = {path.stem for path in ROOT.glob("tools/*.py")}
ALLOWED_IMPORTS = {
    "data": set(),
    "models": set(),
    "tra": {"data", "models"},
    "sra": {"data", "models"},
    "panoptic": {"data", "models", "tra", "sra"},
    "extensions": PAPER | {"extensions"},
    "readers": PAPER | {"extensions", "readers"},
    "runtime": PAPER | {"extensions", "readers", "runtime"},
    "training": PAPER | PACKAGES,
    "scenes": set(),
    "train": PAPER | PACKAGES | {"scenes"},
    "piit": PAPER | {"extensions", "readers", "runtime"},
    "examples": PAPER | {"scenes"},
    "tools": PAPER | PACKAGES | COMMANDS | TOOLS,
}


def find_modules():
    """Map the dotted name of each source file to its path."""
    paths = list(ROOT.glob("*.py"))
    for directory in [*PACKAGES, "tools", "examples"]:
        paths += (ROOT / directory).rglob("*.py")
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}


def find_imports(path):
    """Return every imported dotted name that may be a module, including lazy and local imports."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path}: the wheel does not rewrite relative imports"
            names |= {node.module} | {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def get_top_level(name):
    return name.partition(".")[0]


def test_each_file_imports_only_from_layers_above_it():
    modules = find_modules()
    assert set(map(get_top_level, modules)) == set(ALLOWED_IMPORTS)
    for name, path in modules.items():
        imported = set(map(get_top_level, find_imports(path))) & {*ALLOWED_IMPORTS, *TOOLS}
        assert not imported - ALLOWED_IMPORTS[get_top_level(name)], name


def test_import_graph_is_acyclic():
    modules = find_modules()
    graph = {name: find_imports(path) & set(modules) for name, path in modules.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises CycleError
    assert order.index("data") < order.index("panoptic") < order.index("piit")


TRANSLATE_WITH_TOUR_MODELS = """
sys.path.append({root!r})
import piit
(tra_model,) = {{id(v): v for v in globals().values() if isinstance(v, tra.Model)}}.values()
(sra_model,) = {{id(v): v for v in globals().values() if isinstance(v, sra.Model)}}.values()
image = Image.open({root!r} + "/examples/street.png").convert("RGB").resize((64, 64))
car, sky = np.zeros((2, 64, 64), bool)
car[40:55, 10:40] = sky[:20] = True
for paper in (False, True):
    masks = {{"car": [car], "sky": sky}}
    result = piit.translate(image, masks, [tra_model], {{"sky": sra_model}}, paper=paper)
    assert image != result.things != result.styles[0]
"""


def test_tour_needs_only_the_paper_files_and_its_models_work_in_translate(tmp_path):
    (tmp_path / "examples").mkdir()
    for name in [*PAPER, "scenes", "examples/tour"]:
        shutil.copy(ROOT / f"{name}.py", tmp_path / f"{name}.py")
    with open(tmp_path / "examples/tour.py", "a") as tour:
        tour.write(TRANSLATE_WITH_TOUR_MODELS.format(root=str(ROOT)))
    environment = os.environ | {"TOUR_STEPS": "3"}
    subprocess.run([sys.executable, "examples/tour.py"], cwd=tmp_path, env=environment, check=True)

    image_paths = sorted(tmp_path.glob("out/tour/*"))
    assert [path.stem for path in image_paths] == ["1-data", "2-tra", "3-sra", "4-panoptic"]
    assert all(read_pixels(path).std() > 10 for path in image_paths)
