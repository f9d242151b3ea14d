"""The manual's pages, and the examples on them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_of(page):
    """Each one's language, code, and the reason that it gives for not being run."""
    found = re.findall(
        r"^(?:<!-- not run: (.+) -->\n)?```(\w*)\n((?s:.*?))^```", page.read_text(), re.MULTILINE
    )
    return [(language, code, reason) for reason, language, code in found]
