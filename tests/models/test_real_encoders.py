"""Checks published checkpoints against the libraries that they were made with."""

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from baton import Encoder
from tests.support.requests import EXACT
from tests.support.servers import Server

pytestmark = pytest.mark.slow
TEXTS = [
    "Berlin has about 3.7 million inhabitants.",
    "  Die Hauptstadt ist für ihre Museen bekannt!\n",
    "東京は日本の首都です 🙂",
    "a",
    "New York City is the most populous city of the United States.",
    "The river runs through the old town, and " * 90,
]


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_embeddings_match_sentence_transformers(name):
    expected = SentenceTransformer(name, device="cpu").encode(TEXTS, convert_to_tensor=True)
    for dtype, least in (("auto", 0.99999), ("bfloat16", 0.9995)):
        with Encoder(name, dtype=dtype) as encoder:
            vectors = encoder.embed(TEXTS, truncate=True)
        assert torch.cosine_similarity(vectors, expected).min() > least
        torch.testing.assert_close(vectors.norm(dim=1), expected.norm(dim=1))


def test_ranks_match_sentence_transformers():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    expected = CrossEncoder(name, device="cpu").predict([(query, text) for text in TEXTS])
    with Encoder(name) as encoder:
        scores = encoder.score(query, TEXTS, truncate=True)
    assert scores == pytest.approx(expected.tolist(), abs=1e-3)
    assert torch.tensor(scores).argsort().tolist() == expected.argsort().tolist()


def test_flan_t5_matches_transformers_across_a_split(tmp_path):
    name = "google/flan-t5-small"
    tokenizer, model = (
        kind.from_pretrained(name) for kind in (transformers.AutoTokenizer, transformers.AutoModelForSeq2SeqLM)
    )
    prompts = ["Translate to German: The house is wonderful.", f"Summarize: {TEXTS[0]} {TEXTS[-1][:900]}"]
    with Server.cluster(tmp_path, name) as two:
        for prompt in prompts:
            body = {"prompt": prompt, "max_tokens": 40, "seed": 0, **EXACT}
            ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=40)[0, 1:].tolist()
            (choice,) = two.ready().complete(**body, temperature=0)["choices"]
            assert (choice["token_ids"], choice["text"]) == (ids, tokenizer.decode(ids, skip_special_tokens=True))
        assert two.total("blocks_received")
