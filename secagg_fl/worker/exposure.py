"""What a dishonest coordinator could still learn under a site's policy, and the key that stops each."""

from collections.abc import Iterator, Mapping

from secagg_fl.privacy.budget import Budget
from secagg_fl.protocol.v2.ring import colluders_borne
from secagg_fl.text import listed
from secagg_fl.worker.settings import CoordinatorTerms


def exposures(terms: CoordinatorTerms, budgets: Mapping[str, Budget], trusted_sites: int) -> Iterator[str]:
    policy, bare = terms.policy, [name for name in terms.datasets if name not in budgets]
    fewest = trusted_sites if policy.min_workers == "all" else policy.min_workers
    colluders = colluders_borne(fewest, policy.colluders)
    if bare and policy.share:
        yield "read your rows, from what you share. To stop that, remove `share`."
    elif bare and not policy.strict:
        unless = ', unless every site has min_workers = "all"' * (policy.min_workers == "all")
        yield f"get your update, by repeating a task without you{unless}. `strict = true` stops that."
    if bare and not policy.require_approval:
        yield "single you out with a crafted model. `require_approval = true` lets you refuse one."
    if bare:
        yield (
            f"learn about single records of {listed(bare)}, from crafted weights or settings, refusals "
            "or the trained model. A `budget` bounds that."
        )
    if bare and policy.studies == "any":
        yield 'read single records by a crafted `where` or `derive`. `studies = "approved"` stops that.'
    if bare and policy.statistics and policy.studies != "none":
        yield 'read single rows\' predictors, by crafted steps of a study. `studies = "none"` stops that.'
    if bare and policy.statistics:
        yield "find a known person in fine-grained counts. `statistics = false` withholds those."
    helpers = f"more than {colluders} other site{'s' * (colluders != 1)}"
    if bare:
        yield f"unmask your update, with {helpers} on its side. `colluders` raises that number."
    for name, budget in budgets.items():
        yield f"learn about one {budget.unit} of {name} as far as epsilon {budget.epsilon:g} allows." + (
            f" With {helpers} on its side, more: `colluders` raises that number." * budget.shared_noise
        )
    if 1 in policy.protocols and not any(budget.shared_noise for budget in budgets.values()):
        yield "use keys that a later quantum computer could open. `min_protocol = 2` stops that."
    yield "see how long you train, and so roughly how much data you have. No key stops that."
