"""Pretrained models against sentence-transformers and transformers' pipelines, on cpu, the emulator and the mock.

Run it with `pytest --slow -s tests/tasks/test_pretrained.py`, which prints the figures in docs/tasks.md.
"""

import random
from contextlib import closing
from functools import cache

import pytest
import torch
import transformers
from click.testing import CliRunner
from PIL import Image

import tico
from tests.tasks.stored import assert_labels
from tests.zoo import TEXT
from tico_cli import main

pytestmark = [pytest.mark.slow, pytest.mark.hub, pytest.mark.filterwarnings("ignore:.*is cut off")]

MODELS = {
    "minilm": ("embed", "sentence-transformers/all-MiniLM-L6-v2"),
    "mpnet": ("embed", "sentence-transformers/all-mpnet-base-v2"),
    "msmarco": ("rerank", "cross-encoder/ms-marco-MiniLM-L6-v2"),
    "sst2": ("classify", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "resnet50": ("classify", "microsoft/resnet-50"),
    "vit": ("classify", "google/vit-base-patch16-224"),
}
QUERY = "Who writes down the weather?"
TEXTS = [
    "",
    "What a dull, endless film.",
    "I loved every minute, and so did the children!",
    "The weather is recorded daily by the keeper.",
    "Die Fähre fährt um 7 Uhr ⛴ [SEP] 東京",
    TEXT,
    TEXT * 8,
]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @cache
    def export(name):
        (task, repository), path = MODELS[name], str(tmp_path_factory.mktemp(name) / "model.circle")
        result = CliRunner().invoke(main, [f"hf:{repository}", "--task", task, "-o", path])
        assert result.exit_code == 0 and "Warning" not in result.output, result.output
        return path

    return export


def on_cpu_and_emulator(path, *inputs):
    with tico.pipeline(path, "cpu") as cpu, tico.pipeline(path, "emulator", fallback=False) as emulator:
        return cpu(*inputs), emulator(*inputs)


def photographs(folder):
    """The two that come with scikit-learn, which sentence-transformers needs, and the second in grey."""
    china, flower = pytest.importorskip("sklearn.datasets").load_sample_images().filenames
    Image.open(flower).convert("L").save(grey := folder / "grey.jpg")
    return [china, flower, str(grey)]


@pytest.mark.parametrize("name", ["minilm", "mpnet"])
def test_embeddings(exported, name):
    peer = pytest.importorskip("sentence_transformers").SentenceTransformer(MODELS[name][1])
    expected = peer.encode(TEXTS, batch_size=1, convert_to_tensor=True)
    cpu, emulator = on_cpu_and_emulator(exported(name), TEXTS)
    cosines = [float(torch.cosine_similarity(x.double(), expected.double()).min()) for x in (cpu, emulator)]
    print(name, "lowest cosine on cpu and the emulator:", cosines)
    # In TEXT, bfloat16 tips one full stop of mpnet into another state, even with ideal kernels.
    assert cosines[0] >= 0.9999 and cosines[1] >= {"minilm": 0.999, "mpnet": 0.997}[name]
    torch.testing.assert_close(cpu, expected)


def test_scores(exported):
    peer = pytest.importorskip("sentence_transformers").CrossEncoder(MODELS["msmarco"][1])
    expected = peer.predict([(QUERY, text) for text in TEXTS], batch_size=1, convert_to_tensor=True)
    cpu, emulator = on_cpu_and_emulator(exported("msmarco"), QUERY, TEXTS)
    print(
        "msmarco largest error on cpu and the emulator:", [float((x - expected).abs().max()) for x in (cpu, emulator)]
    )
    torch.testing.assert_close(cpu, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(emulator, expected, atol=0.2, rtol=0)
    assert emulator.topk(3).indices.tolist() == expected.topk(3).indices.tolist()


@pytest.mark.parametrize("name", ["sst2", "resnet50", "vit"])
def test_labels(exported, name, tmp_path):
    if name == "sst2":
        inputs, peer = TEXTS, transformers.pipeline("text-classification", MODELS[name][1], top_k=5, truncation=True)
    else:
        inputs, peer = photographs(tmp_path), transformers.pipeline("image-classification", MODELS[name][1])
    expected, (cpu, emulator) = peer(inputs), on_cpu_and_emulator(exported(name), inputs)
    errors = [max(abs(a[0]["score"] - b[0]["score"]) for a, b in zip(x, expected)) for x in (cpu, emulator)]
    print(name, [labels[0] for labels in expected], "largest error of a best score on cpu and the emulator:", errors)
    for on_cpu, on_emulator, theirs in zip(cpu, emulator, expected, strict=True):
        assert_labels(on_cpu, theirs, within=1e-4)
        assert_labels(on_emulator[:1], theirs[:1], within=0.05)


@pytest.mark.ttnn
@pytest.mark.parametrize("name", MODELS)
def test_after_warming_up_the_mock_adds_no_program(exported, name, tmp_path):
    """With fallback=False, any bucket that needs a host operator is an error."""
    from tico.devices.ttnn.chips.mock import open_mock

    chance = random.Random(0)
    inputs = ["sea " * (length % 256 + 1) for length in chance.sample(range(1000), 1000)]
    if name in ("resnet50", "vit"):
        inputs = photographs(tmp_path) * 8
    with closing(open_mock()) as mock:
        mock.clear_programs()
        with tico.pipeline(exported(name), "mock", fallback=False) as run:
            programs = mock.cached_programs()
            while inputs:
                batch, inputs = inputs[: (size := chance.choice([1, 2, 5, 17, 300]))], inputs[size:]
                assert len(run(QUERY, batch) if name == "msmarco" else run(batch)) == len(batch)
            print(name, "programs after warming up and at the end:", programs, mock.cached_programs())
            assert mock.cached_programs() == programs > 0 and run.report()["host_ops"] == []
