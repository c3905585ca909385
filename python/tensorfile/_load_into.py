"""Loading into a module or a state dict that exists. It imports torch.

`_Plan` walks the target, and pairs each of its tensors with the source's, writing nothing. If it
finds no problem, `_transfer` copies them all at once.
"""

import contextlib
import errno
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch.nn import Module, Parameter
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.module import _IncompatibleKeys

from . import _dtensor, _store, _transfer
from ._errors import BadFileError, MismatchError
from ._files import Readable
from ._frameworks import loaded_dtype
from ._imports import is_instance
from ._native import Tensor, as_tensor
from ._saved_values import SavedValues, children, read
from ._store import Store
from ._types import Device, Progress, StrPath
from ._warnings import TensorfileWarning, warn

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]

_EXTRA_STATE = "_extra_state"

# Torch's own differ only in what they do for checkpoints of old versions.
_ORDINARY_LOADERS = {kind._load_from_state_dict for kind in (Module, _NormBase, _InstanceNorm)}


class IncompatibleKeys(NamedTuple):
    """The names that only the target has, and those that only the source has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_into(
    module_or_state_dict: Module | Mapping[Any, Any],
    source: StrPath | bytes | Readable | Store,
    strict: bool = True,
    rename: Rename | None = None,
    *,
    device: "Device | None" = None,
    progress: Progress | None = None,
    **options: Any,
) -> IncompatibleKeys:
    """Copies a file's tensors into those of a module or a state dict, converting them as it goes.

    Every name, shape and conversion is checked first: `MismatchError` lists all that is wrong, and
    nothing has been written. A failure to read, or Ctrl-C, leaves some tensors loaded and some not.
    A DTensor reads only its local part, with no collective.

    Args:
        module_or_state_dict: A state dict may nest mappings, lists and modules.
        source: An open store, or whatever `open` takes.
        strict: Whether a missing or an unexpected name is an error.
        rename: From the source's names to the target's. None leaves a tensor out.
        device: Where meta tensors are given memory: by default the CPU, or a DTensor's mesh.
        progress: Called with the bytes done and the bytes in all. If it raises, the work stops.
        options: For `open`. Give `mmap=False` if another program may truncate the file meanwhile.

    Returns:
        The missing names and the unexpected ones, as `load_state_dict` does.
    """
    if not isinstance(module_or_state_dict, Module | Mapping):
        kind = type(module_or_state_dict).__name__
        raise TypeError(f"load_into fills a module or a state dict, not a {kind}")
    with _opened(source, options) as store:
        plan = _Plan(module_or_state_dict, store, rename, device)
        plan.check(strict)
        plan.run(strict, progress)
    return IncompatibleKeys(plan.missing, plan.unexpected)


@contextlib.contextmanager
def _opened(source: Any, options: dict[str, Any]) -> Iterator[Store]:
    if isinstance(source, Store):
        if options:
            raise TypeError(f"{', '.join(options)} cannot be given for a store that is open")
        yield source
        return
    is_checked = options.pop("detect_changes", True) and options.get("mode", "r") == "r"
    checks_each_read = is_checked and not options.get("mmap", True)
    with _store.open(source, detect_changes=checks_each_read, **options) as store:
        yield store
        # A mapping shows what others write.
        if is_checked and store._was_written():
            raise OSError(
                errno.ESTALE, "the file was changed while it was being loaded", store.path
            )


class _Slot(NamedTuple):
    """One of the target's tensors, and where it is kept."""

    name: str
    tensor: torch.Tensor
    container: Any
    key: Any


class _Plan:
    def __init__(
        self, target: Any, store: Store, rename: Rename | None, device: "Device | None"
    ) -> None:
        self._device = device
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self._problems: list[str] = []
        self._store = store
        self._rename: Callable[[str], str | None] = (
            (lambda name: rename.get(name, name))
            if isinstance(rename, Mapping)
            else rename or (lambda name: name)
        )
        self._matched: list[tuple[_Slot, Tensor]] = []
        self._absent: list[_Slot] = []
        self._unsaved: list[_Slot] = []
        # What is left to do once the tensors are loaded, in order.
        self._steps: list[Callable[[], object]] = []

        entries: dict[str, Any] = {}
        for stored in store:
            if (name := self._rename(stored)) in entries:
                self._problems.append(
                    f"{name}: both {entries[name].name!r} and {stored!r} get this name"
                )
            elif name is not None:
                entries[name] = store[stored]
        self._visit(target, "", entries)
        self.unexpected += entries
        self._choose_among_ties()

    def _visit(self, node: Any, prefix: str, entries: dict[str, Any]) -> None:
        """Takes out of `entries` what `node` has a place for."""
        if isinstance(node, Module):
            return self._visit_module(node, prefix, entries)
        is_mutable = isinstance(node, MutableMapping | list)
        for key, child in children(node):
            name = f"{prefix}{key}"
            if key == _EXTRA_STATE or str(key).endswith(f".{_EXTRA_STATE}"):
                self._take_state(name, entries, functools.partial(node.__setitem__, key))
            elif isinstance(child, torch.Tensor):
                self._match(_Slot(name, child, node, key), entries)
            elif isinstance(child, np.ndarray | Tensor):
                if (array := as_tensor(child)).writable:
                    self._match(_Slot(name, array.torch(), node, key), entries)
                else:
                    self._problems.append(f"{name}: the destination is read-only")
            elif is_mutable and not _has_tensors(child) and self._is_plain_value(name):
                self._restore(name, child, functools.partial(node.__setitem__, key))
            elif is_mutable and isinstance(child, tuple):
                self._visit(items := list(child), f"{name}.", entries)
                self._steps.append(functools.partial(_update_tuple, node, key, items))
            else:
                self._visit(child, f"{name}.", entries)

    def _is_plain_value(self, name: str) -> bool:
        return name in self._saved.plain and not _has_tensors(self._saved.plain[name])

    def _restore(self, name: str, like: Any, give: Callable[[Any], object]) -> None:
        try:
            self._steps.append(functools.partial(give, self._saved.restore(name, like)))
        except BadFileError as why:
            self._problems.append(f"{name}: {why}")

    def _visit_module(self, module: Module, prefix: str, entries: dict[str, Any]) -> None:
        if type(module)._load_from_state_dict not in _ORDINARY_LOADERS:
            own = _as_torch(_take_under(prefix, entries))
            self._steps.append(functools.partial(self._let_load, module, prefix, own))
        elif module._load_state_dict_pre_hooks:
            own = _as_torch(_take_under(prefix, entries))
            for hook in module._load_state_dict_pre_hooks.values():
                hook(own, prefix, {}, True, self.missing, self.unexpected, self._problems)
            self._visit_contents(module, prefix, own)
            entries.update(own)
        else:
            self._visit_contents(module, prefix, entries)

    def _visit_contents(self, module: Module, prefix: str, entries: dict[str, Any]) -> None:
        for container in (module._parameters, module._buffers):
            for key, tensor in container.items():
                if tensor is None:
                    continue
                slot = _Slot(prefix + key, tensor, container, key)
                # Torch does not miss the count either, since old checkpoints lack it.
                is_optional = key == "num_batches_tracked" and isinstance(module, _NormBase)
                if key in module._non_persistent_buffers_set:
                    self._unsaved.append(slot)
                elif not is_optional or slot.name in entries:
                    self._match(slot, entries)
                elif tensor.is_meta:
                    self._matched.append((slot, as_tensor(np.int64(0))))
        if type(module).set_extra_state is not Module.set_extra_state:
            self._take_state(prefix + _EXTRA_STATE, entries, module.set_extra_state)
        for key, child in module._modules.items():
            if child is not None:
                inner = f"{prefix}{key}."
                if _wraps(module, key) and not any(name.startswith(inner) for name in entries):
                    inner = prefix
                self._visit_module(child, inner, entries)
        for hook in module._load_state_dict_post_hooks.values():
            keys = _IncompatibleKeys(self.missing, self.unexpected)
            self._steps.append(functools.partial(hook, module, keys))

    def _match(self, slot: _Slot, entries: dict[str, Any]) -> None:
        if slot.name not in entries:
            return self._absent.append(slot)
        value = entries.pop(slot.name)
        if isinstance(value, _Unread):
            value = value.source if value.loaded is None else value.loaded
        if not isinstance(value, Tensor):
            value = as_tensor(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
        # Old versions of torch saved scalars so.
        if value.shape == (1,) and not torch.nn.parameter.is_lazy(slot.tensor):
            value = value if slot.tensor.ndim else value[0]
        self._matched.append((slot, value))

    def _take_state(
        self, name: str, entries: dict[str, Any], give: Callable[[Any], object]
    ) -> None:
        """Extra state is any value, which is replaced whole."""
        parts = _take_under(f"{name}.", entries)
        if name in entries:
            state = _read(entries.pop(name))
        elif name in self._saved.plain:
            return self._restore(name, None, give)
        elif flat := parts | _take_under(f"{name}.", dict(self._saved.plain)):
            state = _nested({key[len(name) + 1 :]: _read(value) for key, value in flat.items()})
        else:
            return self.missing.append(name)
        self._steps.append(functools.partial(give, state))

    @functools.cached_property
    def _saved(self) -> SavedValues:
        return SavedValues(self._store, self._rename)

    def _choose_among_ties(self) -> None:
        """Leaves one source for each tensor: the last, whose values `load_state_dict` would leave."""
        self._chosen = {_identity(slot.tensor): (slot, value) for slot, value in self._matched}
        unreadable = {self._rename(name): why for name, why in self._store.unreadable.items()}
        untied = [slot for slot in self._absent if _identity(slot.tensor) not in self._chosen]
        filled = [slot.tensor for slot, _ in self._chosen.values()] if untied else []
        whole = {_storage(tensor) for tensor in filled if _fills_its_storage(tensor)}
        for name in (slot.name for slot in untied if _storage(slot.tensor) not in whole):
            if name in unreadable:
                self._problems.append(f"{name}: {unreadable[name]}")
            else:
                self.missing.append(name)

    def check(self, strict: bool) -> None:
        for slot, source in self._matched:
            if why := _problem(source, slot.tensor):
                self._problems.append(f"{slot.name}: {why}")
        self._raise_problems(strict)

    def _raise_problems(self, strict: bool) -> None:
        lines = [
            f"{kind}: {', '.join(names)}"
            for kind, names in [("missing", self.missing), ("unexpected", self.unexpected)]
            if names and strict
        ]
        if lines := lines + self._problems:
            heading = f"{self._store.path or 'the source'} does not fit the target:"
            raise MismatchError("\n    ".join([heading, *lines]))

    def run(self, strict: bool, progress: Progress | None) -> None:
        pairs: list[_transfer.Pair] = []
        made: dict[object, torch.Tensor] = {}
        for identity, (slot, source) in self._chosen.items():
            tensor = slot.tensor
            if tensor.is_meta:
                tensor = made[identity] = _allocated(tensor, self._device)
            pairs += _pairs(source, tensor)
            if _is_dtensor(tensor):
                torch.autograd.graph.increment_version(tensor)
        slots = [slot for slot, _ in self._matched] + self._absent + self._unsaved
        self._matched.clear()
        self._chosen.clear()
        _transfer.copy_checked(pairs, progress, self._store)
        if made:
            _replace_meta(slots, made)
            if left := [slot.name for slot in self._unsaved if slot.container[slot.key].is_meta]:
                more = f" and {len(left) - 5} more" if len(left) > 5 else ""
                warn(
                    "buffers that are not persistent are in no file, and are still on the meta "
                    f"device; make them anew: {', '.join(left[:5])}{more}",
                    TensorfileWarning,
                )
        with torch.no_grad():
            for step in self._steps:
                step()
        self._raise_problems(strict)

    def _let_load(self, module: Module, prefix: str, entries: dict[str, Any]) -> None:
        """A module with its own `_load_from_state_dict` may do anything with what it is given, and
        look at the result. So torch loads it and all below it, a tensor at a time."""
        state = {name.removeprefix(prefix): value for name, value in entries.items()}
        slots = [
            _Slot(f"{path}.{key}".removeprefix("."), tensor, container, key)
            for path, each in module.named_modules(remove_duplicate=False)
            for container in (each._parameters, each._buffers)
            for key, tensor in container.items()
            if tensor is not None
        ]
        given = {_identity(slot.tensor): slot.tensor for slot in slots if slot.name in state}
        tied = {slot.name for slot in slots if _identity(slot.tensor) in given} - set(state)
        on_meta = {identity: tensor for identity, tensor in given.items() if tensor.is_meta}
        _replace_meta(slots, {key: _allocated(it, self._device) for key, it in on_meta.items()})
        try:
            missing, unexpected = module.load_state_dict(state, strict=False)
        except RuntimeError as error:
            raise MismatchError(f"{prefix}{error}") from error
        self.missing += [prefix + name for name in missing if name not in tied]
        self.unexpected += [prefix + name for name in unexpected]


def _update_tuple(container: Any, key: Any, items: list[Any]) -> None:
    old = container[key]
    if any(new is not item for new, item in zip(items, old, strict=True)):
        container[key] = getattr(old, "_make", tuple)(items)


def _has_tensors(node: Any) -> bool:
    return isinstance(node, torch.Tensor | Tensor | np.ndarray | Module) or any(
        _has_tensors(child) for _, child in children(node)
    )


def _take_under(prefix: str, entries: dict[str, Any]) -> dict[str, Any]:
    return {name: entries.pop(name) for name in [*entries] if name.startswith(prefix)}


def _nested(flat: dict[str, Any]) -> Any:
    """Dicts and lists from dotted names, for a file that has kept no more of their structure."""
    if "" in flat:
        return flat[""]
    branches: dict[str, dict[str, Any]] = {}
    for name, value in flat.items():
        key, _, rest = name.partition(".")
        branches.setdefault(key, {})[rest] = value
    positions = [str(position) for position in range(len(branches))]
    if branches.keys() == set(positions):
        return [_nested(branches[position]) for position in positions]
    return {key: _nested(branch) for key, branch in branches.items()}


def _wraps(module: Module, key: str) -> bool:
    """Whether `module` only compiles or replicates its child, so that files may lack `key`."""
    if key == "module":
        return isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel)
    return key == "_orig_mod"


def _is_dtensor(tensor: torch.Tensor) -> bool:
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def _local(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor._local_tensor if _is_dtensor(tensor) else tensor
    return local


def _storage(tensor: torch.Tensor) -> int | None:
    """Tells storages apart, even on the meta device, where they have no address."""
    try:
        return int(_local(tensor).untyped_storage()._cdata)
    except (RuntimeError, ValueError):  # Sparse and uninitialised tensors.
        return None


def _identity(tensor: torch.Tensor) -> object:
    """Equal for tied tensors."""
    if (storage := _storage(tensor)) is None or tensor.is_nested:
        return id(tensor)
    local = _local(tensor)
    return storage, local.storage_offset(), tensor.shape, local.stride(), local.dtype


def _fills_its_storage(tensor: torch.Tensor) -> bool:
    """Whether loading it loads every view of its storage too."""
    return (
        _storage(tensor) is not None
        and not (tensor.is_meta or _is_dtensor(tensor))
        and tensor.nbytes == tensor.untyped_storage().nbytes()
    )


def _pairs(source: Tensor, destination: Any) -> Iterator[_transfer.Pair]:
    if not _is_dtensor(destination):
        yield source, destination
    elif source.shape != destination.shape:
        raise ValueError(_transfer.shape_problem(source, destination))
    else:
        yield from _dtensor.local_pairs(source, destination)


def _problem(source: Tensor, destination: torch.Tensor) -> str | None:
    try:
        return next(
            filter(None, (_transfer.problem(*it) for it in _pairs(source, destination))), None
        )
    except ValueError as error:
        return str(error)


def _allocated(meta: Any, device: "Device | None") -> torch.Tensor:
    if not _is_dtensor(meta):
        return torch.empty_like(meta, device="cpu" if device is None else device)
    mesh = meta.device_mesh
    local = torch.empty_like(_local(meta), device=mesh.device_type if device is None else device)
    made: torch.Tensor = type(meta).from_local(
        local, mesh, meta.placements, run_check=False, shape=meta.shape, stride=meta.stride()
    )
    return made


def _replace_meta(slots: list[_Slot], made: dict[object, torch.Tensor]) -> None:
    """Gives each meta tensor the memory that was `made` for its identity."""
    data = {id(slot.tensor): made.get(_identity(slot.tensor)) for slot in slots}
    replacements: dict[int, torch.Tensor] = {}
    for _, old, container, key in slots:
        if id(old) not in replacements and (memory := data[id(old)]) is not None:
            replacements[id(old)] = _swapped(old, memory.detach())
        if (new := replacements.get(id(old), old)) is not old:
            container[key] = new


def _swapped(old: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`old` itself with new data, so that an optimizer that holds it follows, or else its like."""
    if isinstance(old, Parameter):
        data = Parameter(data, old.requires_grad)
        if not _is_dtensor(old):
            data.__class__ = type(old)
    data.requires_grad_(old.requires_grad)
    data.__dict__.update(old.__dict__ | data.__dict__)
    try:
        torch.utils.swap_tensors(old, data)  # type: ignore[no-untyped-call]
    except RuntimeError:  # Something else refers to it, such as a view.
        return data
    return old


def _read(value: Any) -> Any:
    """A stored tensor as torch's, and anything else as it is."""
    if isinstance(value, Tensor):
        return read(value)
    if isinstance(value, _Unread):
        if value.loaded is None:
            value.loaded = _read(value.source)
        return value.loaded
    return value


def _as_torch(entries: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _Unread(value) if isinstance(value, Tensor) else value
        for name, value in entries.items()
    }


class _Unread(torch.Tensor):
    """What a module's own loading code is given: a torch tensor that is read only if it is used.

    Most hooks only move names about, and a wrapper has one over all of a model's tensors.
    """

    source: Tensor
    loaded: torch.Tensor | None

    def __new__(cls, source: Tensor) -> Self:
        like = _transfer.empty_like(source, loaded_dtype("torch", None, source.dtype), "meta")
        cpu = torch.device("cpu")
        self: Self = cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=cpu)
        self.source, self.loaded = source, None
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(getattr(func, "__self__", None), "__name__", None)
        if args and isinstance(args[-1], cls) and args[-1].loaded is None:
            if name in _DESCRIBING_PROPERTIES or (len(args) == 1 and func in _DESCRIBING_METHODS):
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **(kwargs or {}))
            if func is torch.Tensor.copy_ and not _problem(args[1].source, args[0]):
                _transfer.copy_checked(list(_pairs(args[1].source, args[0])))
                return args[0]
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = torch.utils._pytree.tree_map_only(cls, _read, (args, kwargs or {}))
        return func(*args, **kwargs)


_DESCRIBING_PROPERTIES = {"shape", "ndim", "dtype", "device", "is_meta", "requires_grad"}
_DESCRIBING_METHODS = {torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel}
