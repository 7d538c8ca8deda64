"""Forms of a model's own layers that take fewer operators, or less memory.

The model's forward pass stays in charge, and only its smallest parts are replaced. Each is found
by what it computes, and never by an architecture's name. `install` puts in those that training
takes too, and `prepare` those that only sampling does. `torch.compile` is not used, because on a
CPU it adds compile time and makes such small operators no faster.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from torch import Tensor, nn

from grpo_frontier.worker.model.fused_layers import gated, norms, projections, rotary

# An object, the name of one of its attributes, and the function to put there.
Replacement = tuple[Any, str, Callable[..., Any]]


@dataclass(frozen=True)
class Prepared:
    replacements: list[Replacement]
    copied_bytes: int = 0  # if any, it is stale once the weights change

    @contextmanager
    def in_use(self) -> Iterator[None]:
        before = [vars(owner).get(name) for owner, name, _ in self.replacements]
        for owner, name, function in self.replacements:
            setattr(owner, name, function)
        try:
            yield
        finally:
            for (owner, name, _), own in zip(self.replacements, before, strict=True):
                if own is None:  # its class has it
                    delattr(owner, name)
                else:
                    setattr(owner, name, own)


@dataclass(frozen=True)
class FusedLayers:
    """Modules are given by their names."""

    rms_norm: dict[str, norms.Norm] = field(default_factory=dict)
    rotary: tuple[str, ...] = ()  # Python modules
    lora: tuple[str, ...] = ()
    copies: tuple[tuple[str, ...], ...] = ()  # the linear layers, grouped by the input they take
    swiglu: dict[str, gated.SwiGlu] = field(default_factory=dict)

    @staticmethod
    def suggested_by(
        model: nn.Module, run: Callable[[], Tensor], with_copies: bool
    ) -> tuple["FusedLayers", Tensor]:
        """What looks possible and is still to be checked, and what `run` gives without it."""
        with projections.watching_inputs(model) as groups:
            expected = run()
        copies = tuple(map(tuple, groups)) if with_copies else ()
        lora = tuple(projections.adapters(model))
        found = FusedLayers(norms.find(model), rotary.find(model), lora, copies, gated.find(model))
        return found, expected

    @property
    def names(self) -> list[str]:
        return [kind.name for kind in fields(self) if getattr(self, kind.name)]

    def only(self, holds: Callable[["FusedLayers"], bool]) -> "FusedLayers":
        """Without each kind that fails beside those before it."""
        kept: dict[str, Any] = {}
        for name in self.names:
            if holds(FusedLayers(**kept, **{name: getattr(self, name)})):
                kept[name] = getattr(self, name)
        return FusedLayers(**kept)

    def install(self, model: nn.Module) -> None:
        for name, forward in self._for_training(model).items():
            model.get_submodule(name).forward = forward

    def prepare(self, model: nn.Module, copy_budget: int) -> Prepared:
        """For the weights as they are now, of which at most `copy_budget` bytes are copied."""
        copies, copied = projections.joined(model, self.copies, copy_budget)
        return Prepared(self._replacements(model, copies), copied)

    def for_checking(self, model: nn.Module) -> Prepared:
        """With every copy, each of which lasts only for one call."""
        forwards = self._for_training(model) | projections.fleeting(model, self.copies)
        return Prepared(self._replacements(model, forwards))

    def _for_training(self, model: nn.Module) -> projections.Forwards:
        forms: list[tuple[str, Any]] = [*self.rms_norm.items(), *self.swiglu.items()]
        return {name: partial(form.forward, model.get_submodule(name)) for name, form in forms}

    def _replacements(self, model: nn.Module, more: projections.Forwards) -> list[Replacement]:
        forwards = projections.low_rank(model, self.lora) | more
        layers = [(model.get_submodule(name), "forward", x) for name, x in forwards.items()]
        return [*layers, *map(rotary.replacement, self.rotary)]
