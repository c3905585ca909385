"""Storage for `torch.distributed.checkpoint`: a `Writer` to save with and a `Reader` to load with."""

from ._imports import importing

with importing:
    from ._dcp_reader import Reader
    from ._dcp_writer import Writer

__all__ = ["Reader", "Writer"]

Reader.__module__ = Writer.__module__ = __name__
