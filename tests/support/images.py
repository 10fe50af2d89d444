"""Reads the Dockerfile's own instructions, so that tests run those and no copy of them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def instructions(stage, keyword):
    """The arguments of one kind of instruction in one stage."""
    text = re.sub(r"(?m)^#.*\n", "", (ROOT / "Dockerfile").read_text()).replace("\\\n", " ")
    (body,) = (part for part in re.split(r"(?m)^FROM ", text) if re.match(rf"\S+ AS {stage}\n", part))
    return re.findall(rf"(?m)^{keyword} (.*)", body)


def python_commands(stage):
    """The stage's shell commands that install our package, as one line. The rest need root and the real image."""
    commands = [command.strip() for line in instructions(stage, "RUN") for command in line.split("&&")]
    return " && ".join(
        command for command in commands if command.startswith(("wheel=", "pip ", "python", "/opt/", '"$'))
    )
