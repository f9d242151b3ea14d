"""A value that a field might have, with what speaks for it."""

from dataclasses import dataclass
from enum import Enum

from fastdeploy_vl.documents.fields.keys import key_of
from fastdeploy_vl.documents.fields.mention import Mention
from fastdeploy_vl.documents.fields.vocabulary import Rank


class Evidence(Enum):
    """A kind of evidence for a value. The JSON holds these words, so they must not change."""

    LABEL = "label"  # Its label stands beside or above it.
    COLUMN = "column"  # It stands under its column's label.
    SUM = "sum"  # Amounts add up with it.
    CHECK_DIGIT = "check digit"
    ONLY_CANDIDATE = "only candidate"
    SENDER = "sender"  # The name is the letterhead, or recurs in a return address, footer or bank account.


@dataclass(frozen=True)
class Candidate:
    """A mention that may be a field's value. Without evidence, it is only a guess."""

    mention: Mention
    evidence: tuple[Evidence, ...] = ()
    rank: Rank = Rank.LOOSE
    label: str = ""  # This is the label as it is printed.
    # This makes it weaker than others of its rank. It is set if the value stands under its label, which is
    # less plain than beside it, and also for a bare "No." and for some unlabelled dates.
    is_below: bool = False

    @property
    def key(self) -> object:
        return key_of_value(self.mention.value)

    @property
    def strength(self) -> tuple[bool, Rank, bool]:
        """Orders candidates, the weakest first."""
        return Evidence.SUM in self.evidence, self.rank, not self.is_below


def key_of_value(value: object) -> object:
    """Gives what two spellings of one value have in common."""
    return key_of(value) if isinstance(value, str) else value
