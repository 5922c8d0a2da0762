"""One self-contained HTML page: a derivation, a picture of the forward process, and the generated kernels."""

from __future__ import annotations

import base64
import html
import io

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from dmmc.compiler import compile
from dmmc.display import spelling, web
from dmmc.display.document import Document
from dmmc.errors import Error
from dmmc.language.generator import Generator
from dmmc.language.product import Product
from dmmc.picture import picture
from dmmc.runtime.model import Model

_BACK_ENDS = {"triton": "Triton", "numba": "Numba", "torch": "PyTorch"}
_CAPTION = (
    "The forward process, from a few points: the law of a site's first coordinate at each time, darker where it is "
    "denser. Time is on a square-root scale."
)
_STYLE = """
body { max-width: 52rem; margin: 2rem auto; padding: 0 1rem; font: 1.05rem/1.55 Georgia, serif; color: #1b1f24; }
h1, h2, summary { font-family: system-ui, sans-serif; overflow-wrap: anywhere; }
h2 { margin-top: 2.2rem; font-size: 1.2rem; border-bottom: 1px solid #d8dee4; }
math { font-family: "Latin Modern Math", "STIX Two Math", "Cambria Math", "DejaVu Math TeX Gyre", math; }
.equations { display: grid; grid-template-columns: auto auto; gap: .55rem .1rem; padding: .4rem 0; overflow-x: auto;
  justify-content: safe center; align-items: baseline; font-size: 1.1em; }
.equations span:nth-child(odd) { text-align: right; }
figure { margin: 1.5rem 0; }
figure img { display: block; width: min(100%, 36rem); margin: auto; }
figcaption { font-size: .9rem; color: #57606a; overflow-wrap: anywhere; }
summary { cursor: pointer; margin: .4rem 0; }
.highlight pre { padding: .8rem; overflow-x: auto; font-size: .78rem; }
"""


def page(generator: Generator | Product, derivation: Document) -> str:
    parts = generator.parts if isinstance(generator, Product) else {"": generator}
    figures, kernels = [], []
    for name, part in parts.items():
        label = html.escape(f"{spelling.printable(name)}: ") if name else ""
        kernels.append(f"<h2>{label}Generated kernels</h2>")
        try:
            model = compile(part, backend="torch")  # a picture is over before Numba has compiled
            figures.append(_figure(model, label))
            kernels.append(_kernels(model))
        except Error as error:  # a declaration with an unspecified schedule still has its formulas
            kernels.append(f"<p>There are none, and there is no picture. {html.escape(str(error))}</p>")
    title, style = html.escape(derivation.title), _STYLE + HtmlFormatter().get_style_defs(".highlight")
    head = [
        '<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; """
        """style-src 'unsafe-inline'">""",
        f"<title>{title}</title>",
        f"<style>{style}</style>",
    ]
    body = [f"<h1>{title}</h1>", *figures, web.render(derivation), *kernels]
    return "\n".join(
        ["<!DOCTYPE html>", '<html lang="en">', "<head>", *head, "</head>", "<body>", *body, "</body>", "</html>\n"]
    )


def _figure(model: Model, label: str) -> str:
    image = io.BytesIO()
    picture(model).savefig(image, format="png", dpi=240, metadata={"Software": None})
    source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
    return f'<figure><img alt="The forward process" src="{source}"><figcaption>{label}{_CAPTION}</figcaption></figure>'


def _kernels(model: Model) -> str:
    listings = (
        f"<details><summary>{title}</summary>{highlight(model.source(name), PythonLexer(), HtmlFormatter())}</details>"
        for name, title in _BACK_ENDS.items()
    )
    return (
        f"<p>Noising, loss and step, for a network that predicts <code>{model.predict}</code>.</p>{''.join(listings)}"
    )
