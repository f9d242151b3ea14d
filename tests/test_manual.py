"""What can be told of the manual quickly. `make test-manual` runs its examples."""

import json
import re

import pytest
import yaml

from tests.manual_pages import PAGES, ROOT, examples_of

DATA_FORMATS = {"json": json.loads, "yaml": yaml.safe_load}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_is_run_unless_it_needs_a_gpu_or_sets_up(page):
    for language, code, reason in examples_of(page):
        assert reason in ("", "GPU", "set-up")
        assert language in ("sh", "python", "text") or DATA_FORMATS[language](code)
