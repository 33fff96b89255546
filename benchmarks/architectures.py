"""Every text, vision and audio architecture of transformers that can be built tiny, through both targets.

python benchmarks/architectures.py

Each must equal its original on ideal hardware, reload to identical outputs, export and, where it can, generate.
"""

import signal
import sys
import tempfile
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import transformers
from common import Results, parser

import nomac

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny_architectures

BUILD_SECONDS = 8  # of CPU time. Some default configurations take minutes to build, even with no weights.


class TooSlow(BaseException):
    pass


def give_up(*arguments):
    raise TooSlow("it takes too long to build")


def measure(model_type):
    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, BUILD_SECONDS)
    try:
        original, batch = tiny_architectures.build(model_type)
    except (Exception, TooSlow) as error:
        return {"outcome": "not built", "why": str(error)[:200]}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    try:
        with tempfile.TemporaryDirectory() as folder:
            share, done = tiny_architectures.check(original, batch, Path(folder))
    except nomac.NomacError as error:
        return {"outcome": "refused", "why": str(error)}
    except AssertionError as error:
        return {"outcome": "wrong", "why": str(error)[:200]}
    except Exception as error:
        return {"outcome": "raw exception", "why": repr(error)[:200]}
    return {"outcome": "right", "share": share, "done": done}


def report(rows):
    print(dict(Counter(row["outcome"] for row in rows.values())))
    right = [row for row in rows.values() if row["outcome"] == "right"]
    print("Nine tenths converted:", sum(row["share"] >= 0.9 for row in right))
    print("Generate:", sum("generates" in row["done"] for row in right))
    print("Export:", sum("exports" in row["done"] for row in right))
    for name, row in rows.items():
        if row["outcome"] == "right" and row["share"] < 0.9:
            print(f"{name}: {row['share']:.0%} converted")
        if row["outcome"] == "right" and "exports" not in row["done"]:
            print(f"{name}: {row['done'][0]}")
        if row["outcome"] not in ("right", "not built"):
            print(f"{name}: {row['outcome']}: {row['why']}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = Results("architectures", parser(__doc__, data=False).parse_args())
    for model_type in tiny_architectures.model_types():
        results.measure(model_type, partial(measure, model_type))
    report(results.saved())
