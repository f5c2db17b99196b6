"""Folders of pictures and sound, to rows and tables."""

import csv
import json
import os
from pathlib import Path

import numpy as np
import pytest
from building import Net, dense_net, file_of
from checking import CORPUS, DIGITS, needs_shared
from PIL import ExifTags, Image

import tfl2jax
from tfl2jax import InputError, predict_files
from tfl2jax.media import predicting

NUMBERS = "zéro =1+1 two three four five six seven eight nine".split()
BOX = "xmin", "ymin", "xmax", "ymax"


@pytest.fixture(scope="module")
def digits():
    return tfl2jax.load(DIGITS)


@pytest.fixture
def pixels(tmp_path, monkeypatch):
    """Of the pictures in the folder `in`, by path. One more file there is broken."""
    monkeypatch.chdir(tmp_path)
    names = ["in/-é.png", "in/B.PNG", "in/deep/er/a.bmp", *(f"in/z{n:03}.png" for n in range(70))]
    values = np.random.default_rng(0).integers(0, 256, (len(names), 8, 8), np.uint8)
    os.makedirs("in/deep/er")
    for name, picture in zip(names, values, strict=True):
        Image.fromarray(picture).save(name)
    for name in ("in/broken.jpg", "in/._B.PNG", "in/notes.txt"):
        Path(name).write_text("no picture")
    return dict(zip(names, values, strict=True))


def scores_of(model, pixels):
    codes = model.predict(np.int8(np.stack(list(pixels.values()))[..., None] ^ 128))
    return dict(zip(pixels, model.outputs[0].dequantized(codes), strict=True))


def embedder():
    net = Net()
    x = net.input("float32", (1, 8, 8, 1))
    rows = net.add("MEAN", x, net.constant([2, 3], "int32"), shape=(1, 8), name="rows")
    return file_of(net.returning(rows))


def test_a_classifier_gives_its_best_labels_in_sorted_order(digits, pixels):
    rows, scores = list(predict_files(digits, "in", labels=NUMBERS)), scores_of(digits, pixels)
    assert [row["path"] for row in rows] == sorted([*pixels, "in/broken.jpg"])
    assert list(rows.pop(2)) == ["path", "error"]
    assert rows == [
        {"path": path, "index": x.argmax(), "label": NUMBERS[x.argmax()], "score": x.max()}
        for path, x in sorted(scores.items())
    ]
    rows = predict_files(digits, "in/z*.png", top=3, threshold=0.1)
    best = (-np.sort(-x)[:3] for path, x in scores.items() if "z" in path)
    assert [row["score"] for row in rows] == [x for three in best for x in three if x >= 0.1]


def test_named_files_get_a_row_even_if_missing(digits, pixels):
    rows = list(predict_files(digits, [Path("in/B.PNG"), "gone.png", "in/deep"]))
    assert [row["path"] for row in rows] == ["gone.png", "in/B.PNG", "in/deep/er/a.bmp"]
    assert ["error" in row for row in rows] == [True, False, False]


def test_a_folder_that_links_to_itself_is_read_once(digits, pixels):
    os.symlink("..", "in/deep/up")
    assert len(list(predict_files(digits, "in"))) == len(pixels) + 1


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("in/*.txt", {}, "no file that ends in .jpg"),
        ("in", {"top": 0}, "positive integer"),
        ("in", {"threshold": "high"}, "must be a number"),
        ("in", {"labels": ["name", *NUMBERS]}, "11 labels .* 10 classes.*'name', a heading"),
        ("in", {"sample_rate": 8000}, "takes pictures"),
    ],
)
def test_slips_raise_before_the_first_row(source, arguments, message, digits, pixels):
    with pytest.raises(InputError, match=message):
        predict_files(digits, source, **arguments)
    with pytest.raises(FileNotFoundError):
        predict_files(digits, "out")


def test_files_are_read_only_a_little_ahead(digits, pixels, monkeypatch):
    monkeypatch.setattr(predicting, "_BATCH_SAMPLES", 4)
    monkeypatch.setattr("tfl2jax.media.pictures._MOST_AHEAD", 4)
    rows = predict_files(digits, "in")
    next(rows)
    os.remove("in/z020.png")
    assert [row["path"] for row in rows if "error" in row] == ["in/broken.jpg", "in/z020.png"]


def test_a_csv_opens_in_a_spreadsheet_as_text(command, digits, pixels):
    Path("l.txt").write_text("\n".join([*["=1+1"] * 5, *["@é"] * 5]), "utf-16")
    os.chdir("in")
    printed = command("run", DIGITS, "*", "--labels", "../l.txt", "-o", "../out.CSV", status=1)
    assert "1 of 74 files could not be read" in printed
    assert Path("../out.CSV").read_bytes().startswith(b"\xef\xbb\xbfpath,index,label,score,error")
    with open("../out.CSV", encoding="utf-8-sig", newline="") as file:
        first, *rest = csv.DictReader(file)
    assert first["path"] == "'-é.png"
    assert np.float32(first["score"]) == scores_of(digits, pixels)["in/-é.png"].max()
    assert {row["label"] for row in rest} == {"'=1+1", "'@é", ""}


def test_every_format_holds_an_embedders_vectors(command, pixels):
    Path("m").write_bytes(embedder())
    for name in ("out.csv", "out.jsonl", "out.npz"):
        command("run", "m", "in", "--mean", 0, "--std", 1, "-o", name, status=1)
    expected = np.insert([x.mean(axis=1) for _, x in sorted(pixels.items())], 2, np.nan, axis=0)
    table = np.genfromtxt("out.csv", delimiter=",", skip_header=1, usecols=range(1, 9))
    lines = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    with np.load("out.npz") as archive:
        assert archive["path"].tolist() == [line["path"] for line in lines]
        assert archive["error"].tolist() == [line.get("error", "") for line in lines]
        for actual in (table, archive["rows"], [x.get("rows", [np.nan] * 8) for x in lines]):
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.npz"])
def test_an_interrupted_run_keeps_its_rows(name, command, pixels, monkeypatch):
    def interrupted(*_, **__):
        yield from [{"path": "a", "index": 1, "label": None, "score": 0.5}] * 3
        raise KeyboardInterrupt

    monkeypatch.setattr(predicting.FileRun, "rows", interrupted)
    command("run", DIGITS, "in", "-o", name, status=130)
    kept = np.load(name)["score"].tolist() if "npz" in name else Path(name).read_text()
    assert kept.count(0.5 if "npz" in name else "0.5") == 3


def test_without_an_output_the_rows_are_printed_as_text(command, pixels):
    os.rename("in/deep/er/a.bmp", "in/deep/\x1b[2J.bmp")
    assert command("run", DIGITS, "in/deep").startswith("in/deep/\\x1b[2J.bmp\t")


def test_a_model_that_takes_neither_is_refused(pixels):
    with pytest.raises(InputError, match="pass those to predict"):
        predict_files(file_of(dense_net([[1, 2]], [3])), "in")


@pytest.fixture
def soundfile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return pytest.importorskip("soundfile")


def passing_sound_on(type="float32", length=400, q=None):
    net = Net()
    return file_of(net.returning(net.input(type, (1, length), q, name="sound")))


def tone(rate, seconds):
    return np.sin(np.arange(int(rate * seconds)) * (2 * np.pi * 220 / rate)) / 2


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44_100, 2), (4000, 6)])
def test_sound_is_mixed_resampled_and_cut(rate, channels, soundfile):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    soundfile.write("a.FLAC", np.outer(tone(rate, 10.02), gains), rate)
    rows = list(predict_files(passing_sound_on(), ".", sample_rate=8000))
    assert [row["start"] for row in rows] == [n * 400 / 8000 for n in range(201)]
    heard, played = np.concatenate([row["sound"] for row in rows]), tone(8000, 10.02)
    np.testing.assert_allclose(heard[50:80_100], played[50:80_100], atol=2e-3)
    assert not heard[80_161:].any()


def test_integers_take_a_wav_files_own_values(soundfile):
    values = np.int16([-32768, 32767, 1, 0] * 5)
    soundfile.write("a.wav", values, 8000)
    (row,) = predict_files(passing_sound_on("int16", 20), "a.wav", sample_rate=8000)
    np.testing.assert_array_equal(row["sound"], values, strict=True)


def test_a_free_length_takes_each_file_whole(soundfile):
    for count in (30, 100_000):
        soundfile.write(f"{count}.wav", np.zeros(count), 8000)
    rows = predict_files(passing_sound_on(length=None), ".", sample_rate=8000)
    assert [len(row["sound"]) for row in rows] == [100_000, 30]


def test_unreadable_sound_gets_a_row_and_the_rate_is_never_guessed(soundfile):
    soundfile.write("empty.wav", np.zeros(0), 8000)
    Path("song.m4a").write_bytes(bytes(100))
    empty, song = predict_files(passing_sound_on(), ".", sample_rate=8000)
    assert "no sound" in empty["error"]
    assert "WAV or FLAC" in song["error"]
    with pytest.raises(InputError, match="sample_rate=16000"):
        predict_files(passing_sound_on(), ".")


def test_a_streaming_model_starts_afresh_with_each_file(soundfile):
    net = Net()
    x, before = net.input("float32", (10,)), net.input("float32", (10,), name="before")
    after = net.add("ADD", x, before, shape=(10,), name="after")
    level = net.add("REDUCE_MAX", after, net.constant([0], "int32"), name="level")
    model = tfl2jax.load(file_of(net.returning(level, after)), carry={"after": "before"})
    for name, steps in (("a.wav", 150), ("b.wav", 2)):
        soundfile.write(name, np.full(10 * steps, 0.5), 8000)
    levels = [row["level"] for row in predict_files(model, ".", sample_rate=8000)]
    assert levels == [n / 2 for n in (*range(1, 151), 1, 2)]


@needs_shared
@pytest.mark.exhaustive
def test_a_detectors_boxes_are_in_the_pixels_of_the_upright_picture(tmp_path):
    with Image.open(CORPUS / "inputs" / "cat_224.bmp") as cat:
        scene = Image.new("RGB", (900, 500), "white")
        scene.paste(cat.resize((400, 400)), (480, 60))
    scene.save(tmp_path / "a.png")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    scene.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "b.png", exif=exif)
    detector = CORPUS / "models" / "ssd_mobilenet_v1_coco_uint8_postprocess.tflite"
    plain, turned = predict_files(detector, tmp_path, top=1)
    assert plain["label"] == "cat"
    left, top, right, bottom = (plain[side] for side in BOX)
    assert 480 <= left < 580 < 780 < right <= 880
    assert 60 <= top < 160 < 360 < bottom <= 460
    assert turned | {"path": plain["path"]} == plain


@needs_shared
@pytest.mark.exhaustive
def test_yamnet_hears_speech_in_a_stereo_flac(soundfile):
    soxr = pytest.importorskip("soxr")
    speech, rate = soundfile.read(CORPUS / "inputs" / "speech_16k.wav")
    soundfile.write("a.flac", np.outer(soxr.resample(speech, rate, 44_100), [1, 0.6]), 44_100)
    rows = list(predict_files(CORPUS / "models" / "yamnet_int8_rfft.tflite", "a.flac"))
    assert [(row["start"], row["label"]) for row in rows[:3]] == [
        (n * 15_600 / 16_000, "Speech") for n in range(3)
    ]
