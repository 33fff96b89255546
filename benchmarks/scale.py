"""Large models, interruptions, ranks, and how each command grows with its input. Run it on an idle machine.

python benchmarks/scale.py DATA

Every figure but those of the Python verbs is of a whole command. It writes about 15 GB of random models.
"""

import filecmp
import json
import random
import shutil
import sys
import time
from functools import partial

import torch
from common import NOMAC, RESNET, SMOLLM, Results, duration, finish, parser, process, random_llama, start
from torch import nn

import nomac

TWO_RANKS = (
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
)
SMALL = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "vocab_size": 4096}


def llama(blocks, **shape):
    return random_llama(
        arguments.out / f"llama-{shape.get('hidden_size', '7b')}-{blocks}", num_hidden_layers=blocks, **shape
    )


def converting(verb, model, *flags, to="converted", launcher=NOMAC):
    return (*launcher, verb, model, "-o", arguments.out / to, "--data", arguments.data / "wikitext2/valid.txt", *flags)


def seven_billion(verb, blocks, *flags):
    seconds, megabytes = process(*converting(verb, llama(blocks), *flags))
    return {"seconds": seconds, "megabytes": megabytes}


def killed(trials=4):
    """Each trial kills the command twice, at random moments, and then lets it finish."""
    command, moments = partial(converting, "quantize", SMOLLM, "--samples=8"), random.Random(0)
    whole, same, kept = process(*command(to="unbroken"))[0], 0, []
    for _ in range(trials):
        shutil.rmtree(arguments.out / "resumed", ignore_errors=True)
        for _ in range(2):
            child = start(*command(to="resumed"))
            time.sleep(moments.uniform(0.3, 0.7) * whole)
            child.kill()
            child.wait()
            kept.append(len(list((arguments.out / ".resumed.partial").glob("*.safetensors"))))
        finish(start(*command(to="resumed")))
        names = {file.name for folder in ("unbroken", "resumed") for file in (arguments.out / folder).iterdir()}
        same += len(filecmp.cmpfiles(arguments.out / "unbroken", arguments.out / "resumed", names, False)[0]) == len(
            names
        )
    return {"trials": trials, "same": same, "kept": kept}


def ranks(model, *flags):
    row = {}
    for name, launcher in (("one", NOMAC), ("two", (*TWO_RANKS, "-m", "nomac"))):
        row[name] = process(*converting("quantize", model(), *flags, launcher=launcher), threads=1)[0]
        row[f"kl_{name}"] = json.loads((arguments.out / "converted/nomac.json").read_text())["record"]["totals"]["fit"][
            "kl"
        ]
    return row


def growth(command, small):
    """`command` makes a command line from a size."""
    lines = [command(size) for size in (small, 10 * small)]
    return {"size": small, "runs": [process(*line) for line in lines]}


def converted(verb, blocks):
    folder = arguments.out / f"{verb}-{blocks}"
    if not folder.exists():
        flags = ["--samples=1", *["--method=quantile"] * (verb == "calibrate")]
        process(*converting(verb, llama(blocks, **SMALL), *flags, to=folder.name))
    return folder


def tiled(tiles):
    """Hardware that cuts two small blocks into about so many tiles."""
    side = {75: 512, 750: 112}[tiles]
    (file := arguments.out / f"tiles-{side}.toml").write_text(f"[tile]\nrows = {side}\ncolumns = {side}\n")
    return file


def exporting(verb, form, blocks):
    shutil.rmtree(target := arguments.out / f"export-{form}-{blocks}", ignore_errors=True)
    return (*NOMAC, "export", converted(verb, blocks), "--to", form, "-o", target)


def growing_commands():
    def small(verb, blocks, *flags):
        return converting(verb, llama(blocks, **SMALL), *flags)

    def images(verb, count, *flags):
        return (*converting(verb, RESNET, *flags), "--samples", count, "--data", arguments.data / "imagenet_calib")

    def evaluating(verb, windows):
        return (
            *NOMAC,
            "eval",
            converted(verb, 2),
            "--samples",
            windows,
            "--data",
            arguments.data / "wikitext2/test.txt",
        )

    def generating(verb, tokens):
        return (*NOMAC, "generate", converted(verb, 2), "a", "--max-tokens", tokens, "--temperature=1")

    def reporting(verb, blocks):
        return (*NOMAC, "report", converted(verb, blocks), "-o", arguments.out / "report.html", "--samples=2")

    tuning = ("--samples=4", "--steps=10")
    return {
        "quantize, windows": (lambda n: small("quantize", 2, "--samples", n), 32),
        "quantize, blocks": (lambda n: small("quantize", n), 2),
        "quantize, images": (partial(images, "quantize"), 12),
        "calibrate, windows": (lambda n: small("calibrate", 2, "--steps=10", "--samples", n), 32),
        "calibrate, blocks": (lambda n: small("calibrate", n, *tuning), 2),
        "calibrate, tiles": (lambda n: small("calibrate", 2, *tuning, "--hardware", tiled(n)), 75),
        "calibrate, images": (lambda n: images("calibrate", n, "--method=quantile"), 12),
        "eval of shift, windows": (partial(evaluating, "quantize"), 16),
        "eval of analog, windows": (partial(evaluating, "calibrate"), 4),
        "generate from shift, tokens": (partial(generating, "quantize"), 100),
        "generate from analog, tokens": (partial(generating, "calibrate"), 100),
        "report on shift, blocks": (partial(reporting, "quantize"), 2),
        "report on analog, blocks": (partial(reporting, "calibrate"), 2),
        "export to transformers, blocks": (partial(exporting, "quantize", "transformers"), 2),
        "export to registers, blocks": (partial(exporting, "calibrate", "registers"), 2),
        "rtl, lanes": (lambda n: (*NOMAC, "rtl", "-o", arguments.out / "rtl", "--lanes", n), 32),
    }


def verbs(layers):
    """Each Python verb's seconds on a plain network 576 wide, and 4096 vectors."""
    torch.manual_seed(0)
    original = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(576, 576), nn.LayerNorm(576))))
    data, unseen = (torch.randn(4096, 576).split(512) for _ in range(2))
    folder, row = arguments.out / "verbs", {}
    shutil.rmtree(folder, ignore_errors=True)

    def timed(name, function, *args, **options):
        began = time.perf_counter()
        result = function(*args, **options)
        row[name] = time.perf_counter() - began
        return result

    shift = timed("quantize", nomac.quantize, original, data)
    analog = timed("calibrate", nomac.calibrate, original, data, steps=10)
    for target, model in (("shift", shift), ("analog", analog)):
        timed(f"evaluate, {target}", nomac.evaluate, model, unseen, original)
        timed(f"save, {target}", nomac.save, model, folder / target)
        timed(f"load, {target}", nomac.load, folder / target, original)
    timed("configure, and the next call", lambda: nomac.configure(analog, age="1y")(unseen[0]))
    timed("export to registers", nomac.export, analog, "registers", folder / "registers")
    return row


def growing_verbs():
    _, small, large = map(verbs, (2, 2, 20))  # The first run pays for the imports.
    return {name: (small[name], large[name]) for name in small}


def both(row, index, style):
    return " and ".join(style(run[index]) for run in row["runs"])


if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    results = Results("scale", arguments)
    for blocks in (2, 4):
        results.measure(f"7B's shape/quantize, {blocks} blocks", partial(seven_billion, "quantize", blocks))
    for label, flag, sizes in (("quantile", "--method=quantile", (2, 4, 8)), ("tune, 1 step", "--steps=1", (2, 4))):
        for blocks in sizes:
            job = partial(seven_billion, "calibrate", blocks, "--samples=2", "--seq-len=256", flag)
            results.measure(f"7B's shape/{label}, {blocks} blocks", job)
    results.measure("Killed/SmolLM2-135M", killed)
    for blocks in (4, 8):
        results.measure(f"Ranks/7B's shape, {blocks} blocks", partial(ranks, partial(llama, blocks)))
    results.measure("Ranks/SmolLM2-135M, 128 windows", partial(ranks, lambda: SMOLLM, "--samples=128"))
    for name, (command, size) in growing_commands().items():
        results.measure(f"Growth/{name}", partial(growth, command, size))
    results.measure("Python/2 and 20 layers", growing_verbs)

    results.table("7B's shape/", {"Seconds": "{seconds:.0f}", "Peak MB": "{megabytes:.0f}"})
    results.table("Killed/", {"Trials": "{trials}", "Identical": "{same}", "Blocks kept at each kill": "{kept}"})
    speedup = {"Gain": lambda row: f"{row['one'] / row['two']:.2f}", "KL": "{kl_one:.4f} and {kl_two:.4f}"}
    results.table("Ranks/", {"One thread, s": "{one:.0f}", "Two ranks, s": "{two:.0f}"} | speedup)
    columns = {"Sizes": lambda row: f"{row['size']} and {10 * row['size']}"}
    columns["Time"] = partial(both, index=0, style=duration)
    results.table("Growth/", columns | {"Peak MB": partial(both, index=1, style="{:.0f}".format)})
    if times := results.saved().get("Python/2 and 20 layers"):
        print("| Python | 2 layers | 20 layers |\n| --- | --- | --- |")
        print(
            "\n".join(f"| {name} | {duration(small)} | {duration(large)} |" for name, (small, large) in times.items())
        )
