"""Append-only datasets."""

__all__: list[str] = []
