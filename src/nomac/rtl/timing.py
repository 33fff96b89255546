"""Static timing of a mapped netlist from the library's tables, with an ideal clock and before layout."""

from collections import Counter, defaultdict

from nomac.rtl.liberty import Group, Library, is_clock_gate
from nomac.rtl.synthesis import Gate, Net, Netlist

EDGES = ("rise", "fall")


class Timing:
    """The load, slew and arrival time of each edge of each net. Inputs arrive at time zero."""

    def __init__(self, netlist: Netlist, library: Library) -> None:
        self.netlist, self.library = netlist, library
        self.load: dict[tuple[Net, str], float] = defaultdict(float)
        self.slew: dict[tuple[Net, str], float] = defaultdict(float)
        self.arrival: dict[tuple[Net, str], float] = defaultdict(float)
        self.delays: dict[tuple[Net, str], list[float]] = defaultdict(list)  # of each arc that drives it
        self._add_loads()
        for gate in netlist.gates:
            cell = library.cells[gate.kind]
            if not is_clock_gate(cell):
                for pin, net in gate.outputs.items():
                    for arc in cell.pins[pin].all("timing"):
                        self._propagate(gate, arc, net)

    @property
    def period(self) -> float:
        """The shortest clock period: clock to output, logic, and setup."""
        ends = [self.arrival[net, edge] for nets in self.netlist.ports.values() for net in nets for edge in EDGES]
        for gate in self.netlist.gates:
            for pin, net in gate.inputs.items() if gate.clocked else ():
                for arc in self.library.cells[gate.kind].pins[pin].all("timing"):
                    for edge in EDGES if arc.get("timing_type") == "setup_rising" else ():
                        if setup := self.library.table(arc, f"{edge}_constraint"):
                            ends.append(self.arrival[net, edge] + setup(slew=self.slew[net, edge], clock=0))
        return max(ends)

    def _add_loads(self) -> None:
        fanouts: Counter[Net] = Counter()
        for gate in self.netlist.gates:
            fanouts.update(gate.inputs.values())
            for pin, net in gate.inputs.items():
                for edge in EDGES:
                    self.load[net, edge] += self.library.capacitance(self.library.cells[gate.kind].pins[pin], edge)
        for net, edge in self.load:
            self.load[net, edge] += self.library.wire_capacitance(fanouts[net])

    def _propagate(self, gate: Gate, arc: Group, net: Net) -> None:
        source = gate.inputs.get(arc.get("related_pin"), "0")
        for edge, opposite in (EDGES, EDGES[::-1]):
            delay, slew = (
                self.library.table(arc, f"cell_{edge}"),
                self.library.table(arc, f"{edge}_transition"),
            )
            if delay is None or slew is None:
                continue
            causes = {"positive_unate": [edge], "negative_unate": [opposite]}.get(arc.get("timing_sense"), EDGES)
            for cause in causes:
                point = {"slew": self.slew[source, cause], "load": self.load[net, edge]}
                self.delays[net, edge].append(delay(**point))
                arrival = self.arrival[source, cause] + self.delays[net, edge][-1]
                self.arrival[net, edge] = max(self.arrival[net, edge], arrival)
                self.slew[net, edge] = max(self.slew[net, edge], slew(**point))
