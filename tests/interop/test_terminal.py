"""What the command does differently on a terminal."""

import os
import pty
import select
import subprocess

import pytest


@pytest.fixture
def terminal():
    """The end that shows what was written, and the end that a program writes to."""
    screen, device = pty.openpty()
    yield screen, device
    os.close(screen)
    os.close(device)


def test_cat_refuses_to_write_to_one(cli, terminal):
    screen, device = terminal
    command = [cli.path, "cat", "-", "--raw-dtype", "u8"]
    result = subprocess.run(
        command, check=False, input=b"\x1b[2J", stdout=device, stderr=subprocess.PIPE
    )
    assert (result.returncode, b"terminal" in result.stderr) == (2, True)
    assert select.select([screen], [], [], 0)[0] == []


def test_a_dash_does_not_wait_for_typing(cli, terminal):
    assert "terminal" in cli.error("ls", "-", stdin=terminal[1])


def test_long_work_shows_a_bar_only_on_one(cli, terminal, tmp_path):
    screen, device = terminal
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(1 << 38)
    command = [cli.path, "show", tmp_path / "sparse", "--raw-dtype", "u8"]
    options = {"stdout": subprocess.DEVNULL, "env": os.environ | {"TERM": "xterm"}}
    piped = subprocess.Popen(command, stderr=subprocess.PIPE, **options)
    watched = subprocess.Popen(command, stderr=device, **options)
    try:
        seen = b""
        while seen.count(b"/256.00 GiB") < 10:
            assert select.select([screen], [], [], 60)[0], seen
            seen += os.read(screen, 4096)
    finally:
        for process in (piped, watched):
            process.kill()
            process.wait()
    assert piped.communicate()[1] == b""
