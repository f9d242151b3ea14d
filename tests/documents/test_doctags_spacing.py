"""Tests that granite-docling's text is spaced as people write it, and still means the same."""

import random
import re
import unicodedata
from xml.etree import ElementTree

import pytest
from latex2mathml.converter import convert

from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.models.recipe import Answer
from fastdeploy_vl.models.smolvlm.doctags import read_doctags
from fastdeploy_vl.models.smolvlm.spacing import tidy_latex
from fastdeploy_vl.server.rendering import html_of


def text_of(tag, content):
    [element], _ = read_doctags(Answer(f"<{tag}>{content}</{tag}>"), (0, 0, 500, 500))
    return element.text


@pytest.mark.parametrize(
    ("spaced", "expected"),
    [
        (r"h ( t ) = h _ { 0 } + \frac { R } { 2 }", r"h(t) = h_0 + \frac{R}{2}"),
        (r"\alpha x = - 1 0 0 . 5", r"\alpha x = -100.5"),
        (r"x _ { 1 0 } ^ { n + 1 } y _ { 1 } 0", r"x_{10}^{n+1} y_{1} 0"),
        (r"\text { a  b } \ x \, d x", r"\text{ a  b }\ x\,dx"),
        (r"f ( a , b ) < 1 , 0 0 0", "f(a, b) < 1,000"),
        (r"\frac 1 2 3 + x ^ 2 3", r"\frac 1 2 3 + x^2 3"),
        (r"a \\ [ b ]", r"a \\ [b]"),
        ("a % b c\n+ d", "a % b c\n+ d"),
        (r"\left ( \mathrm { d } x \right )", r"\left(\mathrm{d} x\right)"),
    ],
)
def test_formulas(spaced, expected):
    assert text_of("formula", spaced) == expected
    assert tidy_latex(expected) == expected


@pytest.mark.parametrize(
    ("tag", "content", "expected"),
    [
        ("text", "If $x _ { i } = 1$ then m$^ { 2 }$", "If $x_i = 1$ then m$^{2}$"),
        ("text", "From $5 a day to $9", "From $5 a day to $9"),
        ("otsl", "<fcel>$x ^ { 2 }$<fcel>好 。<nl>", "<table><tr><td>$x^2$</td><td>好。</td></tr></table>"),
        ("text", "九点开门 , 六点关门 。 请 \uff08 安静 \uff09", "九点开门,六点关门。请\uff08安静\uff09"),
        ("text", "Yes, 문을 연다, 그리고 (a) 中 b", "Yes, 문을 연다, 그리고 (a) 中 b"),
        ("checkbox_unselected", "☒ Sesame", "- [x] Sesame"),
        ("checkbox_selected", "□ Milk", "- [ ] Milk"),
        ("checkbox_selected", "Walnuts", "- [x] Walnuts"),
        ("ordered_list", "<list_item>a) Open</list_item>", "- a) Open"),
    ],
)
def test_other_elements(tag, content, expected):
    assert text_of(tag, content) == expected


def test_an_upright_letter_stays_upright_on_the_web_page():
    formula = Element("Formula", text_of("formula", r"\mathrm { d } x"), None)
    assert '<mi mathvariant="normal">d</mi>' in html_of(formula)


ATOMS = [*"abeimnptx0123.,+-=<|!", r"\alpha", r"\times", r"\sin", r"\infty", r"\,", "\\ ", r"\%", r"\quad"]
TEMPLATES = [
    "x _ { # }",
    "a ^ { # }",
    r"\sum _ { # } ^ { # }",
    "y ^ 2",
    "f '",
    "1 0 ^ { # }",
    r"\frac { # } { # }",
    r"\frac 1 2",
    r"\sqrt [ 3 ] { # }",
    r"\left ( # \right )",
    r"\{ # \}",
    r"\mathbf { # }",
    r"\hat { # }",
    r"\text { a b }",
    r"\text {if } #",
    r"\begin{matrix} # & # \\ # & # \end{matrix}",
]


def random_formula(generator, depth):
    terms = []
    for _ in range(generator.choice([1, 1, 2, 4, 6])):
        term = generator.choice(TEMPLATES if depth and generator.random() < 0.4 else ATOMS)
        while "#" in term:
            term = term.replace("#", random_formula(generator, depth - 1), 1)
        terms.append(term)
    return " ".join(terms)


def meaning(node):
    """Returns MathML as nested lists. Braces around one thing are no group, and a number is its digits."""
    tag = node.tag.rpartition("}")[2]
    if tag != "mtext" and re.fullmatch(r"[\d.]+", node.text or ""):
        return list(node.text)
    if node.text and unicodedata.name(node.text[0], "").startswith("MATHEMATICAL BOLD"):
        # The converter has two spellings of a bold letter.
        return [(tag, {"mathvariant": "bold"}, unicodedata.normalize("NFKC", node.text), [])]
    children = [meaning(child) for child in node]
    if tag in ("mrow", "mtd"):
        children = [part for child in children for part in child]
    if tag in ("msup", "msub", "msubsup") and len(children[0]) > 1:
        # A script on a number stands at its last digit.
        *leading_digits, last_digit = children[0]
        return [*leading_digits, (tag, node.attrib, node.text, [[last_digit], *children[1:]])]
    if tag == "mrow" and len(children) == 1:
        return children
    return [(tag, node.attrib, node.text, children)]


@pytest.mark.parametrize("seed", range(4))
def test_the_mathml_stays_the_same(seed):
    generator = random.Random(seed)
    changed_count = 0
    for _ in range(250):
        spaced = random_formula(generator, depth=2)
        tidied = tidy_latex(spaced)
        try:
            before = convert(spaced)
        except Exception:  # Some random formulas are invalid, such as one with two superscripts.
            continue
        after = convert(tidied)
        assert meaning(ElementTree.fromstring(before)) == meaning(ElementTree.fromstring(after)), (
            spaced,
            tidied,
        )
        changed_count += tidied != spaced
    assert changed_count > 150
