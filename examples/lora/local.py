"""A site's loader, and its only code: it turns the site's sentences into tokens."""

import csv
from pathlib import Path

import torch
from torch.utils.data import StackDataset
from transformers import AutoTokenizer

BASE = "distilbert/distilbert-base-uncased"
MOST_TOKENS = 128


def as_batch(texts, labels):
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    keys = {"padding": True, "truncation": True, "max_length": MOST_TOKENS, "return_token_type_ids": False}
    return {**tokenizer(texts, return_tensors="pt", **keys), "labels": torch.tensor(labels)}


def read_tokens(*paths):
    """All are padded to one length."""
    rows = []
    for path in paths:
        with path.open(encoding="utf-8", newline="") as file:
            rows += csv.DictReader(file)
    return StackDataset(**as_batch([row["text"] for row in rows], [int(row["label"]) for row in rows]))


def sentences():
    return tuple(read_tokens(Path(__file__).with_name(f"{split}.csv")) for split in ("train", "test"))
