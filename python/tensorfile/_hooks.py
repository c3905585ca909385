"""The functions of this package that the extension calls."""

from . import _arrays, _dtypes, _files, _indexing, _jax, _metadata, _pickle, _torch, _warnings, tree


class Hooks:
    def __init__(self) -> None:
        self.capsule_of = _arrays.capsule_of
        self.coerce = _arrays.coerce
        self.convert_on_gpu = _torch.converted
        self.describe_array = _arrays.describe
        self.describe_dtype = _dtypes.describe
        self.find_from_dlpack = _torch.find_from_dlpack
        self.masked = _indexing.masked
        self.note_commit = _warnings.note_commit
        self.numpy_dtype = _dtypes.to_numpy
        self.open_tensor = _files.open_tensor
        self.order_streams = _arrays.order_streams
        self.reduce_tensor = _pickle.reduce_tensor
        self.simplify = tree._simplify
        self.to_device = _arrays.to_device
        self.to_jax = _jax.to_jax
        self.torch_function = _torch.call
        self.torch_on_host = _torch.on_host
        self.typed_metadata = _metadata.TypedMetadata
        self.warn = _warnings.warn_for_library
        self.warn_of_read_only = _torch.warn_of_read_only
