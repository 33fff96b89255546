"""Kirchhoff's equations for one array of linear devices with resistive wires.

Word line i is driven from the side of column 0, through the driver's resistance and one wire segment. Bit line
j is held at 0 V on the side of row 0, through one segment and the sense resistance. The far ends are open.

Any rectangle of cells is known to the rest only by the admittance between the wires that cross its edges.
Joining two rectangles and eliminating their shared edge gives the same for their union. Doubling from single
cells is nested dissection: exact, O(n^3) for n x n cells, and all dense batched algebra.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nomac.analog.hardware.config import Wires

# A wire of no resistance would have no admittance. This one changes the currents by about 1e-5.
_LEAST_OHMS = 1e-5


def effective_conductances(conductances: Tensor, wires: Wires) -> Tensor:
    """The current out of each bit line for a volt on each word line. Both are [columns, rows], in microsiemens."""
    columns, rows = conductances.shape
    high, wide = (1 << (count - 1).bit_length() for count in (rows, columns))
    # Empty cells at the open ends carry no current.
    network = _cells(F.pad(conductances.T.double(), (0, wide - columns, 0, high - rows)), wires)
    height = width = 1
    turned = False
    while network.shape[:2] != (1, 1) or turned:
        network, width = _join_and_turn(network, height, width)
        height, width, turned = width, height, not turned

    left, right, top, bottom = torch.arange(2 * (high + wide)).split([high, high, wide, wide])
    ends, loose = (
        torch.cat([left[:rows], top[:columns]]),
        torch.cat([left[rows:], right, top[columns:], bottom]),
    )
    full = network[0, 0]
    # A padding wire touches nothing, so ground its start to keep the system regular.
    spare = torch.cat([left[rows:], top[columns:]])
    full[spare, spare] += 1e6
    ports = _eliminate(full[ends[:, None], ends], full[loose[:, None], ends], full[loose[:, None], loose])
    if wires.driver or wires.sense:
        series = torch.tensor([wires.driver] * rows + [wires.sense] * columns, dtype=torch.float64) * 1e-6
        ports = torch.linalg.solve(torch.eye(len(ends)) + ports * series, ports[:, :rows])
    return -ports[rows:, :rows].to(conductances.dtype)


def _cells(conductances: Tensor, wires: Wires) -> Tensor:
    """Each cell's admittance between its left, right, top and bottom wires, as [rows, columns, 4, 4]."""
    network = torch.zeros(*conductances.shape, 4, 4, dtype=torch.float64)
    word, bit = (1e6 / max(ohms, _LEAST_OHMS) for ohms in (wires.word_line, wires.bit_line))
    for a, b, conductance in ((0, 1, word), (2, 3, bit), (1, 3, conductances)):
        for i, j, sign in ((a, a, 1), (b, b, 1), (a, b, -1), (b, a, -1)):
            network[..., i, j] += sign * conductance
    return network


def _join_and_turn(network: Tensor, height: int, width: int) -> tuple[Tensor, int]:
    """Join side-by-side rectangles in pairs, then mirror the grid on its diagonal. Returns the joined width.

    Ports are ordered left, right, top, bottom, so mirroring makes the next join a vertical one.
    """
    if network.shape[1] == 1:
        return network.roll((2 * width, 2 * width), (2, 3)).transpose(0, 1), width

    def runs(*sizes: int) -> list[slice]:
        return [slice(sum(sizes[:k]), sum(sizes[: k + 1])) for k in range(len(sizes))]

    left, right, top, bottom = runs(height, height, width, width)
    top_a, top_b, bottom_a, bottom_b, far_left, far_right = runs(*[width] * 4, height, height)
    a, b = network[:, 0::2], network[:, 1::2]
    size = 4 * width + 2 * height
    outer, coupling = a.new_zeros(*a.shape[:2], size, size), a.new_empty(*a.shape[:2], height, size)
    for part, shared, moves in (
        (a, right, ((top, top_a), (bottom, bottom_a), (left, far_left))),
        (b, left, ((top, top_b), (bottom, bottom_b), (right, far_right))),
    ):
        for source, target in moves:
            coupling[..., target] = part[..., shared, source]
            for other_source, other_target in moves:
                outer[..., target, other_target] = part[..., source, other_source]
    return _eliminate(outer, coupling, a[..., right, right] + b[..., left, left]).transpose(0, 1), 2 * width


def _eliminate(outer: Tensor, coupling: Tensor, inner: Tensor) -> Tensor:
    """The Schur complement, in place of `outer`."""
    if inner.shape[-1] == 1:
        return outer.addcmul_(coupling.mT, coupling / inner, value=-1)
    half = torch.linalg.solve_triangular(torch.linalg.cholesky(inner), coupling, upper=False)
    half = half.reshape(-1, *coupling.shape[-2:])
    outer.view(-1, *outer.shape[-2:]).baddbmm_(half.mT, half, alpha=-1)
    return outer
