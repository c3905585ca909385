"""Telling URLs from paths, and keeping their secrets."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from . import _native
from ._types import StorageOptions, StrPath

# The options that a pickle may hold. Any other is taken for a secret.
_PUBLIC = (
    r"(?i)(aws_|google_|azure_|azure_storage_|hf_)?"
    r"(connections|(connect_|read_)?timeout|retries|offline|cache(_\w+)?|instance_credentials"
    r"|(metadata_)?endpoint(_url)?|base_url|proxy_url|(default_)?region|account_name|profile"
    r"|allow_http|allow_invalid_certificates|skip_signature|virtual_hosted_style_request"
    r"|request_payer|s3_express|use_emulator|proxy_excludes|user_agent)"
)


class Url:
    """A URL with its options. It prints and pickles with no secret.

    Attributes:
        name: The URL without its user, password and query.
        left_out: The secrets that it lost in a pickle, by name.
    """

    def __init__(
        self, text: str, options: list[tuple[str, str]], left_out: tuple[str, ...] = ()
    ) -> None:
        self.text, self.options, self.left_out = text, options, left_out
        self.name = _redacted(text)

    def __repr__(self) -> str:
        return f"Url({self.name!r})"

    def __deepcopy__(self, memo: object) -> "Url":
        """A copy stays in this process, so it keeps the secrets."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        public = [
            (key, _redacted(value)) for key, value in self.options if re.fullmatch(_PUBLIC, key)
        ]
        # A proxy's address may have a password and no scheme.
        kept = [(key, it) for key, it in public if not (key.lower().endswith("url") and "@" in it)]
        left_out = [
            f"the option {key!r}" for key, value in self.options if (key, value) not in kept
        ]
        if self.text != self.name:
            left_out.append("the URL's query or password")
        return Url, (self.name, kept, (*self.left_out, *left_out))


def _redacted(text: str) -> str:
    return _native.url_name(text) or text


def locate(path: "StrPath | bytes | Url", options: StorageOptions | None = None) -> str | Url:
    """Something to read. Only a `str` can be a URL, and only a URL has a use for `options`."""
    if isinstance(path, Url):
        return path
    if not isinstance(path, str) or _native.url_name(path) is None:
        return os.fsdecode(path)
    given = {} if options is None else dict(options)
    return Url(path, [(key, _as_text(key, it)) for key, it in given.items() if it is not None])


def _as_text(key: str, value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    raise TypeError(
        f"the storage option {key!r} must be text, a number or a bool, not a {type(value).__name__}"
    )


@contextlib.contextmanager
def reopening(source: str | Url) -> Iterator[None]:
    """Makes a failure say which secrets `source` lost in its pickle."""
    try:
        yield
    except OSError as error:
        if not isinstance(source, Url) or not source.left_out:
            raise
        why = (
            f"{error.strerror}; a pickle holds no secrets, so this one lacks "
            f"{' and '.join(source.left_out)}: put credentials in the environment, or open the URL "
            "in each process"
        )
        raise type(error)(error.errno, why, error.filename) from None
