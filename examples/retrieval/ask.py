"""Answers a question from a few notes: embed, rerank, then chat, all on one server.

polyrail serve --config examples/retrieval/serve.yaml
python examples/retrieval/ask.py [QUESTION]
"""

import argparse
import json
import os
from typing import Any
from urllib.request import Request, urlopen

import numpy as np

NOTES = [
    "The library opens at nine on weekdays and at ten on Saturdays.",
    "Books can be borrowed for three weeks, and renewed twice.",
    "The swimming pool is closed for repairs until the first of May.",
    "The last train to the coast leaves at half past ten at night.",
    "Garden waste is collected every second Tuesday.",
    "The market is held in the square on Friday mornings.",
]

parser = argparse.ArgumentParser()
parser.add_argument("question", nargs="?", default="How long may I keep a book?")
parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
arguments = parser.parse_args()
question, key = arguments.question, os.environ.get("POLYRAIL_API_KEY", "none")


def post(path: str, **body: object) -> Any:
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    with urlopen(Request(arguments.url + path, json.dumps(body).encode(), headers)) as response:
        return json.load(response)


# Embeddings find candidates cheaply. They have unit length, so a dot product is the cosine.
embedded = post("/embeddings", model="embedder", input=[question, *NOTES])["data"]
vectors = np.array([one["embedding"] for one in embedded])
candidates = [NOTES[index] for index in np.argsort(-vectors[1:] @ vectors[0])[:4]]

# The reranker reads the question together with each candidate, which is slower and better.
ranked = post("/rerank", model="reranker", query=question, documents=candidates, top_n=2)
sources = "\n".join(f"- {candidates[one['index']]}" for one in ranked["results"])

prompt = f"Notes:\n{sources}\n\nAnswer from the notes, in one sentence. {question}"
messages = [{"role": "user", "content": prompt}]
answer = post("/chat/completions", model="chat", messages=messages, temperature=0, max_tokens=60)

print(answer["choices"][0]["message"]["content"])
print(f"\nSources:\n{sources}")
