"""Gives each region a folder with its own rows and key, and serves all six until Ctrl-C."""

import asyncio
import shutil
from pathlib import Path

import click
import pandas as pd

import secagg_fl as fl
from secagg_fl.local import LocalWorkers, make_members, reporting_errors, run_until_stopped

HERE = Path(__file__).parent
ROOT = HERE / "local"


def lay_out(file):
    table = pd.read_csv(file)
    if not {"region", "split", "E", "T"} <= set(table):
        raise fl.SetupError(f"{file} needs the columns region, split, E and T. See README.md.")
    names = [f"region-{region}" for region in sorted(table.region.unique())]
    make_members(ROOT, names, coordinator=HERE)
    for (region, split), rows in table.groupby(["region", "split"]):
        rows.drop(columns=["region", "split"]).to_csv(ROOT / f"region-{region}" / f"{split}.csv", index=False)
        shutil.copyfile(HERE / "worker.toml", ROOT / f"region-{region}" / "worker.toml")
    table[table.split == "test"].to_csv(ROOT / "test.csv", index=False)
    return names


async def serve(file):
    with LocalWorkers(ROOT) as workers:
        for name in lay_out(file):
            workers.spawn(name)
        addresses = await workers.ready()
        (HERE / "workers.csv").write_text("\n".join(["address", *addresses.values(), ""]))
        print(f"The sites are ready. In another terminal: secagg-fl study {HERE / 'study.toml'}", flush=True)
        await asyncio.Event().wait()


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(file):
    """Serve the six regions of FILE, the table of all patients."""
    with reporting_errors():
        run_until_stopped(lambda: serve(file))


if __name__ == "__main__":
    main()
