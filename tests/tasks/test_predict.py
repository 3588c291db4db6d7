"""`tt-export predict`, on files as people have them."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image, ImageOps

import tico
from tests.tasks.stored import assert_labels, stored
from tests.tasks.tiny import TEXTS, picture
from tico.runtime.circle_model import open_model
from tico.tasks.media.images import image_of
from tico_cli import main

EMBED, EMBEDDINGS = stored("embed")
IMAGES, IMAGE_LABELS = stored("classify_images")
CPU = ("--device", "cpu")


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turned(orientation, how, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(picture().transpose(how), kind, exif=exif, quality=100, subsampling=0), picture()


def with_a_hole(mode):
    """Under the hole it is black, as most programs save it."""
    image, seen = picture().convert(mode), picture().convert(mode).convert("RGB")
    image.paste(0, (0, 0, 9, 9))
    seen.paste("white", (0, 0, 9, 9))
    return saved(image), seen


def palette_with_a_hole():
    image = picture().quantize(200)
    seen = image.convert("RGB")
    image.paste(255, (0, 0, 9, 9))
    seen.paste("white", (0, 0, 9, 9))
    return saved(image, "GIF", transparency=255), seen


GREY = ImageOps.grayscale(picture())
DEEP = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
PHOTOGRAPHS = {
    "grey": lambda: (saved(GREY), GREY),
    "one bit": lambda: (saved(GREY.convert("1")), GREY.convert("1")),
    "16-bit PNG": lambda: (saved(DEEP), GREY),
    "16-bit TIFF": lambda: (saved(DEEP, "TIFF"), GREY),
    "16-bit PGM": lambda: (saved(DEEP, "PPM"), GREY),
    "8 bits in 32": lambda: (saved(GREY.convert("I"), "TIFF"), GREY),
    "broken EXIF": lambda: (saved(picture(), "JPEG", exif=b"Exif\0\0junk", quality=100, subsampling=0), picture()),
    "float TIFF": lambda: (saved(Image.fromarray(np.asarray(GREY) / np.float32(255)), "TIFF"), GREY),
    "CMYK JPEG": lambda: (saved(picture().convert("CMYK"), "JPEG", quality=100), picture()),
    "CMYK TIFF": lambda: (saved(picture().convert("CMYK"), "TIFF"), picture()),
    "palette": lambda: (saved(picture().quantize()), picture().quantize()),
    "transparent": lambda: with_a_hole("RGBA"),
    "transparent grey": lambda: with_a_hole("LA"),
    "transparent palette": palette_with_a_hole,
    "on its side": lambda: turned(6, Image.Transpose.ROTATE_90, "JPEG"),
    "upside down": lambda: turned(3, Image.Transpose.ROTATE_180, "JPEG"),
    "mirrored": lambda: turned(2, Image.Transpose.FLIP_LEFT_RIGHT, "PNG"),
    "WebP": lambda: (saved(picture(), "WEBP", lossless=True), picture()),
}


@pytest.mark.parametrize("kind", PHOTOGRAPHS)
def test_an_image_is_read_as_a_viewer_shows_it(kind):
    content, seen = PHOTOGRAPHS[kind]()
    np.testing.assert_allclose(np.asarray(image_of(content), int), np.asarray(seen.convert("RGB"), int), atol=4)


def test_an_image_of_three_rows_is_not_taken_for_its_channels():
    with tico.pipeline(IMAGES, "cpu") as run:
        assert_labels(*run([Image.new("RGB", size, (200, 30, 90)) for size in ((9, 3), (20, 20))]))


def test_broken_images_are_named_and_the_others_answered(tt_export):
    files = {
        "good.png": saved(picture()),
        "cut.jpg": saved(picture(), "JPEG")[:-90],
        "empty.png": b"",
        "page.jpg": b"<!doctype html>",
        "program.eps": saved(picture(), "EPS"),
        "strip.png": saved(Image.new("L", (3000, 1))),
        "depths.tiff": saved(Image.new("F", (9, 9), 700.0), "TIFF"),
        "bitmap.jpg": saved(picture(), "BMP"),
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
    result = tt_export("predict", IMAGES, "missing.png", *files, "--json", *CPU, status=2)
    records = json.loads(result.stdout)
    assert [record["input"] for record in records] == ["missing.png", *files]
    for record in records:
        if record["input"] in ("good.png", "bitmap.jpg"):
            assert_labels(record["labels"], IMAGE_LABELS)
        else:
            assert record["input"] in record["error"] and f"Error: {record['error']}" in result.stderr


def test_labels_are_printed_best_first_and_stay_text(tt_export):
    model = open_model(IMAGES)
    model.settings["task"]["labels"] = [f"\x1b[2J\u200d{label}" for label in model.settings["task"]["labels"]]
    tico.CircleModel(model).save("m.circle")
    picture().save("a.png")
    lines = [f"  {one['score']:.4f}  \\x1b[2J\u200d{one['label']}" for one in IMAGE_LABELS[:2]]
    assert tt_export("predict", "m.circle", "a.png", "--top-k", 2, *CPU).stdout.splitlines() == ["a.png", *lines]


def embeddings_in(result):
    return torch.tensor([record["embedding"] for record in json.loads(result.stdout) if "error" not in record])


def test_text_files_give_what_their_text_gives(tt_export):
    words = TEXTS[2].replace(" the ", "\nthe ")
    files = {
        "plain.txt": words.encode(),
        "windows.txt": b"\xef\xbb\xbf" + words.replace("\n", "\r\n").encode() + b"\r\n",
        "latin.txt": "crème".encode("latin-1"),
        "wide.txt": words.encode("utf-16-le"),
        "blank.txt": b"\r\n",
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
    result = tt_export("predict", EMBED, TEXTS[2], *files, "mistyped.txt", "--json", *CPU, status=2)
    torch.testing.assert_close(embeddings_in(result), torch.tensor([EMBEDDINGS["default"][2]] * 3))
    assert all(name in result.stderr for name in ("latin.txt", "wide.txt", "blank.txt", "mistyped.txt", "--text"))


def test_lines_of_standard_input():
    words = ["predict", str(EMBED), "-", "--lines", "--prompt-name", "query", "--json", *CPU]
    result = CliRunner().invoke(main, words, input=("\ufeff" + "\r\n\r\n".join(TEXTS)).encode())
    torch.testing.assert_close(embeddings_in(result), torch.tensor(EMBEDDINGS["query"]))
    assert [record["input"] for record in json.loads(result.stdout)] == ["-:1", "-:3", "-:5", "-:7"]
    assert result.stderr.startswith('Warning: standard input:7 "rain rain') and "cut off" in result.stderr


def test_a_text_may_be_the_name_of_a_file(tt_export):
    Path(TEXTS[0]).write_text(TEXTS[1])
    for flags, place in (((), 1), (("--text",), 0)):
        result = tt_export("predict", EMBED, TEXTS[0], "--json", *flags, *CPU)
        torch.testing.assert_close(embeddings_in(result)[0], torch.tensor(EMBEDDINGS["default"][place]))


def test_documents_are_printed_best_first(tt_export):
    path, scores = stored("rerank")
    lines = tt_export("predict", path, TEXTS[1], *TEXTS[:3], *CPU).stdout.splitlines()
    ranked = sorted(zip(scores, TEXTS[:3]), reverse=True)
    assert lines == [line for score, text in ranked for line in (f'"{text}"', f"  {score:.4f}")]
    assert "query first" in tt_export("predict", path, TEXTS[1], *CPU, status=2).stderr
