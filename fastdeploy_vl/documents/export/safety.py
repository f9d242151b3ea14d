"""Makes a model's Markdown harmless, whichever renderer reads it.

Renderers disagree about where math and code end. So no rule here depends on that for safety: outside code
that all of them recognise, nothing is left that could open a tag or an unsafe link.
"""

import re

from fastdeploy_vl.core.tables import INLINE_TAGS

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\x85\u2028\u2029]")
_FENCED = re.compile(r"^```([\w+#.-]*)[ \t]*\n(.*?)\n```[ \t]*$", re.MULTILINE | re.DOTALL)
_FENCE = re.compile(r"`{3,}|~{3,}")
_CLOSING_FENCE = re.compile(r"^```[ \t]*$", re.MULTILINE)
_MATH = re.compile(r"(?<!\\)(\$\$[^$]+\$\$|\$[^$\n]+\$)")
_SPAN = re.compile(r"(`[^`\n]+`)")
_TAG = re.compile(rf"<(?!/?(?:{'|'.join(INLINE_TAGS)}) ?/?>)(?=[^\s=<])", re.IGNORECASE)
_LINK = re.compile(r"(?<=\])(?:\((?!https?://|mailto:|#)|:)|(?<=!)\[")
# Commands with which MathJax and KaTeX make links, load things or set attributes.
_ACTIVE = re.compile(
    r"\\(href|url|require|style|class|cssId|unicode|mmlToken|includegraphics|html[A-Z][a-z]+)(?![a-zA-Z])"
)


def safe_markdown(text: str) -> str:
    """It also ends outside any code block, so that it cannot affect what follows."""
    pieces = split_fenced(_plain(text))
    blocks = [_safe_prose(pieces[0])]
    for language, code, prose in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        fence = "`" * max(3, *(len(run) + 1 for run in ["", *re.findall("`+", code)]))
        # To a renderer with math, an earlier $$ may make this no code block, and this one end that math.
        blocks += [
            f"{fence}{language}\n{safe_math(code) if '$$' in code else code}\n{fence}",
            _safe_prose(prose),
        ]
    return "\n\n".join(block.strip("\n") for block in blocks if block.strip())


def split_fenced(text: str) -> list[str]:
    """Prose, and then for each code block its language, its code and the prose after it."""
    end = max(
        (fence.end() for fence in _CLOSING_FENCE.finditer(text)), default=0
    )  # or each opening searches on
    *pieces, last = _FENCED.split(text[:end])
    return [*pieces, last + text[end:]]


def safe_math(latex: str) -> str:
    """Adds spaces, which mean nothing to LaTeX."""
    spaced = _LINK.sub(r" \g<0>", re.sub(r"<(?=[^\s=])", "< ", _plain(latex)))
    return _ACTIVE.sub(r"\\mathrm{\1}", _FENCE.sub(lambda run: " ".join(run[0]), spaced))


def safe_text(text: str) -> str:
    """Uses character references, which Markdown and HTML both show as the character."""
    for pattern in (_TAG, _LINK, _FENCE):
        text = pattern.sub(lambda match: "".join(map(_reference, match[0])), text)
    return _ACTIVE.sub(r"\\mathrm{\1}", text)


def safe_inline(text: str) -> str:
    pieces = _MATH.split(_plain(text))
    done = "".join(safe_math(piece) if index % 2 else piece for index, piece in enumerate(pieces))
    return safe_text(done)  # finds nothing more to do within the math


def _safe_prose(text: str) -> str:
    return "\n\n".join(map(_safe_paragraph, text.split("\n\n")))


def _safe_paragraph(text: str) -> str:
    """Code spans stay as they are, unless something in the paragraph could take one of their backticks."""
    pieces = _SPAN.split(text)
    if re.search(r"[$\\|\]]|``|~~~|://|www\.", text) or any("`" in piece for piece in pieces[::2]):
        return safe_inline(text)
    return "".join(
        piece if index % 2 else _TAG.sub("&lt;", piece + "`")[:-1] for index, piece in enumerate(pieces)
    )


def _plain(text: str) -> str:
    return _CONTROLS.sub(" ", text.replace("\r\n", "\n").replace("\r", "\n"))


def _reference(character: str) -> str:
    return "&lt;" if character == "<" else f"&#{ord(character)};"
