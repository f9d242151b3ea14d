"""Stands in for the module `paddle.nn`, with its initializers. Every parameter is lazy."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, Literal

import torch

from tools.gpu_check.stand_in import functional  # noqa: F401
from tools.gpu_check.stand_in.tensor import Place, Tensor, type_of

initializer = SimpleNamespace(Constant=object)


def lazy_init_helper() -> SimpleNamespace:
    return SimpleNamespace(state=False)


class Parameter(Tensor):
    pass


class Layer:
    forward: Callable[..., Any]

    def __init__(self) -> None:
        self._hooks: list[Callable[..., None]] = []

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        for hook in self._hooks:
            hook(self, arguments)
        return self.forward(*arguments, **named)

    def register_forward_pre_hook(self, hook: Callable[..., None]) -> None:
        self._hooks.append(hook)

    def create_parameter(self, shape: Sequence[int], dtype: str, default_initializer: object) -> Parameter:
        return Parameter(torch.empty(shape, dtype=type_of(dtype), device="meta"), Place("cpu"))

    def sublayers(self) -> list["Layer"]:
        layers = []
        for child in self._children():
            layers.append(child)
            layers.extend(child.sublayers())
        return layers

    def parameters(self) -> list[Parameter]:
        parameters = []
        for layer in (self, *self.sublayers()):
            parameters += [value for value in vars(layer).values() if isinstance(value, Parameter)]
        return parameters

    def named_children(self) -> list[tuple[str, "Layer"]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, Layer)]

    def named_parameters(self, *, include_sublayers: Literal[False]) -> list[tuple[str, Parameter]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, Parameter)]

    def _children(self) -> Iterable["Layer"]:
        return [child for _, child in self.named_children()]


class LayerList(Layer):
    def __init__(self, layers: Iterable[Layer] = ()) -> None:
        super().__init__()
        self._layers = list(layers)
        self.append = self._layers.append
        self.extend = self._layers.extend

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def _children(self) -> Iterable[Layer]:
        return self._layers


class Sequential(LayerList):
    def __init__(self, *layers: Layer) -> None:
        super().__init__(layers)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = layer(x)
        return x
