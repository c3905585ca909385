"""The manual's pages, parsed, and ways to run their examples."""

import os
import re
import shlex
import subprocess
import sysconfig
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def inline(page):
    """The tokens within paragraphs, headings and cells."""
    return [child for token in tokens(page) for child in token.children or ()]


def blocks(page):
    """The blocks of code, fenced or indented."""
    return [token for token in tokens(page) if token.type in ("fence", "code_block")]


def needs_ray(block):
    return block.info == "python" and "import ray\n" in block.content


def commands(block):
    """Each command of a shell block, with the output that is shown for it. `sh` shows none."""
    text = block.content.replace("\\\n", "")
    if block.info == "sh":
        return [(line, None) for line in text.splitlines() if line and not line.startswith("#")]
    before, *parts = re.split(r"^\$ ", text, flags=re.MULTILINE)
    assert not before, "a console block starts with a command"
    return [tuple(part.split("\n", 1)) for part in parts]


def run_python(page, block, variables):
    # The blank lines make a traceback point into the page.
    source = "\n" * (block.map[0] + 1) + block.content
    exec(compile(source, ROOT / page, "exec"), variables)  # noqa: S102


def run_shell(command, last_status=0):
    """The exit status and all the output. `tensorfile` is the command that the package installs."""
    # With every feature, cargo finds what scripts/test has built.
    manifest = shlex.quote(str(ROOT / "Cargo.toml"))
    script = f"""
        set -o pipefail
        cargo() {{ command cargo "$1" -q --all-features --manifest-path {manifest} "${{@:2}}"; }}
        (exit {last_status})
        {command}
    """
    result = subprocess.run(
        ["bash", "-c", script],
        env=os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
        timeout=600,
    )
    return result.returncode, result.stdout
