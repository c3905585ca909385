"""Every example in the manual runs and prints what is shown, and every link leads somewhere.

A page's Python and shell blocks run in order, in one folder that starts empty. Its Rust blocks are
doctests. Any other kind of block fails here, so that none goes unchecked.
"""

import re

import numpy as np
import pytest
import tensorfile
from manual import PAGES, ROOT, blocks, commands, inline, needs_ray, run_python, run_shell, tokens

EACH_PAGE = pytest.mark.parametrize("page", PAGES)

# How the commands that are not run begin, and why they are not.
NOT_RUN = {
    "scripts/test": "it is what runs this test",
    "cargo install": "installs into the user's home",
    "cargo add": "changes the user's own project",
    "pip install": "installs into the user's environment",
    "scripts/bench": "takes many minutes and 21 GiB of disk",
    "cargo bench": "takes many minutes",
    "fuzz/run": "needs cargo-fuzz, and takes minutes",
    "cargo fuzz": "needs cargo-fuzz, and a find to replay",
}


def excuse(command):
    command = re.sub(r"^(\w+=\S* +)+", "", command)
    return next((start for start in NOT_RUN if f"{command} ".startswith(f"{start} ")), None)


def shell_commands(page):
    shell = [block for block in blocks(page) if block.info in ("sh", "console")]
    return [command for block in shell for command, _ in commands(block)]


def check_shell(where, block):
    steps, status = commands(block), 0
    for (command, shown), (following, _) in zip(steps, [*steps[1:], ("", None)], strict=True):
        if excuse(command):
            assert shown is None, f"{where}: the output of `{command}` cannot be checked"
            continue
        assert not re.search(r"\b(cargo (?!run )|scripts/)", command), f"{where}: see NOT_RUN"
        status, output = run_shell(command, status)
        assert status == 0 or following == "echo $?", f"{where}: `{command}` gave {output}"
        assert shown in (None, output), f"{where}: `{command}` really prints\n{output}"


@EACH_PAGE
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {}
    for block in blocks(page):
        where = f"{page}:{block.map[0] + 1}"
        if block.info in ("sh", "console"):
            check_shell(where, block)
        elif block.info == "python":
            if not needs_ray(block):  # test_ray.py has a cluster, and runs those.
                run_python(page, block, variables)
        else:
            assert block.info == "rust", f"{where}: nothing runs a block marked {block.info!r}"


def test_every_page_with_rust_is_a_doctest():
    included = {
        (source.parent / path).resolve()
        for source in ROOT.glob("src/**/*.rs")
        for path in re.findall(r'#\[doc = include_str!\("(.*)"\)\]', source.read_text())
    }
    with_rust = {page for page in PAGES if any(block.info == "rust" for block in blocks(page))}
    assert with_rust and {page for page in with_rust if ROOT / page not in included} == set()


def test_the_commands_that_are_not_run_are_in_the_manual_and_exist():
    excused = [command for page in PAGES for command in shell_commands(page) if excuse(command)]
    assert set(map(excuse, excused)) == set(NOT_RUN)
    assert all((ROOT / start).is_file() for start in NOT_RUN if "/" in start)


def anchors(page):
    """As GitHub makes them."""
    parsed = tokens(page)
    titles = [parsed[at + 1].content for at, t in enumerate(parsed) if t.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    targets = (token.attrGet("href") or token.attrGet("src") for token in inline(page))
    return [target for target in targets if target and "://" not in target]


@EACH_PAGE
def test_links_lead_somewhere(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@EACH_PAGE
def test_the_paths_that_are_named_exist(page):
    ours = r"(\.ci|benches|cli|docs|examples|fuzz|python|scripts|src|tests)/[\w./-]*"
    named = [token.content for token in inline(page) if token.type == "code_inline"]
    assert [path for path in named if re.fullmatch(ours, path) and not (ROOT / path).exists()] == []


def test_the_readme_links_every_page():
    assert set(PAGES[1:]) <= set(links("README.md"))


def rows_of(heading):
    """The cells of the table in formats.md that starts so, each split at its commas."""
    text = (ROOT / "docs/formats.md").read_text()
    _, _, *lines = text[text.index(heading) :].partition("\n\n")[0].splitlines()
    rows = [line.replace("`", "").split("|")[1:-1] for line in lines]
    return [[cell.strip().split(", ") for cell in row] for row in rows]


def zeros(name):
    dtype = tensorfile.DType(name)
    return tensorfile.frombuffer(np.zeros(dtype.block_bytes, np.uint8), dtype)


def works(call, *arguments):
    try:
        call(*arguments)
    except ValueError:
        return False
    return True


def test_the_table_of_dtypes_is_true(tmp_path):
    for names, aliases, sizes, *holds in rows_of("| Dtype | Also called"):
        if names == ["opaqueN"]:
            continue
        dtypes = list(map(tensorfile.DType, names))
        assert [dtype.name for dtype in dtypes] == aliases
        assert [dtype.block_bytes for dtype in dtypes] == [int(size.split()[0]) for size in sizes]
        for extension, (said,) in zip(["safetensors", "npz", "gguf"], holds, strict=True):
            for name in names:
                is_saved = works(tensorfile.save, tmp_path / f"a.{extension}", {"a": zeros(name)})
                assert is_saved == (said not in ("no", "read only")), (name, extension)


def test_the_table_of_quantized_dtypes_is_true():
    for names, (elements,), sizes, (converts,) in rows_of("| Dtype | Elements in a block"):
        for name, size in zip(names, sizes, strict=True):
            tensor = zeros(name)
            assert (tensor.size, tensor.nbytes) == (int(elements), int(size)), name
            assert works(tensor.to, "f32") == (converts == "yes"), name
