"""The team command: whom a strict site enters its sums with."""

from pathlib import Path

from secagg_fl.cli.output import say
from secagg_fl.errors import SetupError
from secagg_fl.text import listed, printable
from secagg_fl.transport.trust import TrustFolder
from secagg_fl.worker.audit import Audit
from secagg_fl.worker.teams import Teams


def show_or_forget_teams(folder: Path, dataset: str | None, forget: bool) -> None:
    trusted, store = TrustFolder(folder)(), Teams(folder)
    teams = store.read()
    if dataset is not None and dataset not in teams:
        raise SetupError(printable(f"no team is pinned for {dataset!r}. Those with one: {listed(teams)}."))
    chosen = list(teams) if dataset is None else [dataset]
    if not chosen:
        say("No team is pinned. With [policy] strict = true, the first job on each dataset pins one.")
    elif forget:
        if len(chosen) > 1:
            raise SetupError(printable(f"name the dataset whose team to forget: {listed(chosen)}."))
        _forget(folder, store, chosen[0])
    else:
        for name in chosen:
            say(printable(f"dataset {name}:"))
            for mate, key in teams[name]:
                known = trusted.get(mate)
                note = known.fingerprint if known and known.key == key else "not in trust/ with that key"
                say(printable(f"  {mate}  {note}"))


def _forget(folder: Path, store: Teams, dataset: str) -> None:
    Audit(folder).record_command("team forgotten", dataset=dataset)
    store.forget(dataset)
    say(
        printable(f"Forgot the team for {dataset}. Its other sites must do so too; then begin a new run."),
        "warning: sums over the old team and the new differ by the sites that moved, so a dishonest "
        "coordinator can single those out. It could have stalled the old team to bring that about.",
    )
