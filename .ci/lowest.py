"""Print pyproject.toml's lower bounds as pins, for pip's --constraint."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for name, version in re.findall(r"([\w-]+)>=([\d.]+)", " ".join(requirements)):
        print(f"{name}=={version}")
