"""The functions of this package that the extension calls."""

from . import _arrays, _dtypes, _files, _pickle, _torch, _warnings, tree


class Hooks:
    capsule_of = staticmethod(_arrays.capsule_of)
    coerce = staticmethod(_arrays.coerce)
    convert_on_gpu = staticmethod(_torch.converted)
    describe_array = staticmethod(_arrays.describe)
    describe_dtype = staticmethod(_dtypes.describe)
    note_commit = staticmethod(_warnings.note_commit)
    numpy_dtype = staticmethod(_dtypes.to_numpy)
    open_tensor = staticmethod(_files.open_tensor)
    order_streams = staticmethod(_arrays.order_streams)
    reduce_tensor = staticmethod(_pickle.reduce_tensor)
    simplify = staticmethod(tree._simplify)
    to_device = staticmethod(_arrays.to_device)
    to_torch = staticmethod(_torch.to_torch)
    torch_on_host = staticmethod(_torch.on_host)
    warn = staticmethod(_warnings.warn_for_library)
