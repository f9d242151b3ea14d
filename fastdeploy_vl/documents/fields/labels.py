"""What a document's labels, such as "Bill to:", say of a field. Small models mix fields up without them."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fastdeploy_vl.documents.fields.schema import Field
from fastdeploy_vl.documents.fields.values import words_of

# The English names of what business documents label. A field with one name of a row is known by all of them.
_TOTAL = "total, total amount, grand total, invoice total, gross total"
_DUE = "total due, amount due, balance due, total payable, amount payable, total amount due, "
_DUE += "total to pay, to pay"
_ALWAYS_LABELLED = [
    _TOTAL,
    _DUE,
    "invoice number, invoice, invoice id, bill number, receipt number, document number",
    "po number, po, purchase order, purchase order number, order number, order, your order",
    "due date, date due, payment due, payment due date, due by, due on, pay by, payable by, due",
    "subtotal, sub total, net total, net amount, total net, net",
    "tax, vat, gst, sales tax, tax amount, vat amount, total tax, total vat",
    "tax id, vat number, vat id, tax number, vat registration number, vat reg, vat reg number",
    "discount, discount amount, rebate",
    "iban, bank account, account number",
    "phone, phone number, telephone, tel, mobile",
]
_OTHERS = [
    "date, invoice date, issue date, date of issue, date issued, issued, issued on, dated, receipt date",
    "vendor, seller, supplier, issuer, issued by, sold by, merchant, sender, from, bill from, "
    "invoice from, receipt from",
    "customer, buyer, client, recipient, bill to, billed to, sold to, invoice to, to",
    "ship to, deliver to, shipping address, delivery address",
    "email, e mail, email address",
]
_ROWS = [frozenset(row.split(", ")) for row in (*_ALWAYS_LABELLED, *_OTHERS)]
_SUMS = frozenset(f"{_TOTAL}, {_DUE}".split(", "))  # where a document has one kind, it is the other too
_NEED_A_COLON = ("to", "from", "order", "due", "net", "mobile")  # they are common words too
# A chat model may transcribe in sentences: "The total is 12.50, and ..."
_TOLD = re.compile(r" is (?!due|on\b)(.+?)(?:, (?!\d{4}\b)|(?<!\bM[rs])(?<!\bDr)\.(?: |$)|$)")
_SENTENCE = re.compile(r"(?:^|\b(?:[Tt]he|an?|business) )$")
_WITHIN_A_VALUE = re.compile(r":\t?[^\t]*$")
_BEFORE_A_VALUE = re.compile(r"[ .]*[:#]|\s*(?:[A-Z]{1,3}[ -]?|\W)?\d| is ")
# A row that has values already, or heads a list of items.
_NO_HEADS = re.compile(r"[\d:]|\b(description|item|product|qty|quantity|price)\b", re.IGNORECASE)
_NUMBER_SIGN = r"(?:number|num\b\.?|n[or]\b\.?|nº|#)"


class Label(NamedTuple):
    name: str
    rest: str  # what follows, up to the next label or the line's end
    page: int
    plain: bool  # it is surely a label, and all of one: not the "date" of "Delivery date"
    marked: bool  # by a colon, or by a line of its own

    @property
    def value(self) -> str:
        """The rest, up to a wide gap."""
        value = self.rest.partition("\t")[0]
        return "" if value.endswith(":") else value


def names_of(field: Field) -> frozenset[str]:
    given = (field.words, words_of(str(field.rules.get("title", ""))))
    own = {re.sub(r"\b(no|num|nr)$", "number", name) for name in given if name}
    return with_synonyms(own | {re.sub(r" (name|rate|percent|percentage)$", "", name) for name in own})


def with_synonyms(names: set[str]) -> frozenset[str]:
    return frozenset(names).union(*(row for row in _ROWS if row & names))


def is_party(field: Field) -> bool:
    return bool(names_of(field) & {"vendor", "customer"})


def labels_a_party(label: Label) -> bool:
    return bool(with_synonyms({label.name}) & {"vendor", "customer", "ship to"})


def is_always_labelled(field: Field) -> bool:
    return any(names_of(field) & row for row in _ROWS[: len(_ALWAYS_LABELLED)])


class Labels:
    def __init__(self, fields: Iterable[Field], pages: Sequence[tuple[int, str]]) -> None:
        """`pages` are numbers and texts."""
        names = sorted(
            frozenset[str]().union(*_ROWS, *map(names_of, fields)), key=lambda name: (-len(name), name)
        )
        self._names = names
        self._pattern = re.compile(
            rf"(?<![^\W_])(?:{'|'.join(map(_pattern, names))})(?![^\W\d_]|-\w)", re.IGNORECASE
        )
        self._first_lines = pages[0][1].splitlines()[:3] if pages else []
        self.found = [label for page, text in pages for label in self._labels(text, page)]

    def of(self, field: Field) -> list[Label]:
        names = names_of(field)
        if names & _SUMS and not any(
            label.name in names and label.plain and re.search(r"\d", label.rest) for label in self.found
        ):
            names |= _SUMS
        return [label for label in self.found if label.name in names]

    def without_own(self, field: Field, answer: str) -> str:
        """A model may repeat the label before the value."""
        mark = self._pattern.match(answer)
        rest = answer[mark.end() :] if mark and self._name(mark) in names_of(field) else ""
        return rest.lstrip(" :#.") if re.match(r" ?:| \S*\d", rest) else answer

    def letterhead(self, field: Field) -> str:
        """For a field that means the sender, the name at the document's top."""
        lines = (line.partition("\t")[0] for line in self._first_lines if "vendor" in names_of(field))
        return next(
            (
                line
                for line in lines
                if len(line) < 60 and not re.search(r"\d|:", line) and not self._pattern.match(line)
            ),
            "",
        )

    def _labels(self, text: str, page: int) -> Iterable[Label]:
        lines = self._side_by_side([line.strip() for line in text.splitlines() if line.strip()])
        for line, below in zip(lines, [*lines[1:], ""], strict=False):
            marks = [mark for mark in self._pattern.finditer(line) if self._counts(mark, line)]
            for mark, end in zip(marks, [*(mark.start() for mark in marks[1:]), len(line)], strict=False):
                before, after = line[max(mark.start() - 3, 0) : mark.start()], line[mark.end() : end]
                value, marked = (
                    after.lstrip(" \t:#.").strip(),
                    after.lstrip(" .").startswith(":"),
                )
                has_own_cell = not mark.start() and (len(marks) == 1 or "\t" in after)
                if not value and has_own_cell and not self._pattern.match(below):
                    value, marked = (
                        below,
                        marked or mark[0].lower() not in ("invoice", "receipt"),
                    )
                if told := _TOLD.match(after) or (mark[0].endswith(" from") and _TOLD.match(f" is{after}")):
                    yield Label(
                        self._name(mark),
                        told[1],
                        page,
                        bool(_SENTENCE.search(line[: mark.start()][-12:])),
                        True,
                    )
                    continue
                longer = re.search(r"[^\W\d_] ?$", before) or re.match(r" [^\W\d_][\w .]{0,20}:", after)
                yield Label(self._name(mark), value, page, not longer, marked)

    def _side_by_side(self, lines: Sequence[str]) -> list[str]:
        """A row of labels above a row of their values becomes a line for each pair."""
        paired, taken = list[str](), False
        for line, below in zip(lines, [*lines[1:], ""], strict=False):
            heads, values = [cell.rstrip(" :") for cell in line.split("\t")], below.split("\t")
            if taken:
                taken = False
            elif taken := (
                1 < len(heads) == len(values)
                and not _NO_HEADS.search("\t".join(heads))
                and 2 * sum(map(self.is_label, heads)) > len(heads)
                and not any(map(self.is_label, values))
            ):
                paired += map(": ".join, zip(heads, values, strict=True))
            else:
                paired.append(line)
        return paired

    def is_label(self, cell: str) -> bool:
        return bool(self._pattern.fullmatch(cell.rstrip(" :")))

    def _counts(self, mark: re.Match[str], line: str) -> bool:
        """Not the "Tax" of "Bill to: Smith Tax Advisers", nor the "to" of "Remit to:"."""
        before, after = line[max(mark.start() - 80, 0) : mark.start()], line[mark.end() : mark.end() + 20]
        if self._name(mark) in _NEED_A_COLON:
            return after.lstrip().startswith(":") and not (mark[0].islower() and re.search(r"\w $", before))
        return not _WITHIN_A_VALUE.search(before) or bool(_BEFORE_A_VALUE.match(after))

    def _name(self, mark: re.Match[str]) -> str:
        return self._names[(mark.lastindex or 1) - 1]


def _pattern(name: str) -> str:
    words = (
        _NUMBER_SIGN if word == "number" else r"p\.?o\.?" if word == "po" else re.escape(word)
        for word in name.split()
    )
    return f"({'[ _-]?'.join(words)})"
