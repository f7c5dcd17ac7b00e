"""Trains Net on the sites that start_sites.py serves. job.toml is the same job as a file."""

import asyncio
import sys
from pathlib import Path

import torch
from net import Net

import secagg_fl as fl

HERE = Path(__file__).parent  # also the coordinator's folder, with its key and trust/


async def main():
    torch.manual_seed(0)
    config = fl.ModelConfig(
        model=Net(),
        loss="cross_entropy",
        optimizer="SGD",
        optimizer_args={"lr": 0.1},
        batch_size=64,
        max_batches=50,
    )
    async with fl.Coordinator(HERE, workers=HERE / "workers.csv") as coordinator:
        result = await coordinator.fit(config, dataset="mnist", rounds=21, seed=0, out=HERE / "runs/script")
    test = result.history[-1]["test"]
    print(f"Accuracy on {test['examples']:,} test images: {test['accuracy']:.2%}")


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except fl.Error as error:
        sys.exit(f"error: {error}\nThe sites must be running: see start_sites.py.")
