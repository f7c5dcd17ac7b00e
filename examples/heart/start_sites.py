"""Gives each hospital a folder with its own file and key, and serves all four until Ctrl-C."""

import asyncio
import shutil
import tomllib
from pathlib import Path

import click
from download import MIRROR, download
from own_formats import add_own_formats

import secagg_fl as fl
from secagg_fl.local import LocalWorkers, make_members, reporting_errors, run_until_stopped

HERE = Path(__file__).parent
HOSPITALS = sorted(file.parent.name for file in HERE.glob("hospitals/*/worker.toml"))


def lay_out(data, root, hub):
    """What the members would do by hand: `secagg-fl init`, and `secagg-fl trust` for each of the others."""
    for name in HOSPITALS:
        settings = HERE / "hospitals" / name / "worker.toml"
        file = data / tomllib.loads(settings.read_text())["datasets"]["heart"]["train"]
        if not file.is_file():
            raise fl.SetupError(f"{data} has no {file.name}. Name the folder with the four files, or none.")
        (root / name).mkdir(parents=True, exist_ok=True)
        for source in (settings, file):
            shutil.copyfile(source, root / name / source.name)
    make_members(root, HOSPITALS, coordinator=hub)


def write_addresses(hub, addresses):
    rows = "".join(f"{address},{name}\n" for name, address in zip(HOSPITALS, addresses, strict=True))
    (hub / "workers.csv").write_text(f"address,name\n{rows}")


async def serve(folder, mirror, own_formats):
    root = HERE / "local"
    lay_out(folder or await asyncio.to_thread(download, root / "download", mirror), root, HERE)
    if own_formats:
        add_own_formats(root)
    with LocalWorkers(root) as workers:
        print(f"Starting {len(HOSPITALS)} workers...")
        for name in HOSPITALS:
            workers.spawn(name)
        addresses = await workers.ready()
        write_addresses(HERE, addresses.values())
        for name, address in addresses.items():
            print(f"  {name:<12} {address}  log: {root / name / 'worker.log'}")
        print(f"The sites are ready. In another terminal: secagg-fl check {HERE / 'job.toml'}")
        print("Ctrl-C stops them.")
        await asyncio.Event().wait()


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("folder", type=click.Path(path_type=Path), required=False)
@click.option("--mirror", default=MIRROR, show_default=True, metavar="URL", help="Where to download from.")
@click.option("--own-formats", is_flag=True, help="Also serve each file as a hospital might keep it.")
def main(folder, mirror, own_formats):
    """Serve the four hospitals. FOLDER holds their .data files; without one, they are downloaded."""
    with reporting_errors():
        run_until_stopped(lambda: serve(folder, mirror, own_formats))


if __name__ == "__main__":
    main()
