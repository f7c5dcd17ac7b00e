"""Fine-tunes DistilBERT with LoRA across three worker processes, and shows what crossed the network."""

import asyncio
import csv
import random
import shutil
from pathlib import Path

import click
import torch
from local import BASE, as_batch, read_tokens
from made_up import made_up_sentences
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification

import secagg_fl as fl
from secagg_fl.local import LocalWorkers, make_members, reporting_errors

HERE = Path(__file__).parent
SITES = ["site-1", "site-2", "site-3"]
MIN_ROWS = 4 * len(SITES)  # so that each site has one to test on
WORKER_TOML = """\
coordinator = "hub"
listen = "127.0.0.1:0"
threads = 1

[datasets.sentences]
loader = "local.py:sentences"
"""


def read_text(path):
    """In any of the encodings that spreadsheets save."""
    data = path.read_bytes()
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError:
        return data.decode("cp1252", errors="replace")


def read_sentences(path):
    reader = csv.DictReader(read_text(path).splitlines(keepends=True))
    rows = [(row.get("text"), (row.get("label") or "").strip()) for row in reader]
    if len(rows) < MIN_ROWS or not all(map(all, rows)) or len({label for _, label in rows}) < 2:
        raise fl.SetupError(
            f"{path} needs the header text,label and {MIN_ROWS} rows or more, "
            "with both filled in and two labels or more."
        )
    return rows


def make_sites(root, rows, classes, epsilon):
    make_members(root, ["hub", *SITES])
    shuffled = random.Random(0).sample([(text, classes.index(label)) for text, label in rows], len(rows))
    for place, site in enumerate(SITES):
        own = shuffled[place :: len(SITES)]
        for split, part in (("test", own[: len(own) // 4]), ("train", own[len(own) // 4 :])):
            with (root / site / f"{split}.csv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([("text", "label"), *part])
        shutil.copy(HERE / "local.py", root / site)
        budget = f"budget = {{ epsilon = {epsilon}, delta = 1e-5 }}\n" if epsilon else ""
        (root / site / "worker.toml").write_text(WORKER_TOML + budget, encoding="utf-8")


def pretrained(classes):
    base = AutoModelForSequenceClassification.from_pretrained(BASE, num_labels=classes)
    adapters = LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16, target_modules=["q_lin", "v_lin"])
    return get_peft_model(base, adapters)  # freezes all but the adapters and the head


async def fit(root, addresses, classes, rounds, epsilon):
    torch.manual_seed(0)
    config = fl.ModelConfig(
        model=pretrained(len(classes)),
        example=as_batch(["A made-up sentence.", "Another."], [0, 1]),
        loss="model",
        optimizer="AdamW",
        optimizer_args={"lr": 1e-3},
        batch_size=16,
        max_batches=10,
    )
    keys = {}
    if epsilon:
        config.privacy = {"epsilon": epsilon}
        # A site with a budget gives no scores. Here the test files stand in for public sentences.
        keys["holdout"] = read_tokens(*(root / site / "test.csv" for site in SITES))
    async with fl.Coordinator(root / "hub", workers=addresses) as coordinator:
        return await coordinator.fit(config, dataset="sentences", rounds=rounds, out=root / "run", **keys)


def show_traffic(result):
    parameters = list(result.model.parameters())
    whole, trained = sum(p.nbytes for p in parameters), sum(p.nbytes for p in parameters if p.requires_grad)
    print(
        f"\nThe model has {whole / 1e6:.1f} MB, of which the adapters and the head have {trained / 1e6:.2f}."
    )
    print("\n| Round | MB down, a site | MB up, a site | Test accuracy |\n|---|---|---|---|")
    for record in result.history:
        down, up = (record["bytes"][way] / len(record["workers"]) / 1e6 for way in ("down", "up"))
        scores = record.get("test") or record["holdout"]
        print(f"| {record['round']} | {down:.2f} | {up:.2f} | {scores['accuracy']:.1%} |")


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path), required=False)
@click.option("--rounds", default=3, show_default=True)
@click.option("--out", type=click.Path(path_type=Path), default=HERE / "local")
@click.option("--epsilon", type=float, help="Give each site this privacy budget, and spend it.")
def main(file, rounds, out, epsilon):
    """Fine-tune DistilBERT. FILE is a CSV with the columns text and label; without it, both are made up."""
    with reporting_errors():
        rows = read_sentences(file) if file else made_up_sentences()
        classes = sorted({label for _, label in rows})
        print("Classes:", ", ".join(f"{number} is {name!r}" for number, name in enumerate(classes)))
        make_sites(out, rows, classes, epsilon)
        with LocalWorkers(out) as workers:
            show_traffic(asyncio.run(fit(out, workers.start(SITES), classes, rounds, epsilon)))


if __name__ == "__main__":
    main()
