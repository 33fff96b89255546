"""Static timing of a mapped netlist from the library's tables, with an ideal clock and before layout."""

from collections import Counter, defaultdict

from nomac.rtl.flow.liberty import EDGES, Library, logic
from nomac.rtl.flow.liberty.wires import Wire
from nomac.rtl.flow.synthesis import Gate, Net, Netlist


class Timing:
    """The load, slew and arrival time of each edge of each net. Inputs arrive at time zero."""

    def __init__(self, netlist: Netlist, library: Library) -> None:
        self.netlist, self.library = netlist, library
        self.area = sum(library.cell(gate.kind).area for gate in netlist.gates)
        self.wire_load = library.wire_load(self.area)
        self.load: dict[tuple[Net, str], float] = defaultdict(float)
        self.slew: dict[tuple[Net, str], float] = defaultdict(float)
        self.arrival: dict[tuple[Net, str], float] = defaultdict(float)
        self.delays: dict[tuple[Net, str], list[float]] = defaultdict(list)  # of each arc that drives it
        self.constants: dict[Net, bool] = {"0": False, "1": True}
        self._wires: dict[Net, Wire] = {}
        self._add_loads()
        self._find_constants()
        self._clocks = self._clock_nets()
        for gate in netlist.gates:
            for pin, net in gate.outputs.items():
                if net not in self._clocks and net not in self.constants:
                    self._propagate(gate, pin)

    @property
    def period(self) -> float:
        """The shortest clock period: clock to output, logic, and setup."""
        ends = [self.arrival[net, edge] for nets in self.netlist.ports.values() for net in nets for edge in EDGES]
        for gate in self.netlist.gates:
            if gate.clocked:
                ends += self._setup_ends(gate)
        return max(ends)

    def _setup_ends(self, gate: Gate) -> list[float]:
        """The earliest clock edge that each edge at each of a register's inputs allows."""
        cell, tied = self.library.cell(gate.kind), self._tied_pins(gate)
        return [
            self._arrival_at(gate, pin, edge) + time(slew=self.slew[net, edge])
            for pin, net in gate.inputs.items()
            for setup in cell.pins[pin].setups
            if pin not in tied and logic.given(setup.when, tied) is not False
            for edge, time in setup.times.items()
        ]

    def _arrival_at(self, gate: Gate, pin: str, edge: str) -> float:
        """When an edge reaches an input of the gate, after the wire from its driver."""
        net = gate.inputs[pin]
        if net in self._clocks or net not in self._wires:
            return self.arrival[net, edge]
        capacitance = self.library.cell(gate.kind).pins[pin].capacitance[edge]
        return self.arrival[net, edge] + self._wires[net].delay(capacitance, self.load[net, edge])

    def _add_loads(self) -> None:
        fanouts: Counter[Net] = Counter()
        for gate in self.netlist.gates:
            fanouts.update(gate.inputs.values())
            for pin, net in gate.inputs.items():
                for edge, capacitance in self.library.cell(gate.kind).pins[pin].capacitance.items():
                    self.load[net, edge] += capacitance
        if self.wire_load:
            wires = {fanout: self.wire_load.wire(fanout) for fanout in set(fanouts.values())}
            self._wires = {net: wires[fanout] for net, fanout in fanouts.items()}
            for net, edge in self.load:
                self.load[net, edge] += self._wires[net].capacitance

    def _find_constants(self) -> None:
        """Add the nets that tie cells drive, and those that tied inputs decide."""
        for gate in self.netlist.gates:
            for pin, net in gate.outputs.items():
                function = self.library.cell(gate.kind).pins[pin].function
                if function is not None and isinstance(level := logic.given(function, self._tied_pins(gate)), bool):
                    self.constants[net] = level

    def _tied_pins(self, gate: Gate) -> dict[str, bool]:
        return {pin: self.constants[net] for pin, net in gate.inputs.items() if net in self.constants}

    def _clock_nets(self) -> set[Net]:
        """The clock, and what clock gates and then inverters make of it."""
        clocks = set(self.netlist.ports.get("clk", []))
        for gate in self.netlist.gates:
            if not self.library.cell(gate.kind).is_flip_flop and not clocks.isdisjoint(gate.inputs.values()):
                clocks.update(gate.outputs.values())
        return clocks

    def _propagate(self, gate: Gate, output: str) -> None:
        pin, net, tied = self.library.cell(gate.kind).pins[output], gate.outputs[output], self._tied_pins(gate)
        # No path starts at a tied input, or passes through one that the tied inputs mask.
        idle = set(tied)
        if tied and pin.function is not None:
            idle |= logic.pins(pin.function) - logic.pins(logic.given(pin.function, tied))
        for arc in pin.arcs:
            if arc.source not in gate.inputs or arc.source in idle or logic.given(arc.when, tied) is False:
                continue
            source = gate.inputs[arc.source]
            for edge in arc.delays:
                for cause in arc.causes(edge):
                    point = {"slew": self.slew[source, cause], "load": self.load[net, edge]}
                    delay = arc.delays[edge](**point)
                    self.delays[net, edge].append(delay)
                    arrival = self._arrival_at(gate, arc.source, cause) + delay
                    self.arrival[net, edge] = max(self.arrival[net, edge], arrival)
                    self.slew[net, edge] = max(self.slew[net, edge], arc.slews[edge](**point))
