"""Makes up 3D scans with masks, deals them to three worker processes, and serves until Ctrl-C."""

from pathlib import Path

import numpy as np

from secagg_fl.local import reporting_errors, run_until_stopped, serve_sites

HERE = Path(__file__).parent
SIDE = 32


def made_up_scans(count, seed):
    """Each holds an organ (class 1) with a lesion in it (class 2), under heavy noise."""
    random, grid = np.random.default_rng(seed), np.indices((SIDE,) * 3).transpose(1, 2, 3, 0)
    masks = np.zeros((count, SIDE, SIDE, SIDE), np.uint8)
    for mask in masks:
        centre = random.uniform(11, 21, 3)
        mask[np.linalg.norm((grid - centre) / random.uniform(7, 11, 3), axis=-1) < 1] = 1
        mask[np.linalg.norm(grid - centre - random.uniform(-3, 3, 3), axis=-1) < random.uniform(3, 5)] = 2
    scans = np.array([0.0, 1.0, 2.0])[masks] + random.normal(0, 0.8, masks.shape)
    return {"x": scans[:, None].astype(np.float32), "y": masks}


async def serve():
    (root := HERE / "local").mkdir(exist_ok=True)
    np.savez(root / "train.npz", **made_up_scans(48, seed=0))
    np.savez(root / "test.npz", **made_up_scans(12, seed=1))
    await serve_sites(root, root / "train.npz", root / "test.npz", dataset="scans", coordinator=HERE)


if __name__ == "__main__":
    with reporting_errors():
        run_until_stopped(serve)
