"""What can leave a site. Every task and query declares its own, and worker/policy.py has a rule for each."""

from enum import Enum, auto


class Release(Enum):
    """A kind of information about a site's rows."""

    # Only inside a secure sum:
    UPDATE = auto()  # what training changed, with its loss and the number of examples
    CUSTOM_SUMS = auto()  # whatever the site's own LocalUpdate returns
    TRAINING_TOTALS = auto()  # the loss and the number alone, of a round that was admitted earlier
    SCORES = auto()  # a model's loss, accuracy and own metrics
    SCORE_COUNTS = auto()  # the counts behind a confusion matrix and curves
    PREPROCESSING = auto()  # what training needs to know of each column: moments, classes and categories
    STATISTICS = auto()  # any other sum over the rows
    NOISY_STATISTICS = auto()  # counts and moments, with noise that a budget pays for
    STUDY = auto()  # a step of an analysis in a study
    # In the clear:
    READINESS = auto()  # whether the job would train here, and how many rounds the budget affords
    UNAPPROVED_FIT = auto()  # whether its columns and classes fit a job whose model it has not seen
    OWN_METRICS = auto()  # this site's own scores and curves
    OWN_MODEL = auto()  # the model as this site trained it


IN_THE_CLEAR = frozenset({Release.READINESS, Release.UNAPPROVED_FIT, Release.OWN_METRICS, Release.OWN_MODEL})
