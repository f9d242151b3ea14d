"""Records a model's reply to each whole page of a PDF, so that tests can replay it without the model."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from fastdeploy_vl.documents.backends.asking import Asker
from fastdeploy_vl.documents.model import open_model
from fastdeploy_vl.documents.options import ReadingOptions, plan_reading
from fastdeploy_vl.documents.sources.opening import open_pages
from fastdeploy_vl.models.recipe import Ending

SUFFIX = ".replies.json"


def record(pdfs: Iterable[Path], model: str, server: str | None) -> Iterator[Path]:
    """Writes NAME.replies.json beside each PDF, and yields its path. The model must read pages whole."""
    plan = plan_reading(model, ReadingOptions(server=server, read="model"))
    with open_model(plan) as opened:
        for pdf in pdfs:
            recording = {"model": model, "pages": list(_replies(pdf, opened.asker(), plan.dpi))}
            path = pdf.with_suffix(SUFFIX)
            path.write_text(json.dumps(recording, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
            yield path


def _replies(pdf: Path, asker: Asker, dpi: int) -> Iterator[dict[str, str]]:
    with open_pages(pdf, dpi) as pages:
        for number in range(1, pages.count + 1):
            page = pages.render(number)
            [question] = asker.recipe.questions(page, page.box)
            answer = asker.ask(question)
            finish_reason = "stop" if answer.ending is Ending.COMPLETE else "length"
            yield {"text": answer.text, "finish_reason": finish_reason}
