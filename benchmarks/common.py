"""What the benchmarks share: their arguments, a file of finished rows, and Markdown tables."""

import argparse
import hashlib
import json
import sys
from fnmatch import fnmatch
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from nomac.network.metrics import main_output

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
GPT2 = "openai-community/gpt2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
VIT = "google/vit-base-patch16-224"
RESNET = "microsoft/resnet-50"
PEERS = Path(__file__).parent / "peers"


def parser(description, data=True):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if data:
        parser.add_argument("data", type=Path, help="the data folder that docs/benchmarks.md describes")
    parser.add_argument("--out", type=Path, default=Path("out/benchmarks"), help="where results are kept")
    parser.add_argument("--only", nargs="*", default=["*"], metavar="GLOB", help="measure only these rows")
    parser.add_argument("--again", action="store_true", help="measure rows that already have a result")
    return parser


class Results:
    """Rows by name. Each is saved as it finishes, so a benchmark resumes where it stopped."""

    def __init__(self, name, arguments):
        arguments.out.mkdir(parents=True, exist_ok=True)
        self.path, self.arguments, self.names = arguments.out / f"{name}.json", arguments, []

    def saved(self):
        return json.loads(self.path.read_text()) if self.path.exists() else {}

    def measure(self, name, function):
        self.names.append(name)
        wanted = any(fnmatch(name, pattern) for pattern in self.arguments.only)
        if wanted and (self.arguments.again or name not in self.saved()):
            row = function()
            print(name, row, file=sys.stderr, flush=True)
            self.path.write_text(json.dumps(self.saved() | {name: row}, indent=1))

    def table(self, prefix, columns):
        """Print the rows under `prefix`. `columns` maps a heading to a format string, or a function of the row."""

        def cell(row, style):
            try:
                return style(row) if callable(style) else style.format(**row)
            except KeyError:
                return ""

        saved = self.saved()
        lines = [[prefix.rstrip("/"), *columns], ["---"] * (1 + len(columns))]
        for name in self.names:
            if name.startswith(prefix) and name in saved:
                lines.append([name.removeprefix(prefix), *(cell(saved[name], style) for style in columns.values())])
        if len(lines) > 2:
            print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n")


class Remembering(torch.nn.Module):
    """A float model that computes each batch once, however many models are compared with it."""

    def __init__(self, model, folder=None):
        """With a `folder`, outputs are kept there for later runs."""
        super().__init__()
        self.model, self.outputs, self.folder = model, {}, folder

    def forward(self, **batch):
        key = hashlib.sha256(batch[self.model.main_input_name].contiguous().numpy()).hexdigest()
        if self.folder and (self.folder / key).exists():
            return load_file(self.folder / key)["output"]
        if key not in self.outputs:
            self.outputs[key] = main_output(self.model(**batch))
            if self.folder:
                self.folder.mkdir(exist_ok=True)
                save_file({"output": self.outputs[key]}, self.folder / key)
        return self.outputs[key]
