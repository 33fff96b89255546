"""The counter that every stage steps with."""

from amaranth.hdl import Module, Mux, Signal, Value


class Counter:
    """A count below `size`, and `last`, which its owner drives: a step from there goes back to 0."""

    def __init__(self, m: Module, name: str, size: int) -> None:
        self.count = Signal(range(max(size, 2)), name=name)
        self.step = Signal(name=f"next_{name}")
        self.last = Signal(name=f"last_{name}")
        with m.If(self.step):
            m.d.sync += self.count.eq(Mux(self.last, 0, self.count + 1))

    @classmethod
    def below(cls, m: Module, name: str, size: int, limit: Value | None = None) -> Counter:
        """One that goes round `limit` values, or all `size`."""
        self = cls(m, name, size)
        m.d.comb += self.last.eq(self.count == (size if limit is None else limit) - 1)
        return self

    @property
    def wraps(self) -> Value:
        return self.step & self.last
