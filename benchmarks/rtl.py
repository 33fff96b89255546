"""Each core's delay, area and energy beside the KL that its format reaches: tables and a plot.

python benchmarks/rtl.py DATA

KL comes from the results of shift.py, in the same --out folder. OpenSTA checks delay and energy, as
rtl_opensta.py describes: for every core on sky130, and for three on ASAP7 and on IHP SG13G2.
"""

from dataclasses import asdict, replace
from functools import cache, partial

import rtl_opensta
from common import SMOLLM, Results, parser

import nomac
from nomac.cli.rtl import real_layer
from nomac.rtl.design.config import Design
from nomac.rtl.design.core import Core
from nomac.rtl.design.engine import Decoder
from nomac.rtl.design.weights import IntegerWeights, ShiftWeights
from nomac.rtl.flow.compare import MULTIPLIERS
from nomac.rtl.flow.cost import best_mapping, mapped_cost
from nomac.rtl.flow.energy import cycle_energy
from nomac.rtl.flow.liberty import Library
from nomac.rtl.flow.liberty.files import find_files
from nomac.rtl.flow.switching import Workload, simulate
from nomac.shift.format import Format

LAYER = "model.layers.15.mlp.up_proj"
# Each core, the options that quantize the layer for it, and its row among shift.py's results.
SHIFTS = {
    ShiftWeights(Format("pot3", 1)): ({"bases": 1}, "joint, one basis"),
    ShiftWeights(Format("wide2")): ({"bits": 2}, "joint, 2 bits"),
    ShiftWeights(Format("pot3")): ({}, "joint"),
    ShiftWeights(Format("pot3"), grouped=True): ({"method": "ref"}, "ref"),
    ShiftWeights(Format("sum4")): ({"bits": 4}, "joint, 4 bits"),
}
ARRAY, RADIX_4 = IntegerWeights(4, radix=2), IntegerWeights(4)
SKY130 = "sky130hd_tt.lib.gz"
OTHER_LIBRARIES = {"ASAP7": "asap7", "IHP": "sg13g2_stdcell_typ_1p20V_25C.lib.gz"}
CORES_ON_OTHERS = (ShiftWeights(Format("pot3", 1)), ShiftWeights(Format("pot3")), RADIX_4)
AGAINST_OPENSTA = {
    "Area, um2": "{area:,.0f}",
    "Delay, ns": "{delay_ns:.3f}",
    "OpenSTA's": "{opensta_ns:.3f}",
    "Delay's gap": lambda row: f"{row['delay_ns'] / row['opensta_ns'] - 1:+.1%}",
    "fJ/op": "{femtojoules_per_op:,.1f}",
    "By OpenSTA's tables": "{opensta_femtojoules:,.1f}",
    "Energy's gap": lambda row: f"{row['femtojoules_per_op'] / row['opensta_femtojoules'] - 1:+.2%}",
}


@cache
def activity(**options):
    text = arguments.data / "wikitext2"
    model = nomac.quantize(SMOLLM, text / "valid.txt", include=LAYER, samples=4, **options)
    return real_layer(model, LAYER, text / "test.txt")[2]


@cache
def library_at(path):
    return Library(arguments.data / "liberty" / path)


def measure(weights, path=SKY130):
    design = Design(weights, tokens=1)
    # The multipliers round the most exact of our layers to their own codes.
    matrix, x = activity(**SHIFTS[weights][0]) if weights in SHIFTS else activity(bits=4)
    timing = best_mapping(Core(design.core), library_at(path))
    switching = simulate(timing, design.core, Workload.sample(weights.image(matrix).terms, x, design.lanes))
    cost = mapped_cost(timing, design.core, switching)
    files = find_files([arguments.data / "liberty" / path])
    period, energy = rtl_opensta.check(files, timing.netlist, switching, cost.wire_load)
    return asdict(cost) | {
        "name": weights.name,
        "product": cost.area * cost.delay_ns,
        "picojoules": asdict(cycle_energy(timing, switching)),
        "opensta_ns": period,
        "opensta_picojoules": energy,
        "opensta_femtojoules": 1e3 * sum(energy.values()) / (2 * design.lanes),
    }


def measure_with_decoder(weights):
    decoder = best_mapping(Decoder(Design(weights, tokens=1)), library_at(SKY130))
    return measure(weights) | {"decoder_area": decoder.area}


def divergences(weights):
    """The KL of each method whose weights the core runs, by method."""
    if weights in SHIFTS:
        rows = {"nomac": SHIFTS[weights][1]}
    else:
        rows = {peer: f"{peer}, {weights.bits} bits" for peer in ("GPTQ", "preconditioned GPTQ")}
    quality = Results("shift", arguments).saved()
    return {by: quality[key]["kl"] for by, row in rows.items() if (key := f"SmolLM2-135M/{row}") in quality}


def plot(rows, path):
    import matplotlib.pyplot as plt

    panels = {"delay_ns": "critical path, ns", "area": "area, um2", "femtojoules_per_op": "fJ an operation"}
    figure, panes = plt.subplots(1, 3, figsize=(11, 4.6), sharey=True, layout="constrained")
    shown = [weights for weights in (*SHIFTS, *MULTIPLIERS) if divergences(weights)]
    for axes, (key, label) in zip(panes, panels.items(), strict=True):
        for k, weights in enumerate(shown):
            kl = list(divergences(weights).values())
            style = f"o-C{k}" if weights in SHIFTS else f"s:C{k % 10}"
            axes.semilogy([rows[f"Core/{weights.name}"][key]] * len(kl), kl, style, label=weights.name)
        axes.set(xlabel=label, xlim=(0, 1.1 * axes.get_xlim()[1]))
        axes.locator_params("x", nbins=5)
        axes.grid(alpha=0.3, which="both")
    panes[0].set_ylabel("KL on SmolLM2-135M (nats)")
    figure.legend(
        *panes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=4,
        fontsize=8,
        title="Circles shift and add. Squares multiply: GPTQ above, and with our preconditioner below.",
    )
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    results = Results("rtl", arguments)
    for weights in (*SHIFTS, *MULTIPLIERS):
        results.measure(f"Core/{weights.name}", partial(measure_with_decoder, weights))
    for name, path in OTHER_LIBRARIES.items():
        for weights in CORES_ON_OTHERS:
            results.measure(f"{name}/{weights.name}", partial(measure, weights, path))
    for name in ("Core", *OTHER_LIBRARIES):
        results.table(f"{name}/", AGAINST_OPENSTA)

    rows = results.saved()
    if all(name in rows for name in results.names):
        kl = {weights.name: divergences(weights) for weights in (*SHIFTS, *MULTIPLIERS)}
        columns = {
            "Delay, ns": "{delay_ns:.2f}",
            "Area, um2": "{area:,.0f}",
            "fJ/op": "{femtojoules_per_op:,.0f}",
            "TOPS/W": "{tops_per_watt:.2f}",
            "Decoder, um2": "{decoder_area:,.0f}",
            "KL": lambda row: " / ".join(f"{value:.3f}" for value in kl[row["name"]].values()),
        }
        results.table("Core/", columns)
        results.table(
            "Core/",
            {
                f"Area x delay over {base.name}": lambda row, base=base: (
                    f"{row['product'] / rows[f'Core/{base.name}']['product']:.2f}"
                )
                for base in (ARRAY, RADIX_4, replace(ARRAY, bits=8), replace(RADIX_4, bits=8))
            },
        )
        plot(rows, arguments.out / "rtl.png")
