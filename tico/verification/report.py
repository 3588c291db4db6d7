"""What a verification finds, as data and as text."""

from dataclasses import dataclass, field
from math import isnan

from tico.comparison.compare import Comparison, Tolerance
from tico.ir import Source
from tico.support.terminal import table


@dataclass(frozen=True)
class Layer:
    """An intermediate value that has a counterpart in PyTorch."""

    operator: str
    source: Source
    calls: tuple[str, ...]
    """The ttnn calls that computed it from the layers before it."""
    accumulated: Comparison
    """In an ordinary run."""
    isolated: Comparison
    """With the layers before it given PyTorch's values."""

    @property
    def is_wrong(self) -> bool:
        return not self.accumulated.passed and not self.isolated.passed


@dataclass(frozen=True)
class Kernel:
    """One call on a card or the simulator. The errors are relative L2 distances from its exact result."""

    function: str
    call: str
    """With its operands' types."""
    source: Source
    error: float
    emulator_error: float
    """For the same operands."""
    failure: str = ""
    """How it differs from the emulator; empty if it agrees."""


@dataclass(frozen=True)
class Divergence:
    """The first operator to go wrong, and what is to blame."""

    operator: str
    source: Source
    """With `file`, `line`, `text`, `module` (its path) and `op` (the ATen overload)."""
    calls: tuple[str, ...] = ()
    stage: str = ""
    """capture, decomposition, pass, converter, rewrite, writer, weight, file, lowering, precision or device."""
    culprit: str = ""
    """The name of the pass, rewrite, weight or ATen operator."""
    explanation: str = ""

    def __str__(self) -> str:
        source = self.source
        facts = {
            "module": source.module or ("(the model itself)" if source.file else ""),
            "source": f"{source}: {source.text}" if source.file else "",
            "ttnn": f"\n{'':10}".join(self.calls),
            "cause": self.explanation,
        }
        title = f"First to go wrong: {self.operator}" + f" ({source.op})" * (source.op not in ("", self.operator))
        lines = [title if self.operator else "No single operator goes wrong"]
        return "\n".join(lines + [f"  {label:8}{fact}" for label, fact in facts.items() if fact])


def figure(number: float, digits: str = ".2g") -> str:
    return "-" if isnan(number) else format(number, digits)


OUTPUT_COLUMNS = ("output", "type", "max abs", "max rel", "rel L2", "PCC", "")
LAYER_COLUMNS = ("#", "operator", "module", "source", "accumulated", "isolated", "PCC", "")
KERNEL_COLUMNS = ("#", "call", "module", "source", "kernel", "emulator", "")


def output_row(c: Comparison) -> list[str]:
    errors = map(figure, (c.max_abs_error, c.max_rel_error, c.rel_l2))
    return [c.name, c.type, *errors, figure(c.pcc, ".6f"), "ok" if c.passed else "FAILS"]


def layer_row(place: int, layer: Layer) -> list[str]:
    a, b, source = layer.accumulated, layer.isolated, layer.source
    verdict = "WRONG" if layer.is_wrong else "" if a.passed else "inherits"
    figures = [figure(a.rel_l2), figure(b.rel_l2), figure(a.pcc, ".6f")]
    return [str(place), layer.operator, source.module, str(source), *figures, verdict]


def _kernel_row(place: int, kernel: Kernel) -> list[str]:
    figures = [figure(kernel.error), figure(kernel.emulator_error), "DIFFERS" * bool(kernel.failure)]
    return [str(place), kernel.function, kernel.source.module, str(kernel.source), *figures]


def _kernel_lines(kernels: list[Kernel]) -> list[str]:
    first = next((kernel for kernel in kernels if kernel.failure), None)
    if first is None:
        return [f"All {len(kernels)} calls agree with the emulator on their own operands."] * bool(kernels)
    return [
        f"First kernel to differ from the emulator: {first.function}, at {first.source}",
        f"  {first.call}",
        f"  On its own operands {first.failure}. `tt-export repro` writes a ticket for it.",
    ]


@dataclass
class Report:
    device: str
    outputs: list[Comparison]
    structure: str = ""
    """How the results' structure differs; empty if it does not."""
    precision: str = ""
    """Empty on cpu."""
    tolerance: Tolerance = field(default_factory=Tolerance)
    layers: list[Layer] = field(default_factory=list)
    divergence: Divergence | None = None
    notes: list[str] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    """On a card or the simulator, each call, if the layers were compared."""
    coverage: str = ""
    """What else than the example the file has matched on."""

    @property
    def passed(self) -> bool:
        return not self.structure and all(output.passed for output in self.outputs)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return f"<{self.verdict}>" if self.passed else self.text()

    @property
    def verdict(self) -> str:
        precision = f" at {self.precision}" if self.precision else ""
        return f"{'Matches' if self.passed else 'DOES NOT match'} PyTorch on {self.device}{precision}"

    @property
    def failures(self) -> list[str]:
        return [self.structure] * bool(self.structure) + [f"{c.name}: {c.failure}" for c in self.outputs if c.failure]

    def text(self, layers: bool = False) -> str:
        """With `layers`, also a row for each of them."""
        parts = [self.verdict, table(OUTPUT_COLUMNS, map(output_row, self.outputs))]
        parts += [f"  {failure}" for failure in self.failures]
        if layers and self.layers:
            rows = (layer_row(*numbered) for numbered in enumerate(self.layers))
            parts += ["Relative L2 error of each layer", table(LAYER_COLUMNS, rows)]
        if layers and self.kernels:
            rows = (_kernel_row(*numbered) for numbered in enumerate(self.kernels))
            parts += ["Relative L2 error of each call, on its own operands", table(KERNEL_COLUMNS, rows)]
        parts += [*_kernel_lines(self.kernels), str(self.divergence or ""), self.coverage, *self.notes]
        return "\n".join(part for part in parts if part)
