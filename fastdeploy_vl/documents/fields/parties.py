"""Finds who sent a document and who gets it. Letters often label neither."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fastdeploy_vl.documents.fields import names
from fastdeploy_vl.documents.fields.candidate import Candidate, Evidence
from fastdeploy_vl.documents.fields.keys import find_key, key_of
from fastdeploy_vl.documents.fields.meaning import CUSTOMER, PARTIES, VENDOR
from fastdeploy_vl.documents.fields.mention import Mention
from fastdeploy_vl.documents.fields.survey import Survey
from fastdeploy_vl.documents.fields.text import Phrase, Span
from fastdeploy_vl.documents.fields.vocabulary import Kind, Rank

_SHIP_TO = "ship_to"
_MAX_BLOCK_LINES = 9
_MIN_LETTERHEAD_SIZE = 1.15  # A letterhead has at least this many times the size of the addressee.
_MAX_NAME_LINES = 4  # A name and the lines under it, such as a department, take at most this many.


class Parties:
    """The vendor and the customer of one document."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._places = {phrase: place for place, phrase in enumerate(survey.text.phrases)}
        self._body_end = max((self._places[phrase] for phrase in survey.in_tables), default=len(self._places))
        self._candidates = {role: self._labelled(role) for role in (*PARTIES, _SHIP_TO)}
        self._candidates[CUSTOMER] += self._honoured()
        hints = {
            role: [each for each in own if each.rank is Rank.HINT] for role, own in self._candidates.items()
        }
        self._candidates = {
            role: [each for each in own if each.rank > Rank.HINT] for role, own in self._candidates.items()
        }
        self._add_unlabelled()
        for role, own in hints.items():
            self._candidates[role] += own

    def candidates(self, role: str) -> list[Candidate]:
        return self._candidates[role]

    def role_of(self, span: Span) -> str | None:
        """Tells in whose block of lines a span stands, or under whose name."""
        for role, candidates in self._candidates.items():
            for candidate in candidates:
                if (
                    candidate.evidence
                    and candidate.rank > Rank.HINT
                    and span.phrase in self._block_of(candidate.mention.span)
                ):
                    return role
        return None

    def is_in_footer(self, span: Span) -> bool:
        """Tells whether a span comes after the items, where a sender says how to reach and pay it."""
        return self._places[span.phrase] > self._body_end

    def _block_of(self, name: Span) -> list[Phrase]:
        """Gives a name's line and those under it, down to the next party's."""
        starts = {
            each.mention.span.phrase
            for own in self._candidates.values()
            for each in own
            if each.rank > Rank.HINT
        }
        block = [name.phrase]
        for line in itertools.islice(self._survey.text.block_under(name), _MAX_BLOCK_LINES):
            label = self._survey.slots.first_label_of(line)
            if line in starts or (label and label.rank_for(self._candidates) is not None):
                break
            block.append(line)
        return block

    def _labelled(self, role: str) -> list[Candidate]:
        candidates = []
        for label, rank, slot in self._survey.labelled([role], Kind.NAME):
            span = names.without_honorific(slot.mention.span)
            span = names.name_in_return_address(span) or span
            # "From" and "To" also label dates, and "Customer" a number.
            if sum(map(str.isalpha, span.text)) < len(span.text) / 2 or not span.text:
                continue
            is_name = names.may_be_name(re.sub(r"\d", "", span.text)) and not names.is_address_line(span.text)
            doubt = "" if is_name else "it does not look like a name"
            mention = self._with_second_line(Mention(span.text, span, doubt))
            if slot.is_far and is_name and self._address_under(span.phrase):
                rank = Rank.LOOSE  # It heads an address, so it is not some other column's words.
            candidates.append(Candidate(mention, (Evidence.LABEL,), rank, label.span.text))
        return candidates

    def _with_second_line(self, name: Mention) -> Mention:
        """Adds the next line to a name that plainly goes on there."""
        lower = next(self._survey.text.block_under(name.span), None)
        if lower and (
            names.is_legal_form(lower.text) or name.span.text.endswith(("&", "-")) or lower.text[0] == "&"
        ):
            return replace(name, value=f"{name.span.text} {lower.text}")
        is_company_below = lower and names.has_legal_form(lower.text) and names.may_be_name(lower.text)
        if is_company_below and not names.has_legal_form(name.span.text):
            return replace(name, doubt=name.doubt or "the next line may be a part of it, or the company")
        return name

    def _honoured(self) -> Iterator[Candidate]:
        """Yields the names that an honorific follows, which labels the addressee."""
        for phrase in self._survey.text.phrases:
            name = names.without_honorific(phrase.whole)
            honorific = phrase.text[name.end :].strip()
            row = self._survey.text.row_of(phrase)
            if not name.text and row[0] is not phrase:
                name = row[row.index(phrase) - 1].whole
            if honorific and names.may_be_name(name.text) and phrase not in self._survey.in_tables:
                rank = Rank.SURE if names.has_legal_form(name.text) else Rank.LOOSE
                yield Candidate(Mention(name.text, name), (Evidence.LABEL,), rank, honorific)

    def _add_unlabelled(self) -> None:
        """Gives the names that head the other addresses to the parties that have no label."""
        taken = [key_of(each.mention.span.text) for own in self._candidates.values() for each in own]
        others: dict[str, Span] = {}
        for span in self._names_of_addresses():
            key = key_of(span.text)
            if not self.role_of(span) and not any(
                key in known or known in key for known in [*taken, *others]
            ):
                others[key] = span

        free = list(others.values())
        if not self._candidates[VENDOR] and free:
            vendor = self._unlabelled_vendor(free)
            self._candidates[VENDOR].append(vendor)
            free.remove(vendor.mention.span)
        addressees = [span for span in free if not self.is_in_footer(span)]
        if not self._candidates[CUSTOMER] and addressees:
            is_only = len(addressees) == 1 and bool(self._candidates[VENDOR][0].evidence)
            evidence = (Evidence.ONLY_CANDIDATE,) if is_only else ()
            self._candidates[CUSTOMER].append(Candidate(self._mention_of(addressees[0]), evidence))

    def _unlabelled_vendor(self, free: Sequence[Span]) -> Candidate:
        senders = [span for span in free if self._recurs_as_sender(span)]
        if len(senders) == 1:
            return Candidate(self._mention_of(senders[0]), (Evidence.SENDER,))
        in_head = [span for span in free if not self.is_in_footer(span)]
        if len(in_head) == 1 and self._candidates[CUSTOMER]:
            return Candidate(self._mention_of(in_head[0]), (Evidence.ONLY_CANDIDATE,))
        if len(in_head) == 2 and not senders and self._is_letterhead(*in_head):
            return Candidate(self._mention_of(in_head[0]), (Evidence.SENDER,))
        return Candidate(self._mention_of((senders or free)[0]))

    def _is_letterhead(self, upper: Span, lower: Span) -> bool:
        """Tells whether the upper of two names is set larger, and alone has a phone or an email under it."""
        is_above = upper.phrase.box[3] < lower.phrase.box[1]
        is_larger = upper.phrase.size >= _MIN_LETTERHEAD_SIZE * lower.phrase.size
        return is_above and is_larger and self._has_contact(upper) and not self._has_contact(lower)

    def _has_contact(self, name: Span) -> bool:
        labels = map(self._survey.slots.first_label_of, self._block_of(name))
        return any(label and label.rank_for(("phone", "email", "fax")) is not None for label in labels)

    def _mention_of(self, name: Span) -> Mention:
        return self._with_second_line(Mention(name.text, name))

    def _recurs_as_sender(self, name: Span) -> bool:
        key = key_of(name.text)
        is_return_address = names.name_in_return_address(name.phrase.whole) is not None
        for phrase in self._survey.text.phrases:
            place = find_key(key, phrase.text) if phrase is not name.phrase else None
            if place is None or phrase in self._survey.in_tables:
                continue
            span = Span(phrase, *place)
            if is_return_address or names.name_in_return_address(phrase.whole):
                return True
            if (
                self.is_in_footer(span)
                and not self.is_in_footer(name)
                and span.phrase.page == name.phrase.page
            ):
                return True
            if any("account_holder" in label.ranks for label in self._survey.owners_of(span)):
                return True
        return is_return_address and not self.is_in_footer(name) and self._is_small(name.phrase)

    def _is_small(self, phrase: Phrase) -> bool:
        """Tells whether a line is in smaller type than the one under it, as above an envelope's window."""
        lower = self._survey.text.below(phrase.whole)
        return lower is not None and phrase.size < lower.size

    def _names_of_addresses(self) -> Iterator[Span]:
        """Yields, from the first page, the first line of each address and each name of a company."""
        in_blocks: set[Phrase] = set()
        for row in next(iter(self._survey.text.pages.values()), ()):
            for phrase in row:
                if phrase in self._survey.in_tables or self._survey.owners_of(phrase.whole.part(0, 1)):
                    continue
                sender = names.name_in_return_address(phrase.whole)
                if sender:
                    yield sender
                elif phrase not in in_blocks and names.may_be_name(phrase.text):
                    lines = self._address_under(phrase)
                    in_blocks.update(lines)
                    if lines or names.has_legal_form(phrase.text):
                        yield self._company_in([phrase, *lines])

    def _address_under(self, name: Phrase) -> list[Phrase]:
        """Gives the lines under a name down to the end of its address, or none if it has no address."""
        lines = list(itertools.islice(self._survey.text.block_under(name.whole), _MAX_BLOCK_LINES))
        lines = list(itertools.takewhile(lambda line: line not in self._survey.in_tables, lines))
        is_address = [names.is_address_line(line.text) and not self._is_labelled(line) for line in lines]
        if not any(is_address[:_MAX_NAME_LINES]):
            return []
        end = is_address.index(True)
        while end < len(lines) and is_address[end]:
            end += 1
        # The country may follow.
        has_country = (
            end < len(lines) and not any(is_address[end:]) and not names.has_legal_form(lines[end].text)
        )
        return lines[: end + has_country]

    def _is_labelled(self, line: Phrase) -> bool:
        label = self._survey.slots.first_label_of(line)
        return label is not None and "address" not in label.ranks

    @staticmethod
    def _company_in(block: Sequence[Phrase]) -> Span:
        """A person or a brand may stand above the company's name."""
        companies = [
            line for line in block if names.has_legal_form(line.text) and names.may_be_name(line.text)
        ]
        return (companies or block)[0].whole
