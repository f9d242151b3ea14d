"""Scores the output of `parse` against what is known of its pages. See docs/accuracy.md."""

import argparse
import functools
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fastdeploy_vl import FastDeployVLError
from tools.accuracy import (
    baseline,
    comparison,
    facts,
    fields,
    icdar,
    invoices,
    poppler,
    recording,
    tables,
    words,
    zugferd,
)

_PAGE_MODEL = "ibm-granite/granite-docling-258M"


class _Measure(NamedTuple):
    """One way to score a folder."""

    suffix: str  # The names of the files that hold its truth end in this.
    # Given the folders of pages and of output, this yields lines, of which the last has the totals.
    report: Callable[[Path, Path], Iterator[str]]
    help: str

    def applies_to(self, pages: Path) -> bool:
        return any(pages.glob(f"*{self.suffix}"))


_MEASURES = {
    "facts": _Measure(facts.SUFFIX, facts.report, "count the facts in NAME.tests.json that hold"),
    "tables": _Measure(tables.SUFFIX, tables.report, "give the adjacency F1 against NAME.cells.json"),
    "words": _Measure(words.SUFFIX, words.report, "find pages that differ from pdftotext without a flag"),
    "fields": _Measure(fields.SUFFIX, fields.report, "compare extracted fields with NAME.fields.json"),
}


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.accuracy", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    scoring = {"score": "apply every measure for which the folder has the truth"}
    scoring.update({name: measure.help for name, measure in _MEASURES.items()})
    for name, help_text in scoring.items():
        command = commands.add_parser(name, help=help_text)
        command.add_argument("pages", type=_folder, help="the documents, with their truth beside them")
        command.add_argument("output", type=_folder, help="the folder that parse wrote")

    command = commands.add_parser("compare", help="time and score several readers, one after the other")
    command.add_argument("pages", type=_folder)
    command.add_argument("output", type=Path, help="it gets a new folder for each reader")
    command.add_argument("--readers", nargs="+", choices=comparison.READERS, default=comparison.READERS)
    command.add_argument("--model", default=_PAGE_MODEL, help="by default %(default)s")
    command.add_argument("--flags", type=shlex.split, default=[], help="for parse, as in --flags='--dpi 200'")
    command.add_argument("--peers", default=sys.executable, metavar="PYTHON", help="it has the other tools")

    command = commands.add_parser("icdar", help="write pages and cells from ICDAR 2013's table competition")
    command.add_argument("competition", type=_folder, help="your copy, with NAME.pdf and NAME-str.xml")
    command.add_argument("pages", type=Path, help="the folder to write")

    command = commands.add_parser("invoices", help="write invented invoices with their true fields")
    command.add_argument("folder", type=Path, help="it gets the folders pdfs and scans")
    command.add_argument("--count", type=int, default=invoices.DEFAULT_COUNT, help="by default %(default)s")
    command.add_argument("--seed", type=int, default=0, help="another seed gives other invoices")

    command = commands.add_parser("zugferd", help="write pages and fields from the ZUGFeRD corpus")
    command.add_argument("corpus", type=_folder, help="your checkout of github.com/ZUGFeRD/corpus")
    command.add_argument("pages", type=Path, help="the folder to write")

    command = commands.add_parser("baseline", help="write the PDFs' own text, to be scored like an output")
    command.add_argument("pages", type=_folder)
    command.add_argument("output", type=Path, help="a new folder")

    command = commands.add_parser("record", help="write a model's replies to NAME.replies.json, for tests")
    command.add_argument("pdfs", type=Path, nargs="+")
    command.add_argument("--model", default=_PAGE_MODEL, help="by default %(default)s")
    command.add_argument("--server", metavar="URL", help="ask this server, and load no weights")
    return parser


def _score(names: Sequence[str], pages: Path, output: Path) -> Iterator[str]:
    """Yields the report of the named measures: the lines about single documents, and then all the totals."""
    applicable = [name for name in names if _MEASURES[name].applies_to(pages)]
    if not applicable:
        wanted = " or ".join(f"NAME{_MEASURES[name].suffix}" for name in names)
        raise ValueError(f"{pages} has no {wanted}")

    totals = []
    for name in applicable:
        if name == "words" and len(applicable) > 1 and not poppler.is_installed():
            totals.append(f"Words were not compared: {poppler.MISSING}")
            continue
        *details, total = _MEASURES[name].report(pages, output)
        totals.append(total)
        yield from details
        yield ""
    yield from totals


def _totals(pages: Path, output: Path) -> list[str]:
    """Gives the totals of every measure that applies, for one reader of the `compare` command.

    "words" applies to any folder with PDFs. But it needs pdftotext, and our JSON, which no other tool writes.
    """
    names = [name for name, measure in _MEASURES.items() if measure.applies_to(pages)]
    if not (any(output.glob("*.json")) and poppler.is_installed()):
        names.remove("words")
    return [list(_MEASURES[name].report(pages, output))[-1] for name in names]


def _run(args: argparse.Namespace) -> Iterable[str | Path]:
    """Gives the lines of a report, or the paths of the files that a command writes."""
    match args.command:
        case "compare":
            setup = comparison.Setup(args.model, args.flags, args.peers)
            score = functools.partial(_totals, args.pages)
            return comparison.compare(args.pages, args.output, args.readers, setup, score)
        case "icdar":
            return icdar.write_pages(args.competition, args.pages)
        case "invoices":
            return invoices.write_invoices(args.folder, args.count, args.seed)
        case "zugferd":
            return zugferd.write_pages(args.corpus, args.pages)
        case "baseline":
            return baseline.write_text_layers(args.pages, args.output)
        case "record":
            return recording.record(args.pdfs, args.model, args.server)
        case "score":
            return _score(list(_MEASURES), args.pages, args.output)
        case measure:
            return _score([measure], args.pages, args.output)


def main(arguments: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(arguments)
    try:
        for line in _run(args):
            print(line, flush=True)
    except (FastDeployVLError, OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
