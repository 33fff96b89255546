"""What the commands `quantize` and `calibrate` do around their Python functions."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from nomac.cli.options import show, speaks, under_torchrun
from nomac.errors import NomacError


def convert(verb: str, output: Path, as_json: bool, *args: Any, work_dir: Path | None, **options: Any) -> None:
    """Convert through a work folder, save the model and print its summary."""
    import nomac
    from nomac.checkpoint import check_output
    from nomac.fit.journal import journal_of
    from nomac.record import record_of
    from nomac.runtime.device import choose_device
    from nomac.runtime.mapped import keep_heap
    from nomac.runtime.ranks import ALONE, join
    from nomac.summary import describe

    check_output(output)
    own_folder = output.resolve().with_name(f".{output.resolve().name}.partial")
    work_dir = work_dir or own_folder
    if work_dir.resolve().is_relative_to(output.resolve()):
        raise NomacError(f"--work-dir must lie outside {output}, which is replaced at the end.")
    keep_heap()
    try:
        model = getattr(nomac, verb)(*args, **options, work_dir=work_dir, distributed=under_torchrun())
        if speaks():
            nomac.save(model, output)
    except BaseException:
        if speaks() and any(own_folder.glob("*.safetensors")):
            print(f"Finished blocks are kept in {own_folder}, and the same command resumes.", file=sys.stderr)
        raise
    ranks = join(choose_device(options["device"], distributed=True)) if under_torchrun() else ALONE
    ranks.any(False)  # Until the checkpoint is saved, the finished blocks are all there is.
    if ranks.leads_machine and work_dir == own_folder and (journal := journal_of(model)):
        journal.discard()
        with suppress(OSError):
            own_folder.rmdir()
        if speaks() and any(own_folder.glob("*.safetensors")):
            print(f"{own_folder} holds another job's blocks. Delete it unless that job is to resume.", file=sys.stderr)
    record = record_of(model)
    show(record.model_dump(mode="json"), f"{describe(record)}\nSaved to {output}.", as_json)
