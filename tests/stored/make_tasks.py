"""Write the stored files with a task: `python -m tests.stored.make_tasks`. It needs sentence-transformers.

The JSON beside each has what sentence-transformers, or the pipeline of transformers, answers for the inputs in
tests/tasks/tiny.py. A file that exists is never written again.
"""

import json
import tempfile
from pathlib import Path

import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.tasks import tiny
from tico_cli import main


def embeddings(folder):
    peer = SentenceTransformer(folder)
    keywords = {"default": {}, "query": {"prompt_name": "query"}, "none": {"prompt": ""}}
    return {name: peer.encode(tiny.TEXTS, **given).tolist() for name, given in keywords.items()}


def scores(folder):
    return CrossEncoder(folder).predict([(tiny.TEXTS[1], text) for text in tiny.TEXTS]).tolist()


def text_labels(folder):
    peer = transformers.pipeline("text-classification", folder, top_k=None, truncation=True, max_length=tiny.MAX_TOKENS)
    return peer([*tiny.TEXTS, {"text": tiny.TEXTS[1], "text_pair": tiny.TEXTS[0]}])


def image_labels(folder):
    return transformers.pipeline("image-classification", folder)(tiny.picture())


FILES = {
    "embed": ("embed", tiny.embedder, embeddings),
    "rerank": ("rerank", tiny.reranker, scores),
    "classify_texts": ("classify", lambda folder: tiny.text_classifier(folder, pad_token_id=1), text_labels),
    "classify_images": ("classify", tiny.image_classifier, image_labels),
}

if __name__ == "__main__":
    for name, (task, make, answers) in FILES.items():
        path = Path(__file__).with_name("v2") / "tasks" / f"{name}.circle"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory() as folder:
                make(Path(folder))
                path.with_suffix(".json").write_text(json.dumps(answers(folder)) + "\n")
                main([folder, "--task", task, "-o", str(path)], standalone_mode=False)
