"""Spells names, numbers and Unicode mathematics for LaTeX and for a terminal.

Whatever characters a user's name holds, it stays text: it can neither run a TeX command nor move a cursor.
"""

from __future__ import annotations

import re
import unicodedata
from decimal import Context, Decimal

import sympy as sp

from dmmc.laws.base import Statement

_SMALL = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi "
    "chi psi omega"
)
_CAPITAL = "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
_GREEK = dict(zip(f"{_SMALL} {_CAPITAL}".split(), "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", strict=True))

_MATH = {letter: f"\\{name} " for name, letter in _GREEK.items()} | {
    "ε": r"\varepsilon ", "φ": r"\varphi ", "−": "-", "·": r"\cdot ", "×": r"\times ", "½": r"\tfrac12 ",
    "∇": r"\nabla ", "∂": r"\partial ", "∫": r"\int ", "∑": r"\sum ", "∞": r"\infty ", "→": r"\to ",
    "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≲": r"\lesssim ", "∝": r"\propto ", "∈": r"\in ", "‖": r"\,\|\,",
    "…": r"\dots ", "′": "'", "²": "^2", "ᵀ": r"^\top ", "₀": "_0", "ℝ": r"\mathbb{R}", "𝔼": r"\mathbb{E}",
    "𝔏": r"\mathfrak{L}", "ŝ": r"\hat s", "∧": r"\wedge ", "∨": r"\vee ",
}  # fmt: skip
_ACCENTS = {
    "\N{COMBINING MACRON}": r"\bar ", "\N{COMBINING TILDE}": r"\tilde ", "\N{COMBINING ACUTE ACCENT}": r"\acute ",
    "\N{COMBINING GRAVE ACCENT}": r"\grave ", "\N{COMBINING CIRCUMFLEX ACCENT}": r"\hat ",
    "\N{COMBINING DIAERESIS}": r"\ddot ", "\N{COMBINING CARON}": r"\check ", "\N{COMBINING DOT ABOVE}": r"\dot ",
}  # fmt: skip
_WORDS = {"log": r"\log ", "exp": r"\exp ", "KL": r"\mathrm{KL}", "*": "^*", ":": r"\mathbin{:}"}

_IN_MATH = {c: "\\" + c for c in "#$%&_{} "} | {
    "\\": r"\backslash ", "^": r"\wedge ", "~": r"\sim ", "'": r"\prime ", "<": r"{<}", ">": r"{>}",
}  # fmt: skip
_IN_TEXT = {c: "\\" + c for c in "#$%&_{}"} | {c: f"${_IN_MATH.get(c, c)}$" for c in "\\^~<>|"}
_IN_TEXT["é"] = r"\'e"
# pdflatex has no glyph for most of Unicode, so such a character is shown by its number.
_NUMBERED = re.compile(r"\[U{\+}([0-9A-F]{4,6})\]")
_LONGEST_WORD = 24


def written(source: str) -> Statement:
    """Fixed mathematics, written once in Unicode with TeX's subscripts, for both renderers."""
    latex = re.sub(r"exp\((.*∫.*)\)$", r"exp\\left(\1\\right)", source)
    latex = re.sub(r"_{([a-z]{2,})}", r"_{\\mathrm{\1}}", latex)
    latex = re.sub(r"(?<![a-zA-Z])(?:log|exp|KL)(?![a-zA-Z])|[*:]", lambda m: _WORDS[m[0]], latex)
    latex = re.sub(f"(.)([{''.join(_ACCENTS)}])", lambda m: _ACCENTS[m[2]] + m[1], latex)
    latex = re.sub(r" (d[tyz])\b", r"\\,\1", latex)
    latex = "".join(_MATH.get(character, character) for character in latex)
    return Statement(latex.strip(), re.sub(r"(?<!\\)[{}]", "", source).replace("\\", ""))


def name(given: str) -> Statement:
    """`sigma_max` is σ with the subscript max, and `x0_1` is x with the subscripts 0 and 1."""
    parts = re.fullmatch(r"([^\W\d_]+)(\d*)((?:_[^\W_]+)*)", given)
    if parts is None or len(given) > 2 * _LONGEST_WORD:
        return _word(given)
    stem = _word(parts[1])
    subscripts = [_word(part) for part in (parts[2], *parts[3].split("_")) if part]
    if not subscripts:
        return stem
    return Statement(
        f"{stem.latex}_{{{','.join(part.latex for part in subscripts)}}}",
        f"{stem.text}_{','.join(part.text for part in subscripts)}",
    )


def _word(word: str) -> Statement:
    word = _GREEK.get(word, word)
    if word in _MATH and word.isalpha():
        return Statement(_MATH[word].strip(), word)
    if re.fullmatch("[a-zA-Z]|[0-9]+", word):
        return Statement(word, word)
    return label(word)


def label(word: str) -> Statement:
    """Upright text within a formula. Since a line cannot break there, a long one is stacked in rows."""
    rows, length = [""], 0
    for character in word:
        spelled = _IN_MATH.get(character) or (character if _is_plain(character) else _as_math(character))
        size = 8 if _NUMBERED.match(spelled) else 1
        if length + size > _LONGEST_WORD:
            rows, length = [*rows, ""], 0
        rows[-1], length = rows[-1] + spelled, length + size
    latex = r" \\ ".join(rf"\mathrm{{{row}}}" for row in rows)
    return Statement(latex if len(rows) == 1 else rf"{{\substack{{{latex} }}}}", printable(word))


def operator(word: str) -> Statement:
    return Statement(_MATH.get(word) or rf"\operatorname{{{word}}}", word)


def with_unicode(latex: str) -> str:
    """For a renderer that has every glyph. What is not printable keeps its number."""
    return _NUMBERED.sub(lambda found: c if (c := chr(int(found[1], 16))).isprintable() else found[0], latex)


def latex_text(sentence: str) -> str:
    """A plain sentence, in the ASCII that pdflatex reads without extra packages."""
    words = []
    for word in sentence.split(" "):
        spelled = [_IN_TEXT.get(c) or (c if _is_plain(c) else f"${_as_math(c)}$") for c in word]
        is_long = len(word) > _LONGEST_WORD or any(map(_NUMBERED.search, spelled))
        words.append((r"\allowbreak{}" * is_long).join(spelled))
    return " ".join(words)


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _is_plain(character: str) -> bool:
    return character.isascii() and character.isprintable()


def _as_math(character: str) -> str:
    if character in _MATH:
        return f"{{{_MATH[character].strip()}}}"
    base, *marks = list(unicodedata.normalize("NFD", character))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"{{{_ACCENTS[marks[0]]}{base}}}"
    return f"[U{{+}}{ord(character):04X}]"


def decimal(number: sp.Rational) -> Statement | None:
    """A non-negative number as a person would write it, or None if that is an integer or a fraction."""
    p, q = int(number.p), int(number.q)
    exact = Context(prec=60).divide(Decimal(p), Decimal(q)).normalize(Context(prec=60))
    digits = len(exact.as_tuple().digits)
    if q == 1:
        wanted = p >= 10**7 and digits <= 3
    elif q > 10**7:  # a float that stands for no short number
        wanted, exact = True, exact.normalize(Context(prec=6))
    else:
        wanted = digits <= (1 if p == 1 else min(7, len(str(p)) + 2)) and (q % 5 == 0 or q > 16)
    if not wanted:
        return None
    if -5 < exact.adjusted() < 7:
        return Statement(f"{exact:f}", f"{exact:f}")
    mantissa, exponent = f"{exact:e}".replace("+", "").split("e")
    scale = "" if mantissa == "1" else rf"{mantissa} \times "
    return Statement(f"{scale}10^{{{exponent}}}", f"{mantissa}e{exponent}")
