import json

import pyarrow
import pyarrow.parquet
import pytest
import tiny
import torch
from PIL import Image

import nomac
from nomac.network import readers
from nomac.network.pretrained import load_pretrained
from nomac.network.readers.images import open_image
from nomac.network.readers.tables import Table, read_table
from nomac.network.readers.text import read_text

ROWS = [('a "good" café, 电影', "1"), ("bad; very", "0"), ("the film", "1")]
TABLE = Table([(text,) for text, _ in ROWS], [label for _, label in ROWS])
CSV = 'text,label\n"a ""good"" café, 电影",1\nbad; very,0\nthe film,1\n'


def write(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def read(path, model, **options):
    return list(
        readers.read(path, model, None, options.pop("seq_len", None), calibrating=False, labelled=True, **options)
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(encoding, newline, tmp_path):
    path = write(tmp_path, "rows.csv", CSV.replace("\n", newline).encode(encoding))
    assert read_text(path) == CSV
    assert read_table(path) == TABLE


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", 'Text;LABEL\n"a ""good"" café, 电影";1\n"bad; very";0\nthe film;1\n'),
        ("rows.CSV", "Reviews, May\n\n" + CSV.replace("0\n", "0\n\n,\n")),
        ("rows.csv", "sep=,\n" + CSV.replace("text,label", " Sentence , label,")),
        ("rows.tsv", 'label\ttext\n1\ta "good" café, 电影\n0\tbad; very\n1\tthe film'),
        ("rows.tsv", CSV.replace(",l", "\tl").replace(",1", "\t1").replace(",0", "\t0")),
        ("rows.jsonl", "\n\n".join(json.dumps({"Text": text, "label": int(label)}) for text, label in ROWS)),
    ],
)
def test_tables_as_people_save_them(name, content, tmp_path):
    assert read_table(write(tmp_path, name, content)) == TABLE


def test_parquet_pairs_and_stray_quotes(tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.table({"text": [t for t, _ in ROWS], "label": [1, 0, 1]}), tmp_path / "a.parquet"
    )
    assert read_table(tmp_path / "a.parquet") == TABLE
    assert read_table(write(tmp_path, "a.csv", "premise,hypothesis\na,b\n")) == Table([("a", "b")], None)
    stray = read_table(write(tmp_path, "a.tsv", 'text\tlabel\n"so good\t1\nbad"\t0\n'))
    assert stray == Table([('"so good',), ('bad"',)], ["1", "0"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "words,label\ngood,1\n", "no text column"),
        ("a.csv", "text,label\ngood, very,1\n", "line 2: 3 fields"),
        ("a.csv", 'text,label\n"good,1\nbad,0\n', "line 3"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "text,label\ngood,maybe\n", "'maybe' names none"),
        ("a.csv", "text,label\ngood,2\n", "'2' names none"),
        ("a.csv", "text,label\ngood,1\nTotal,\n", "none for the text 'Total'"),
        ("a.jsonl", '{"text": "a"}\n{oops\n', "line 2"),
        ("a.parquet", "text", "not a Parquet"),
        ("a.txt", "café crème".encode("cp1252"), "Save it as UTF-8"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0", "not text"),
        ("a.txt", " \n", "empty"),
    ],
)
def test_what_cannot_be_read_is_named(name, content, message, folders, tmp_path):
    with pytest.raises(nomac.NomacError, match=message):
        read(write(tmp_path, name, content), load_pretrained(folders["bert"]))


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(nomac.NomacError, match="over 1 GiB"):
        read_text(tmp_path / "big.txt")


@pytest.mark.parametrize(
    "labels", [("1", "0"), ("1.0", "0.0"), ("1E+00", "0e0"), ("positive", "Negative"), ("POSITIVE", "0")]
)
def test_labels_may_be_numbers_or_names(labels, folders, tmp_path):
    path = write(tmp_path, "a.csv", "text,label\nvery good,{}\nbad,{}\n".format(*labels))
    (batch,) = read(path, load_pretrained(folders["bert"]))
    assert batch.labels.tolist() == [1, 0]
    assert batch.kwargs["attention_mask"].tolist() == [[1, 1], [1, 0]]


def test_text_is_cut_into_evenly_spaced_windows(folders, text):
    model, tokens = (
        load_pretrained(folders["llama"]),
        torch.tensor(tiny.tokenizer()(read_text(text))["input_ids"]),
    )
    (batch,) = readers.read(text, model, 4, 10, calibrating=True, labelled=False)
    count = len(tokens) // 10
    assert batch.kwargs["input_ids"].equal(tokens[: 10 * count].view(-1, 10)[[k * count // 4 for k in range(4)]])
    with pytest.raises(nomac.NomacError, match="only 64 positions"):
        read(text, model, seq_len=65)


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    picture = Image.new("RGB", (16, 32), (200, 40, 40))
    picture.paste((40, 40, 200), (0, 16, 16, 32))
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.rotate(90, expand=True).save(tmp_path / "turned.JPEG", exif=exif, quality=100, subsampling=0)
    picture.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=100)
    for name in ("turned.JPEG", "cmyk.jpg"):
        image = open_image(tmp_path / name)
        assert image.size == (16, 32)
        assert (*image.getpixel((4, 4)), *image.getpixel((4, 28))) == pytest.approx((200, 40, 40, 40, 40, 200), abs=3)
    for mode, colour, seen in (("L", 90, 90), ("RGBA", (0, 0, 0, 0), 255), ("I;16", 90 * 257, 90)):
        Image.new(mode, (4, 4), colour).save(tmp_path / "flat.png")
        assert open_image(tmp_path / "flat.png").getpixel((0, 0)) == (seen,) * 3


def test_image_labels_come_from_names_and_not_from_folder_order(folders, tmp_path):
    model, root = load_pretrained(folders["vit"]), tmp_path / "images"
    (root / "Positive").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(root / "Positive/a.JPEG")
    for junk in (".DS_Store", "Positive/._a.JPEG", "Positive/Thumbs.db"):
        write(root, junk, "junk")
    assert read(root, model)[0].labels.tolist() == [1]

    (root / "Positive").rename(root / "n02")
    with pytest.raises(nomac.NomacError, match="Pass --labels"):
        read(root, model)
    assert read(root, model, labels=write(tmp_path, "names.txt", "n01 cat\nn02 dog, hound\n"))[0].labels.tolist() == [1]
    write(root, "n02/b.png", "not a picture")
    with pytest.raises(nomac.NomacError, match=r"b\.png is not a readable image"):
        read(root, model)


def test_spare_samples_are_not_among_those_for_calibration(folders, text):
    model = load_pretrained(folders["llama"])
    (chosen,), (spare,) = readers.read_calibration(text, model, 4, 32, labelled=False)
    assert (len(chosen), len(spare)) == (4, 16)
    assert not (chosen.kwargs["input_ids"][:, None] == spare.kwargs["input_ids"]).all(-1).any()
    assert readers.read_calibration(text, model, 10_000, 32, labelled=False)[1] == []
