"""Check that the wheel holds every module, and that the README's commands run from it and from a git URL."""

import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = {"pyrobcnn": "pyrobcnn", "models": "pyrobcnn/models", "guides": "pyrobcnn/guides"}


def expected_files():
    yield "pyrobcnn/py.typed"
    for folder, package in FOLDERS.items():
        for parent, _, names in os.walk(ROOT / folder):  # does not follow the two links
            inside = Path(package) / Path(parent).relative_to(ROOT / folder)
            yield from ((inside / name).as_posix() for name in names if name.endswith(".py"))


def run_demo(source, folder):
    """Install `source` alone into `folder`, and run it there on this environment's dependencies."""
    python = [sys.executable, "-m"]
    subprocess.run([*python, "pip", "install", "-q", "--no-deps", "--target", folder, source], check=True)
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder)}, "check": True}
    where = "import pyrobcnn.guides.point as m; print(m.__file__)"
    found = subprocess.run([sys.executable, "-c", where], capture_output=True, text=True, **options).stdout
    if not Path(found.strip()).is_relative_to(folder):
        sys.exit(f"Installed from {source}, but imported {found}")
    program = folder / "bin" / "pyrobcnn"
    subprocess.run([program, "demo"], **options)
    if not (folder / "demo" / "demo.png").is_file():
        sys.exit(f"The demo installed from {source} saved no picture")
    for arguments in re.findall(r"^pyrobcnn (.*)", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE):
        subprocess.run([program, *arguments.split()], **options)


def main():
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        # With neither --sdist nor --wheel, the wheel is built from the sdist.
        subprocess.run([sys.executable, "-m", "build", "-q", "--outdir", scratch, ROOT], check=True)
        (wheel,) = scratch.glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            found = {name for name in archive.namelist() if ".dist-info/" not in name}
        expected = set(expected_files())
        if found != expected:
            sys.exit(f"The wheel lacks {sorted(expected - found)} and has strays {sorted(found - expected)}")
        run_demo(wheel, scratch / "from_wheel")
        run_demo(f"git+{ROOT.as_uri()}", scratch / "from_git")
    print(f"The wheel holds all {len(expected)} files, and the demo runs from it and from git.")


if __name__ == "__main__":
    main()
