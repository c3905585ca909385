"""Runs the remote crate's example, which reads tensors from a URL."""

import subprocess

import servers


class Fetch:
    """Keywords are options."""

    def __init__(self, caches):
        self.caches = caches

    def run(self, url, *names, **options):
        options = {"cache": next(self.caches)} | options
        pairs = [f"{key}={value}" for key, value in options.items()]
        command = [servers.TARGET / "debug/examples/fetch", url, *names, *pairs]
        return subprocess.run(command, check=False, capture_output=True, text=True, timeout=120)

    def __call__(self, url, *names, **options):
        """The sums of the named tensors."""
        result = self.run(url, *names, **options)
        assert result.returncode == 0, result.stderr
        lines = (line.partition(" sums to ") for line in result.stdout.splitlines())
        return {name: float(total) for name, _, total in lines if total}

    def error(self, url, *names, **options):
        """The message, which ends with the error's kind."""
        result = self.run(url, *names, **options)
        assert result.returncode == 1, (result.returncode, result.stderr)
        return result.stderr.strip()
