"""The rows of the report."""

from dataclasses import dataclass

HEADER = """\
| Measure | reconciler | Baseline | Its figure | Baseline / reconciler |
| --- | --: | --- | --: | --: |"""
_FORMATS = {
    "s": "{:,.2f} s",
    "ms": "{:,.1f} ms",
    "µs": "{:,.1f} µs",
    "MB": "{:,.0f} MB",
    "kB": "{:,.0f} kB",
    "": "{:,g}",
}


@dataclass(frozen=True, slots=True)
class Row:
    measure: str
    ours: float
    unit: str = ""
    baseline: str = ""
    theirs: float = 0

    def __str__(self) -> str:
        show = _FORMATS[self.unit].format
        beside = (show(self.theirs), f"{self.theirs / self.ours:.2f}") if self.baseline else ("", "")
        return f"| {' | '.join((self.measure, show(self.ours), self.baseline, *beside))} |"
