"""The fixed list of reasons that a site can give.

Only a code leaves the site, with at most one public name: a member's, a key's, a column's or an approval's.
Exception text can hold raw records, so it stays in the site's own log.
"""

from enum import Enum


class Code(Enum):
    """The name travels; the value is what the coordinator's user reads."""

    BUSY = "it is busy with other jobs; wait for one to end, or stop it"
    NO_DATASET = (
        "it has no dataset of that name that it could read; add or mend it under [datasets] in its "
        "worker.toml, or correct `dataset`"
    )
    NO_MODEL = "it has no such site_model; add it under [models] in its worker.toml"
    NO_TRAINER = "it has no such trainer; add it under [trainers] in its worker.toml"
    NO_SCORER = "it has no such scorer; add it under [scorers] in its worker.toml"
    NO_UPDATE = "it has no such local update; add it under [updates] in its worker.toml"
    NO_EXAMPLES = "its dataset has no training examples; give it some and restart or reload it"
    NO_TEST_SPLIT = "it has no test split"
    UNSUPPORTED = "it cannot read this task; upgrade secagg-fl at the site, whose log says more"
    MODEL_REFUSED = "it could not rebuild the model; its log says why"
    MODEL_DIFFERS = "its site_model has other tensors than `model`; its log names them"
    MISFIT = "the model or the loss does not fit its data; its log gives the shapes"
    BAD_LABELS = (
        "the `loss` does not fit its labels; its log names one. A binary loss takes 0 and 1, and a loss for "
        "classes the numbers from 0 to one less than the model's outputs"
    )
    BAD_METRIC = (
        "its `scorer` or `trainer` gave a metric that is not a number, a vector or a tuple (total, count); "
        "its log names it"
    )
    NOT_APPROVED = "it waits for its operator to approve this model: `secagg-fl approve FOLDER {about}`"
    OVER_LIMIT = "the job is over its [policy] limit {about}; shrink the job or raise the limit there"
    NOT_FINITE = "its loss or update is not finite; lower the learning rate, or check its data"
    FAILED = "the task raised an error there; its log has the traceback"
    BROKEN_TRUST = "it cannot read its trust/ folder; its log says why"
    NO_AUDIT_LOG = "it cannot write its audit log; its log says why"
    NOT_SHARED = 'the job needs its {about}, which it does not share; that takes [policy] share = ["{about}"]'
    NO_STATE = (
        "it has lost what it kept from its last round, or the checkpoint is an older one; restore both from "
        "the same time, or begin a new run with `start_from`"
    )
    OTHER_ROUNDS = (
        "it holds its state from {about}; restore the checkpoint and its runs/ folder from the same time, "
        "or begin a new run with `start_from`"
    )
    DAMAGED_STATE = (
        "what it kept from its last round is damaged; restore the file that its log names, or begin a new "
        "run with `start_from`"
    )
    STATE_DIFFERS = "it missed a round whose state the others kept, yet its min_workers needs every site"
    CANNOT_STORE = "it cannot write to its runs/ folder; its log says why"
    NO_LOCAL_MODEL = "it holds no model that it trained in this run while it shared its model"
    NEEDS_RECIPE = "its dataset is a table or images, and the other sites' is not"
    COLUMNS = "its columns or shapes are not the job's; its log names them"
    CLASSES = "it has a class that is not among the job's `classes`; its log names it"
    COLUMN_TYPE = (
        "its column {about} and what the job compares it with are not both text or both numbers; correct "
        "the job, or have it `recode` the column"
    )
    NO_STUDIES = 'its [policy] has studies = "none", so it takes no study, `where`, `derive` or other `label`'
    STUDY_NOT_APPROVED = "it waits for its operator to approve this study: `secagg-fl approve FOLDER {about}`"
    SMALL_SELECTION = (
        "the selection would leave, or leave out, fewer of its rows than its [policy] min_rows; check the "
        "spelling of any text, or widen or "
        "narrow `where`"
    )
    NO_STATISTICS = "its [policy] has statistics = false"
    NEEDS_PRIVACY = "its dataset has a privacy budget, so the job needs [config.privacy] and no `trainer`"
    NOT_PRIVATE = "the model cannot be trained privately; its log says what to use instead"
    UPDATE_NOT_PRIVATE = "it cannot account for the privacy cost of a strategy's own `update`; remove that"
    WITHHELD = "its dataset has a privacy budget, so it gives no scores or statistics"
    OVER_BUDGET = "this round would go over its privacy budget; `secagg-fl check` says how many it affords"
    OTHER_UNIT = 'its budget protects one {about}; set unit = "{about}" under [config.privacy]'
    NO_SHARED_NOISE = (
        "its budget does not rely on other sites' noise; remove `noise_among`, or have it set "
        "shared_noise = true"
    )
    NOISE_AMONG = "it allows for {about} colluding sites; raise `noise_among` above that"
    NO_GROUP = 'its dataset has no `group`, which unit = "person" needs; name that column there'
    BROKEN_LEDGER = "it cannot read or write its privacy ledger; its log says why"
    NO_TEAM = "it is strict, and has no team for this dataset yet"
    SMALL_TEAM = (
        "its team is smaller than its [policy] asks for; lower `min_workers` or `colluders` there, or see "
        "`secagg-fl team --help`"
    )
    TEAM_DIFFERS = "its team's sites have not trained in the same rounds; begin a new run with `start_from`"
    BROKEN_TEAMS = "it cannot read or write its teams.json; its log says why"
    FEW_COMPLETE_ROWS = "it has fewer complete rows for this analysis than its [policy] min_rows"
    OVER_STEPS = (
        "the analysis has used up its [policy] max_study_steps; its operator can raise that, or delete "
        "approvals/steps/{about}.txt"
    )
    NO_EXTRA = 'it lacks an optional part; in its clone of secagg-fl, run: pip install ".[{about}]"'

    # The checks of the secure sum. An honest coordinator meets these only after a fault.
    MALFORMED = "it was sent a malformed request"
    OUT_OF_ORDER = "it was asked for a step out of order, or twice"
    OLD_SUM_NUMBER = "it was sent a sum number that it has passed"
    NOTHING_HELD = "it was asked to sum something that it does not hold, or has summed already"
    BAD_LAYOUT = "the sum's layout does not match what it holds"
    UNSORTED_MEMBERS = "a list of members was not a sorted set"
    UNTRUSTED_MEMBER = "it does not trust {about} as a site"
    BAD_CHANNEL_KEY = "the channel key of {about} is not signed by that member for this run"
    NOT_A_MEMBER = "a list of members did not hold this site, with its current key"
    LOW_THRESHOLD = "the sum's threshold is below what it accepts"
    NOT_IN_BOUNDS = "{about} is in the main sum but was not in the bounds sum"
    BAD_ENVELOPE = "the envelope from {about} did not open"
    TOO_FEW = "the sum has too few sites for it"
    UNKNOWN_SURVIVOR = "a listed site took no part in the step before"
    NOT_CONFIRMED = "too few sites confirmed the same survivors; the confirmation from {about} was wrong"
    NOT_PAIRED = "it has agreed no secret with {about}"
    OTHER_TABLE = "the sum names a member table that it was not sent"
    PART_OF_TEAM = "the sum lacks some of its team"
    OTHER_SITES = "the sum is not over exactly the sites of the study"
    OLD_PROTOCOL = "it was asked for a version of the protocol that it does not allow"


MISFITS = (Code.MISFIT, Code.BAD_LABELS)
LOST_STATE = (Code.NO_STATE, Code.OTHER_ROUNDS, Code.DAMAGED_STATE)


class Refusal(Exception):
    """`detail` is for the site's own log and never travels."""

    def __init__(self, code: Code, about: str = "", *, detail: str = "") -> None:
        super().__init__(code.value.format(about=about))
        self.code = code
        self.about = about
        self.detail = detail


def require(condition: bool, code: Code, about: str = "") -> None:
    if not condition:
        raise Refusal(code, about)
