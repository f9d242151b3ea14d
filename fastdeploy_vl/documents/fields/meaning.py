"""Tells from a field's name, title and description what it stands for, and which labels are its own."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fastdeploy_vl.documents.fields.keys import key_of
from fastdeploy_vl.documents.fields.schema import Field, words_of
from fastdeploy_vl.documents.fields.vocabulary import Kind, Lexicon, Rank, vocabulary

VENDOR = "vendor"
CUSTOMER = "customer"
PARTIES = (VENDOR, CUSTOMER)

_MAX_LABEL_WORDS = 5  # A longer description is a sentence, which no document has as a label.
_QUOTED = re.compile(r"[\"“„«「']([^\"“”„«»「」']{2,40})[\"”“»」'](?!\w)")
_NAME_OF = re.compile(r"(?:the )?(.+?) of (?:the |an? )?(.+)", re.IGNORECASE)
# The last word of a name that the vocabulary lacks may still tell what its value looks like.
_KINDS_BY_WORD = {
    "number": Kind.CODE,
    "no": Kind.CODE,
    "id": Kind.CODE,
    "date": Kind.DATE,
    "name": Kind.NAME,
    "email": Kind.EMAIL,
    "phone": Kind.PHONE,
    "iban": Kind.IBAN,
}
_PERCENTAGE_WORDS = {"percent", "percentage", "pct"}


@dataclass(frozen=True, eq=False)
class Meaning:
    """A field, with the kind of value and the concept that it stands for."""

    field: Field
    kind: Kind
    concept: str | None  # It is None if the vocabulary does not know the field.
    party: str | None  # For a field such as `vendor_email`, this says whose the value is.
    own_labels: Mapping[str, Rank]  # These are the keys of its name, title and description.

    @property
    def own_concept(self) -> str:
        """Gives the name under which its own labels are found. No concept's name has a space."""
        return f"field {self.field.name}"

    @property
    def is_qualified(self) -> bool:
        """Tells whether its description may set it apart from its name, as "not the invoice date" does."""
        words = map(key_of, self.field.description.split())
        return not vocabulary().words["qualifiers"].isdisjoint(words)

    @property
    def concepts(self) -> list[str]:
        return [self.own_concept, self.concept] if self.concept else [self.own_concept]


def meaning_of(field: Field) -> Meaning:
    lexicon = vocabulary().labels
    concept = _concept_of(field, lexicon)
    party = None
    if concept is None or concept == "customer_tax_id":
        party, concept = _party_and_attribute(field, lexicon)
    if concept == "name":
        concept = party
        party = None
    return Meaning(field, _kind_of(field, concept), concept, party, _own_labels(field, concept, lexicon))


def column_meaning_of(field: Field) -> Meaning:
    """Gives the meaning of a field of a list's items."""
    lexicon = vocabulary().columns
    concept = _concept_of(field, lexicon)
    # A name such as `amount_gross` asks for one column among the amounts, and not for the likeliest.
    rank = lexicon.meanings.get(key_of(field.words), {}).get(concept or "")
    if rank is Rank.LOOSE and " " in field.words:
        concept = None
    return Meaning(field, _kind_of(field, None), concept, None, _own_labels(field, concept, lexicon))


def _concept_of(field: Field, lexicon: Lexicon) -> str | None:
    names = [field.words, field.title, field.description]
    # `totals.tax` is the document's tax, but `physician.phone` is not just any phone number.
    parents = words_of(" ".join(field.path[:-1])).split()
    if vocabulary().words["groups"].issuperset(parents):
        names.append(field.path[-1])
    return next(filter(None, map(lexicon.concept_named, names)), None)


def _party_and_attribute(field: Field, lexicon: Lexicon) -> tuple[str | None, str | None]:
    """Takes a name such as `seller_vat_id` apart."""
    words = field.words.split()
    for count in range(1, len(words)):
        party = lexicon.concept_named(" ".join(words[:count]))
        attribute = lexicon.concept_named(" ".join(words[count:]))
        if party in PARTIES and attribute:
            is_name = attribute in PARTIES  # "Company" alone is the vendor, but not in `buyer_company`.
            return party, "name" if is_name else attribute
    return None, None


def _kind_of(field: Field, concept: str | None) -> Kind:
    words = field.words.split() or [""]
    known = vocabulary().kinds.get(concept or "")
    if field.type in ("number", "integer"):
        is_rate = known is Kind.PERCENTAGE or not _PERCENTAGE_WORDS.isdisjoint(words) or words[-1] == "rate"
        return Kind.PERCENTAGE if is_rate else Kind.NUMBER
    by_format = {"date": Kind.DATE, "email": Kind.EMAIL}.get(field.format)
    return by_format or known or _KINDS_BY_WORD.get(words[-1], Kind.TEXT)


def _own_labels(field: Field, concept: str | None, lexicon: Lexicon) -> dict[str, Rank]:
    labels: dict[str, Rank] = {}
    for text, rank in _label_texts(field, is_known=concept is not None):
        key = key_of(text)
        # The vocabulary knows better how surely one of its labels means the concept.
        if key and concept not in lexicon.meanings.get(key, {}):
            labels[key] = max(rank, labels.get(key, rank))
    return labels


def _label_texts(field: Field, *, is_known: bool) -> Iterator[tuple[str, Rank]]:
    yield field.words, Rank.SURE
    yield field.title, Rank.SURE
    for quoted in _QUOTED.findall(field.description):
        yield quoted, Rank.SURE
    if len(field.description.split()) <= _MAX_LABEL_WORDS:
        yield field.description, Rank.SURE
        if name_of := _NAME_OF.fullmatch(field.description.rstrip(".")):
            yield f"{name_of[2]} {name_of[1]}", Rank.SURE
    if is_known:
        return

    # "Patient" labels a patient's name, and "Rent" may label the monthly rent.
    *first_words, last_word = field.words.split() or [""]
    if last_word == "name":
        yield " ".join(first_words), Rank.SURE
    elif last_word in ("number", "no", "id"):
        for spelling in ("number", "no", "#", "id"):
            yield " ".join([*first_words, spelling]), Rank.SURE
    else:
        yield f"{field.words} name", Rank.SURE
    yield last_word, Rank.HINT
