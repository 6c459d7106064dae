"""A torch device whose tensors are not host tensors, with graphs as strict as CUDA's.

Mixing it with host tensors is an error, and so is waiting for it during a capture. A capture runs
nothing, and a replay repeats the same calls on the same memory with the same Python arguments.
`install` changes torch for good, so its users need a process of their own.
"""

import gc
import math
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from polyrail.devices.groups import process_group

aten = torch.ops.aten

FACTORIES = [
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.full.default,
    aten.ones.default,
    aten.zeros.default,
    aten.scalar_tensor.default,
]
READ_VALUES = {
    aten._local_scalar_dense.default,
    aten._unique2.default,
    aten.equal.default,
    aten.nonzero.default,
    aten.masked_select.default,
}


class Graph:
    def __init__(self):
        self.calls = []

    def pool(self):
        return "pool"

    def reset(self):
        self.calls = None

    def replay(self):
        runtime.replays += 1
        with torch.inference_mode():
            for call in self.calls:
                call()


class Stream:
    """Like hipBLASLt, the libraries here set each stream up on its first use, by allocating."""

    is_set_up = False

    def wait_stream(self, other):
        assert other is not self


class Event:
    """A copy to the host that was not waited for arrives only when a later event is."""

    def record(self):
        self._copies, runtime.downloads = runtime.downloads, []

    def synchronize(self):
        runtime.synchronize()
        with torch.inference_mode():
            for target, values in self._copies:
                target.copy_(values)


class Runtime:
    """Stands where `torch.cuda` does. It counts `syncs`, `replays`, `captures` and `sorts`."""

    Event, Graph, Stream = Event, Graph, Stream
    TOTAL_MEMORY = 200_000_000

    def __init__(self):
        self.device = self.capturing = None
        self.syncs = self.replays = self.captures = self.sorts = 0
        self._stream = Stream()
        self.current_stream = lambda: self._stream
        self.downloads = []
        self.is_available = self.is_initialized = lambda: True
        self._is_in_bad_fork = lambda: False
        self.device_count = lambda: 4
        self.current_device = lambda: self.device.index
        self.get_device_properties = lambda index=0: SimpleNamespace(name="off-host test device")
        self.cached_bytes = 0
        self.mem_get_info = lambda index=0: (
            self.TOTAL_MEMORY - self.cached_bytes,
            self.TOTAL_MEMORY,
        )
        self.manual_seed_all = lambda *arguments: None

    def empty_cache(self):
        self.cached_bytes = 0

    def set_device(self, index):
        self.device = torch.device(self.device.type, index)

    def synchronize(self, index=0):
        if self.capturing is not None:
            raise RuntimeError("the host waited for the device during a capture")
        self.syncs += 1

    @contextmanager
    def stream(self, stream):
        before, self._stream = self._stream, stream
        try:
            yield
        finally:
            self._stream = before

    @contextmanager
    def graph(self, graph, pool=None, stream=None, capture_error_mode="global"):
        assert self.capturing is None
        assert not gc.isenabled(), "a collected graph would spoil the capture"
        assert stream.is_set_up, "nothing has run on the capture's stream"
        self.capturing, self.captures = graph, self.captures + 1
        try:
            yield
        finally:
            self.capturing = None


runtime = Runtime()


class OffHost(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, hidden):
        layout = {"strides": hidden.stride(), "storage_offset": hidden.storage_offset()}
        # A view must be of the same kind, for inference or not, as the tensor that it views.
        with torch.inference_mode(hidden.is_inference()):
            self = torch.Tensor._make_wrapper_subclass(
                cls, hidden.shape, dtype=hidden.dtype, device=runtime.device, **layout
            )
        self.hidden = hidden
        return self

    def __repr__(self):
        return f"OffHost({self.hidden})"

    def untyped_storage(self):
        return self.hidden.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _is_composite(op):
            return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if op is aten.copy_.default and not all(isinstance(one, OffHost) for one in args[:2]):
            return _transfer(*args, **kwargs)
        if op is aten._to_copy.default and kwargs.get("device", runtime.device).type == "cpu":
            runtime.synchronize()
            return op(args[0].hidden, **kwargs)
        for one in tree_leaves((args, kwargs)):
            if isinstance(one, torch.Tensor) and not isinstance(one, OffHost) and one.ndim > 0:
                raise RuntimeError(f"{op} was given a host tensor beside a device tensor")
        if op in READ_VALUES:
            runtime.synchronize()
        return _run(op, *args, **kwargs)


def _is_composite(op):
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def _transfer(target, source, non_blocking=False):
    if runtime.capturing is None and non_blocking and hasattr(target, "pinned"):
        runtime.downloads.append((_spoil(target), source.hidden.clone()))
        return target
    if runtime.capturing is not None or not (non_blocking and hasattr(source, "pinned")):
        runtime.synchronize()
    _on("cpu", target).copy_(_on("cpu", source))
    return target


def _on(device, argument):
    if isinstance(argument, OffHost):
        return argument.hidden.to(device)
    return torch.device(device) if isinstance(argument, torch.device) else argument


def _run(op, *args, **kwargs):
    runtime.current_stream().is_set_up = True

    def call(device):
        runtime.sorts += device == "cpu" and op.overloadpacket is aten.sort
        moved_args, moved_kwargs = tree_map(partial(_on, device), (args, kwargs))
        return op(*moved_args, **moved_kwargs)

    if op._schema.is_mutable:
        runtime.capturing.calls.append(partial(call, "cpu")) if runtime.capturing else call("cpu")
        return kwargs.get("out", args[0]) if op._schema.returns else None
    if runtime.capturing is None or op.is_view:
        result = call("cpu")
        if "empty" in op.name():
            _spoil(result)
    else:
        result = tree_map_only(torch.Tensor, _blank_like, call("meta"))
        if "empty" not in op.name():
            runtime.capturing.calls.append(lambda: _refill(result, call("cpu")))
    return tree_map_only(torch.Tensor, OffHost, result)


def _spoil(tensor):
    return tensor.fill_(math.nan if tensor.is_floating_point() else 111)


def _blank_like(meta):
    return _spoil(torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype))


def _refill(targets, results):
    for target, result in zip(tree_leaves(targets), tree_leaves(results), strict=True):
        target.copy_(result)


def _pin(tensor):
    copy = tensor.clone()
    copy.pinned = True
    return copy


def _by_way_of_the_host(make):
    def made(data, *, device=None, **kwargs):
        if device is not None and torch.device(device).type == runtime.device.type:
            return make(data, **kwargs).to(device)
        # `with torch.device(...)` knows only the original function, so its device is passed on.
        return make(data, device=device or torch.empty(0).device, **kwargs)

    return made


class Collectives:
    """The device's torch.distributed backend. It takes only its own tensors.

    Like NCCL's, its calls can be captured, if the class says so.
    """

    is_capturable = False

    def __init__(self, store, rank, size, timeout):
        self._gloo = process_group("gloo", store, rank, size, "127.0.0.1", timeout.total_seconds())

    def __getattr__(self, name):
        def hidden(tensor):
            assert isinstance(tensor, OffHost), f"{name} was given a host tensor"
            return tensor.hidden

        def call(*arguments):
            start = partial(
                getattr(self._gloo, name), *tree_map_only(torch.Tensor, hidden, arguments)
            )
            if runtime.capturing is None:
                return start()
            assert self.is_capturable, f"{name} was called during a capture"
            runtime.capturing.calls.append(lambda: start().wait())
            return SimpleNamespace(wait=lambda: None)

        getattr(self._gloo, name)  # so that a method which gloo lacks is missing here too
        return call


def install(name):
    """Registers the device `name` and a backend of that name, and gives `torch.<name>`."""
    torch.distributed.Backend.register_backend(name, Collectives, devices=[name])
    _setup_privateuseone_for_python_backend(name, runtime)
    runtime.device = torch.device(name, 0)
    runtime.library = torch.library.Library("aten", "IMPL")
    for factory in FACTORIES:
        runtime.library.impl(factory, partial(_run, factory), "PrivateUse1")
    torch.Tensor.pin_memory = _pin
    torch.tensor = _by_way_of_the_host(torch.tensor)
    return runtime
