"""Hatch build hook: put all source files in the package `piit`, so that the wheel installs no
top-level module such as `data` or `train`.

In the checkout the files import each other as top-level modules. The wheel has copies whose
imports are rewritten to start with `piit`.
"""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SUBPACKAGES = ["extensions", "readers", "runtime", "training"]
PACKAGED_TOOLS = ["detect.py", "segment.py"]  # for the command piit-segment


def find_source_files(root: Path) -> dict[Path, Path]:
    """Map each path in the package to its source file under `root`."""
    sources = {Path(path.name): path for path in root.glob("*.py")}
    sources[Path("__init__.py")] = sources.pop(Path("piit.py"))
    for subpackage in SUBPACKAGES:
        sources |= {path.relative_to(root): path for path in (root / subpackage).rglob("*.py")}
    return sources | {Path(name): root / "tools" / name for name in PACKAGED_TOOLS}


def rewrite_imports(code: str, modules: set[str]) -> str:
    """Return `code` with each of the top-level `modules` imported from the package `piit`."""
    names = "|".join(sorted(modules))
    code = re.sub(r"(?m)^sys\.path\.insert.*\n", "", code)
    prefix = r"(?m)^( *(?:lazy )?)"
    code = re.sub(rf"{prefix}from ({names})\b(?=[. ])", r"\1from piit.\2", code)
    return re.sub(rf"{prefix}import ({names})\b(?!\.)", r"\1from piit import \2", code)


class PackageBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError(
                "PIIT has no editable install: run the scripts in the checkout, or pip install ."
            )
        sources = find_source_files(Path(self.root))
        modules = {package_path.with_suffix("").parts[0] for package_path in sources}
        self.staging_directory = tempfile.TemporaryDirectory()  # must outlive this call
        for package_path, source_path in sources.items():
            staged_path = Path(self.staging_directory.name, package_path)
            staged_path.parent.mkdir(parents=True, exist_ok=True)
            code = rewrite_imports(source_path.read_text("utf-8"), modules)
            staged_path.write_text(code, "utf-8")
            build_data["force_include"][str(staged_path)] = f"piit/{package_path.as_posix()}"
