"""A part of Dynamo's graph on a device. It is exported at its first call, and again when its weights have changed."""

import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn

from tico.compiling.graphs import cannot_leave, copy_node, facts_of, refused_nodes, split
from tico.compiling.weights import Weights
from tico.errors import ExportError, InputError, TicoError, TicoWarning
from tico.export.capture.sources import source_of
from tico.export.convert import convert
from tico.runtime.circle_model import CircleModel, open_model
from tico.runtime.load import load
from tico.runtime.session import Session

_MOST_SESSIONS = 8
"""For one set of weights: each has other Python numbers among the arguments, or shapes that could not stay dynamic."""


class _WithoutGradient(torch.autograd.Function):
    """A result that needs a gradient has one that fails. Without, a loss would silently leave this part out."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], needed: Sequence[bool], *inputs: Tensor) -> Any:
        results = tuple(run())
        ctx.mark_non_differentiable(*(x for x, needs in zip(results, needed) if not needs and isinstance(x, Tensor)))
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise TicoError('backend="tico" computes no gradients. Train the module itself, and not its compiled form.')


class _Loaded:
    """The sessions that hold one set of weights. Modules of one class share a graph, and each has its own."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.weights = Weights(tensors)
        self.sessions: OrderedDict[Hashable, Session | None] = OrderedDict()
        self.close = weakref.finalize(self, _close, self.sessions)


def _close(sessions: Mapping[Hashable, Session | None]) -> None:
    for session in filter(None, sessions.values()):
        session.close()


def _forget(piece: "weakref.ref[Piece]", key: Hashable) -> None:
    if (alive := piece()) is not None:
        alive.loaded.pop(key, None)


class Piece(nn.Module):
    def __init__(self, module: fx.GraphModule, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.module, self.options = module, options
        self.loaded: dict[Hashable, _Loaded] = {}
        self._inputs = list(module.graph.find_nodes(op="placeholder"))
        self._facts = list(map(facts_of, self._inputs))
        self._weights = [place for place, x in enumerate(self._facts) if x.is_weight and not x.is_written]
        (results,) = module.graph.find_nodes(op="output")[0].args
        self._needed = [isinstance(x, fx.Node) and facts_of(x).needs_gradient for x in results]  # type: ignore[union-attr]
        self._instead: Callable[..., Any] | None = self._split(()) if cannot_leave(module.graph) else None
        """What runs in its place: smaller pieces with eager calls between them, or the whole graph in PyTorch."""

    def _split(self, eager: Any) -> Callable[..., Any]:
        return split(self.module, eager, partial(Piece, options=self.options)).forward

    def run(self, *args: Any) -> Any:
        if self._instead is None:
            try:
                return self._on_device(args)
            except ExportError as error:
                if not self.options.get("fallback", True):
                    raise
                self._fall_back(error)
        assert self._instead is not None
        return self._instead(*args)

    forward = run

    def _fall_back(self, error: ExportError) -> None:
        refused = refused_nodes(self.module, error)
        self._instead = self._split(refused) if refused else self.module.forward
        lines = [f"  {source.op} at {source}: {why}" for node, why in refused.items() if (source := source_of(node))]
        what = "\n".join(["these calls in PyTorch, and the rest on the device:", *dict.fromkeys(lines)])
        what = what if refused else f"a whole graph in PyTorch. {error}"
        warnings.warn(f'backend="tico" runs {what}', TicoWarning, stacklevel=2)

    def _on_device(self, args: Sequence[Any]) -> Any:
        tensors = [x for place, x in enumerate(args) if isinstance(x, Tensor) and place not in self._weights]
        tracked = [x for x in args if isinstance(x, Tensor) and x.requires_grad] if torch.is_grad_enabled() else []
        if tracked and any(self._needed):
            return _WithoutGradient.apply(partial(self._call, args, tensors), self._needed, *tracked)
        return self._call(args, tensors)

    def _call(self, args: Sequence[Any], tensors: list[Tensor]) -> Any:
        """One export serves all sizes of the dynamic dimensions, unless it cannot. Then each shape gets its own."""
        loaded, sizes = self._loaded_for(args), self._sizes()
        numbers = {place: x for place, x in enumerate(args) if not isinstance(x, Tensor)}
        general = tuple(repr(x) for place, x in numbers.items() if self._facts[place].sizes[0] not in sizes)
        try:
            if sizes and (general not in loaded.sessions or loaded.sessions[general]):
                try:
                    return self._session(loaded, general, args, sizes)(*tensors)
                except (ExportError, InputError):
                    loaded.sessions.setdefault(general, None)
            return self._session(loaded, (repr(numbers), *(x.shape for x in tensors)), args, {})(*tensors)
        except _IsState as state:
            self._weights = [place for place in self._weights if self._inputs[place].name not in state.args]
            return self._call(
                args, [x for at, x in enumerate(args) if isinstance(x, Tensor) and at not in self._weights]
            )

    def _sizes(self) -> dict[str, tuple[int, int]]:
        """For each dynamic size, an input and its axis with that size."""
        tensors = ((place, x) for place, x in enumerate(self._facts) if x.is_tensor and place not in self._weights)
        return {size: (place, axis) for place, x in tensors for axis, size in enumerate(x.sizes) if size}

    def _loaded_for(self, args: Sequence[Any]) -> _Loaded:
        weights = [args[place] for place in self._weights]
        key = tuple(map(id, weights))
        if key not in self.loaded:
            for tensor in weights:
                weakref.finalize(tensor, _forget, weakref.ref(self), key)
        elif self.loaded[key].weights.are(weights):
            return self.loaded[key]
        else:
            self.loaded[key].close()  # first, since the device may have no room for both
        self.loaded[key] = _Loaded(weights)
        return self.loaded[key]

    def _session(
        self, loaded: _Loaded, key: Hashable, args: Sequence[Any], sizes: Mapping[str, tuple[int, int]]
    ) -> Session:
        if (session := loaded.sessions.get(key)) is None:
            model = self._converted(loaded.weights.copies, args, sizes)
            if state := open_model(model).state:
                raise _IsState(*state)
            if len(loaded.sessions) >= _MOST_SESSIONS:
                _close(dict([loaded.sessions.popitem(last=False)]))
            session = loaded.sessions[key] = load(model, **self.options)
        loaded.sessions.move_to_end(key)
        return session

    def _converted(
        self, weights: Sequence[Tensor], args: Sequence[Any], sizes: Mapping[str, tuple[int, int]]
    ) -> CircleModel:
        """Weights become buffers, and Python values constants. A dynamic size is read from a tensor that has it."""
        graph, parts = fx.Graph(), dict[str, Any]()
        places = [place for place, x in enumerate(args) if isinstance(x, Tensor) and place not in self._weights]
        known: dict[fx.Node, Any] = {self._inputs[place]: graph.placeholder(f"input_{place}") for place in places}
        stored = dict(zip(self._weights, weights)) | {at: x for at, x in enumerate(args) if isinstance(x, nn.Module)}
        for place, (node, item) in enumerate(zip(self._inputs, args)):
            if place in stored:
                parts[node.name], known[node] = stored[place], graph.get_attr(node.name)
            elif not isinstance(item, Tensor):
                found = sizes.get(self._facts[place].sizes[0] or "")
                known[node] = graph.call_method("size", (known[self._inputs[found[0]]], found[1])) if found else item
        for node in self.module.graph.nodes:
            if node.op in ("get_attr", "call_module"):
                parts[node.target] = attrgetter(node.target)(self.module)
            if node.op != "placeholder":
                copy_node(graph, node, known)
        auto = torch.export.Dim.AUTO
        shapes = [{axis: auto for axis, size in enumerate(self._facts[place].sizes) if size} for place in places]
        module, examples = fx.GraphModule(parts, graph).eval(), tuple(args[place] for place in places)
        return convert(module, examples, dynamic_shapes=shapes if sizes else None)


class _IsState(Exception):
    """The export has found that the graph changes these weights. They become inputs, so the module gets the change."""
