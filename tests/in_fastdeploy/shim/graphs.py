"""A stand-in for CUDA graphs, under FastDeploy's own capture code.

It records the operators that are launched, each with the addresses, shapes and constants that it had. A
replay runs those again, and none of the model's Python. Paddle's operators are caught below its Python
wrappers, and one that is not known to be a plain launch is refused.
"""

import contextlib
import functools
import inspect
import sys
import weakref
from unittest import mock

import paddle

from tests.in_fastdeploy.shim.memory import buffer_of, on_host, view

_VIEWS = {
    *("reshape", "reshape_", "flatten", "transpose", "unsqueeze", "squeeze", "split", "split_with_num"),
    *("contiguous", "cast", "_getitem_dygraph"),
}
_LAUNCHES = _VIEWS | {
    *("matmul", "bmm", "linear", "linear_v2", "embedding", "gather", "concat", "full", "full_like", "empty"),
    *("add", "subtract", "multiply", "scale", "clip", "sigmoid", "softmax", "silu", "sum", "topk", "assign"),
    *("__add__", "__sub__", "__mul__", "__rmul__", "__truediv__", "_setitem_dygraph", "copy_", "clone"),
    *("arange", "arange_v2", "swiglu", "_run_custom_op"),
}
_READS = {"numpy", "_getitem_from_offset", "_copy_to", "get_tensor"}
# These run through thrust, or learn their result's size from the device.
_WAITS = {"cumsum", "argsort", "nonzero", "masked_select", "unique"}
_METADATA = {"data_ptr", "element_size", "is_contiguous", "_is_initialized", "is_dense", "is_dist"}

_owners = weakref.WeakValueDictionary()  # by buffer: a tensor that keeps it allocated


class CaptureError(RuntimeError):
    pass


class Graph:
    capturing = None
    replays = 0

    def __init__(self, pool_id=None):
        self._calls, self._made, self._borrowed = [], set(), {}
        self._patches = contextlib.ExitStack()

    def capture_begin(self):
        for owner, name, operation in _operators():
            caught = functools.partial(Graph._launch, operation, getattr(owner, name))
            self._patches.enter_context(mock.patch.object(owner, name, _as_method(caught, owner)))
        for name in ("all_reduce", "all_gather"):
            collective = recorded(getattr(paddle.distributed, name))
            self._patches.enter_context(mock.patch.object(paddle.distributed, name, collective))
        Graph.capturing = self

    def capture_end(self):
        Graph.capturing = None
        self._patches.close()

    def replay(self):
        Graph.replays += 1
        for buffer, operation in self._borrowed.items():
            if (owner := _owners.get(buffer)) is None or owner.data_ptr() - owner.offset != buffer:
                raise CaptureError(f"a buffer that {operation} was captured with has moved")
        for function, arguments, options, outputs in self._calls:
            results = _tensors(function(*arguments, **options))
            for result, output in zip(results, outputs, strict=True):
                if buffer_of(result) != buffer_of(output):
                    view(output)[...] = view(result)

    @staticmethod
    def _launch(operation, function, *arguments, **options):
        graph = Graph.capturing
        if graph is None:  # inside another operator
            return function(*arguments, **options)
        tensors = _tensors([arguments, options])
        if tensors and all(map(on_host, tensors)):
            result = function(*arguments, **options)
            for tensor in _tensors(result):
                tensor.on_host = True
            return result
        indexed = operation.endswith("item_dygraph") and not _is_plain(arguments[1])
        if operation in _READS:
            forbid(f"{operation} is a read by the host")
        if operation in _WAITS or indexed:
            forbid(f"{'indexing by an array' if indexed else operation} waits for the stream")
        if operation not in _LAUNCHES:
            forbid(f"{operation} is not known to be a plain launch")
        return graph.record(operation, function, arguments, options)

    def record(self, operation, function, arguments, options):
        Graph.capturing = None
        try:
            buffers = {buffer_of(tensor): tensor for tensor in _tensors([arguments, options])}
            for buffer, tensor in buffers.items():
                if buffer and buffer not in self._made and not on_host(tensor):
                    self._borrowed[buffer] = operation
                    note_owner(tensor)
            frozen = _frozen(arguments), _frozen(options)
            result = function(*arguments, **options)
            made = {buffer_of(tensor) for tensor in _tensors(result)} - buffers.keys()
            self._made |= made
            if operation == "reshape_":  # which would point its recorded argument at a copy
                function = paddle._C_ops.reshape
            if operation == "contiguous":  # likewise
                function = _contiguous_copy
            if made or operation not in _VIEWS:
                self._calls.append((function, *frozen, _frozen(_tensors(result))))
        except BaseException:
            self.capture_end()
            raise
        Graph.capturing = self
        return result


def _contiguous_copy(tensor):
    return _frozen(tensor).contiguous()


def forbid(reason):
    """Fails a capture, if there is one."""
    if Graph.capturing:
        Graph.capturing.capture_end()
        raise CaptureError(f"{reason}, which a CUDA graph cannot capture")


def recorded(function):
    """Makes a stand-in one operator of a graph."""

    @functools.wraps(function)
    def call(*arguments, **options):
        if Graph.capturing:
            return Graph.capturing.record(function.__name__, function, arguments, options)
        return function(*arguments, **options)

    return call


def note_owner(tensor):
    """A graph may be given a passing view, so whatever is sliced is noted too."""
    if buffer := buffer_of(tensor):
        owner = _owners.get(buffer)
        if owner is None or buffer_of(owner) != buffer:
            _owners[buffer] = tensor


@functools.cache
def _operators():
    """Every place that holds one of Paddle's compiled operators, and the operator's name."""
    names = {id(value): name for name, value in vars(paddle._C_ops).items() if inspect.isbuiltin(value)}
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "paddle"]
    places = [
        (module, name, names[id(value)])
        for module in modules
        for name, value in list(vars(module).items())
        if id(value) in names
    ]
    methods = [name for name, value in vars(paddle.Tensor).items() if inspect.ismethoddescriptor(value)]
    methods = {*methods, *_READS}  # PaddleFormers wraps `numpy`
    return places + [(paddle.Tensor, name, name) for name in methods if name not in _METADATA]


def _as_method(function, owner):
    return (
        (lambda *arguments, **options: function(*arguments, **options))
        if owner is paddle.Tensor
        else function
    )


def _is_plain(index):
    parts = index if isinstance(index, tuple) else (index,)
    return not _tensors([(p.start, p.stop) if isinstance(p, slice) else p for p in parts]) and all(
        part is None or part is ... or isinstance(part, int | slice) for part in parts
    )


def _tensors(value):
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in _tensors(item)]
    return [value] if isinstance(value, paddle.Tensor) else []


def _frozen(value):
    """A launch keeps a device tensor's address and shape, and a host tensor's values."""
    if isinstance(value, dict):
        return {name: _frozen(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_frozen, value))
    if not isinstance(value, paddle.Tensor) or not value._is_initialized():
        return value
    if on_host(value):
        return value.clone()
    alias = paddle.Tensor()
    alias.get_tensor()._share_data_with(value.get_tensor())
    return alias
