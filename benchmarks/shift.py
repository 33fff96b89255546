"""The shift target's accuracy beside GPTQ's: tables, and a plot of KL against stored bits.

python benchmarks/shift.py DATA --gptq-python PYTHON
"""

import copy
import json
import subprocess
from functools import cache, partial
from pathlib import Path

import torch
from common import GPT2, PEERS, SMOLLM, VIT, Remembering, Results, parser
from peers.rotated_gptq import rounded_weights
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import nomac
from nomac.data import readers
from nomac.model.pretrained import load_pretrained

MAIN = {
    "geo, no data": {"method": "geo", "samples": 0},
    "geo": {"method": "geo", "act_bits": 16},
    "ref": {"method": "ref", "act_bits": 16},
    "joint": {},
    "joint, 2 bits": {"bits": 2},
    "joint, 4 bits": {"bits": 4},
    "joint, 4 bits, powers of two": {"bits": 4, "lattice": "pot"},
    "joint, one basis": {"bases": 1},
    "joint, no Hadamard": {"hadamard": False},
    "joint, no data": {"samples": 0},
    "joint, self-sampled text": {"data": None},
    "joint, A4": {"act_bits": 4},
    "joint, target 3.67 bits": {"target_bits": 3.67},
    "joint, refined": {"refine": True},
}
OTHERS = {"ref": {"method": "ref"}, "joint": {}}
VISION = {
    "W3/A4": {"act_bits": 4},
    "W3/A4, static": {"act_bits": 4, "act_scale": "static"},
    "W3/A6": {"act_bits": 6},
    "W4/A4": {"bits": 4, "act_bits": 4},
}
KEPT = ("geo", "ref", "joint")  # saved for zeroshot.py


@cache
def original(name):
    return load_pretrained(name, dtype=torch.float32)


@cache
def reference(name):
    return Remembering(original(name), arguments.out / "float-vit" if name == VIT else None)


@cache
def windows(name, path, samples):
    return list(readers.read(path, original(name), samples, 512, calibrating=False, labelled=False))


def score(name, model, unlike):
    """On WikiText's test set, and with `unlike` on everyday how-to text too."""
    row = nomac.evaluate(model, windows(name, arguments.data / "wikitext2/test.txt", 16), reference(name))
    if unlike:
        lines = map(json.loads, (arguments.data / "zeroshot/piqa.jsonl").read_text().splitlines())
        (path := arguments.out / "how-to.txt").write_text("\n".join(f"{x['goal']} {x['sol1']}" for x in lines))
        row["unlike_kl"] = nomac.evaluate(model, windows(name, path, 8), reference(name))["kl"]
    return row


def language(name, label, options):
    options = {"data": windows(name, arguments.data / "wikitext2/valid.txt", 32)} | options
    # By name, so in the type that it was published in, as the command does. It is then measured in fp32.
    model = nomac.quantize(name, **options)
    if name == SMOLLM and label in KEPT:
        nomac.save(model, arguments.out / label)
    return score(name, model.float(), label in OTHERS) | {"bits": model.nomac.totals["bits"]}


def with_weights(weights, bits):
    model = copy.deepcopy(original(SMOLLM))
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    return score(SMOLLM, model, True) | {"bits": bits}


def gptq(bits):
    batches = windows(SMOLLM, arguments.data / "wikitext2/valid.txt", 32)
    tokens, out = arguments.out / "tokens.safetensors", arguments.out / f"gptq{bits}.safetensors"
    save_file({"input_ids": torch.cat([batch.kwargs["input_ids"] for batch in batches])}, tokens)
    command = [arguments.gptq_python, PEERS / "gptq.py", SMOLLM, tokens, str(bits), "float32", out]
    subprocess.run(command, check=True, capture_output=True)
    return with_weights(load_file(out), float(safe_open(out, "pt").metadata()["bits"]))


def rotated_gptq(bits):
    batches = windows(SMOLLM, arguments.data / "wikitext2/valid.txt", 32)
    return with_weights(*rounded_weights(load_pretrained(SMOLLM), batches, bits))


def vision(options):
    model = nomac.quantize(original(VIT), arguments.data / "imagenet_calib", **options)
    labels = arguments.data / "imagenet_labels.txt"
    return nomac.evaluate(model, arguments.data / "imagenet", reference(VIT), labels=labels)


def curve(rows, peer, bits):
    """The peer's KL at any size, on the straight line through its two points on a log scale."""
    low, high = (rows[f"SmolLM2-135M/{peer}, {width} bits"] for width in (3, 4))
    return low["kl"] * (high["kl"] / low["kl"]) ** ((bits - low["bits"]) / (high["bits"] - low["bits"]))


def plot(rows, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7, 4.4), layout="constrained")
    for label, names, style in (
        ("llm-compressor GPTQ", ["GPTQ, 3 bits", "GPTQ, 4 bits"], "s--k"),
        (
            "GPTQ with our preconditioner",
            ["preconditioned GPTQ, 3 bits", "preconditioned GPTQ, 4 bits"],
            "s:C7",
        ),
        ("geo", ["geo"], "vC3"),
        ("ref", ["ref"], "^C1"),
        ("joint", ["joint, 2 bits", "joint", "joint, 4 bits"], "o-C0"),
        ("joint, one basis", ["joint, one basis"], "DC9"),
        ("joint, refined", ["joint, refined"], "*C2"),
    ):
        if points := [rows[key] for name in names if (key := f"SmolLM2-135M/{name}") in rows]:
            axes.semilogy([point["bits"] for point in points], [point["kl"] for point in points], style, label=label)
    axes.set(
        xlabel="stored bits a weight",
        ylabel="KL from the float model (nats)",
        title="SmolLM2-135M, WikiText-2",
    )
    axes.grid(alpha=0.3, which="both")
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    command_line = parser(__doc__)
    command_line.add_argument("--gptq-python", type=Path, help="a Python that has llm-compressor")
    arguments = command_line.parse_args()
    results = Results("shift", arguments)
    for bits in (3, 4):
        if arguments.gptq_python:
            results.measure(f"SmolLM2-135M/GPTQ, {bits} bits", partial(gptq, bits))
        results.measure(f"SmolLM2-135M/preconditioned GPTQ, {bits} bits", partial(rotated_gptq, bits))
    for label, options in MAIN.items():
        results.measure(f"SmolLM2-135M/{label}", partial(language, SMOLLM, label, options))
    for name in (GPT2, "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-360M"):
        reference.cache_clear()
        extra = {"joint, refined": {"refine": True}, "joint, target 3.7 bits": {"target_bits": 3.7}}
        for label, options in (OTHERS | extra if name == GPT2 else OTHERS).items():
            results.measure(f"Other models/{name.split('/')[1]}, {label}", partial(language, name, label, options))
    for label, options in VISION.items():
        results.measure(f"ViT-B/{label}", partial(vision, options))

    rows = results.saved()
    columns = {"Bits": "{bits:.2f}", "Perplexity": "{perplexity:.2f}", "KL": "{kl:.3f}"}
    unlike = {"KL, how-to text": "{unlike_kl:.3f}"}
    lead = {"GPTQ's KL at these bits, over this": lambda row: f"{curve(rows, 'GPTQ', row['bits']) / row['kl']:.1f}"}
    results.table("SmolLM2-135M/", columns | lead | unlike)
    results.table("Other models/", columns | {"Float perplexity": "{float_perplexity:.2f}"} | unlike)
    results.table("ViT-B/", {"Top-1": "{accuracy:.1%}", "Float top-1": "{float_accuracy:.1%}", "KL": "{kl:.3f}"})
    plot(rows, arguments.out / "shift.png")
