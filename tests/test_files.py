"""What writing an output may and may not do to the files that are there."""

import os
import resource
import signal

import pytest
import tiny
from tiny import contents

import nomac
from nomac.report import write_report


@pytest.fixture(scope="module")
def model(folders, text):
    return nomac.calibrate(folders["bert"], tiny.data_for(tiny.build("bert"), 1), method="absmax")


def write(kind, model, checkpoint, path):
    if kind == "report":
        write_report([checkpoint], path, None, None, 1)
    else:
        nomac.export(model, kind, path)


@pytest.mark.parametrize("kind", ["report", "aihwkit", "spice"])
def test_a_file_replaces_only_an_earlier_one_of_its_kind(kind, model, tmp_path):
    source, checkpoint = tiny.save("bert", tmp_path / "source"), tmp_path / "checkpoint"
    nomac.save(model, checkpoint)
    (source / "data.html").write_text("<!doctype html><title>mine</title>")
    (tmp_path / "link").symlink_to(source / "model.safetensors")
    before = contents(source), contents(checkpoint)
    for path in (*source.iterdir(), *checkpoint.iterdir(), tmp_path / "link", checkpoint / "model.safetensors"):
        with pytest.raises(nomac.NomacError, match="Name another file"):
            write(kind, model, checkpoint, path)
    assert (contents(source), contents(checkpoint)) == before

    (output := tmp_path / "output").touch()
    output.chmod(0o640)
    for _ in range(2):
        write(kind, model, checkpoint, output)
    assert output.stat().st_size > 0
    assert output.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_new_files_follow_the_umask_and_a_folder_keeps_its_mode(umask, model, tmp_path):
    (tmp_path / "private").mkdir(0o700)
    usual = os.umask(umask)
    try:
        nomac.save(model, tmp_path / "private")
        nomac.export(model, "registers", tmp_path / "registers")
        nomac.export(model, "aihwkit", tmp_path / "ranges")
    finally:
        os.umask(usual)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.rglob("*") if file.is_file()} == {0o666 & ~umask}
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o700
    assert (tmp_path / "registers").stat().st_mode & 0o777 == 0o777 & ~umask


@pytest.mark.parametrize("kind", ["checkpoint", "transformers", "registers", "aihwkit", "spice"])
def test_a_full_disk_is_named_and_leaves_nothing(kind, model, tmp_path):
    nomac.export(model, "spice", tmp_path / "first")  # Numba writes its cache now.
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(nomac.NomacError, match=r"Cannot write .*out: File too large"):
            nomac.save(model, tmp_path / "out") if kind == "checkpoint" else nomac.export(model, kind, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.name for path in tmp_path.iterdir()] == ["first"]
