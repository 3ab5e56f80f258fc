"""Builds HTML. Text is escaped unless it is marked as `Html`, so that no name can become markup."""

import base64
import html
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dlcore.text import number, printable


class Html(str):
    """Markup that is safe as it stands."""


def join(parts: Iterable[Any]) -> Html:
    return Html("".join(part if isinstance(part, Html) else html.escape(printable(part)) for part in parts))


def tag(name: str, /, *children: Any, **attributes: Any) -> Html:
    """Builds an element. `kind` gives its CSS class."""
    pairs = "".join(
        f' {"class" if key == "kind" else key}="{html.escape(printable(value))}"'
        for key, value in attributes.items()
    )
    return Html(f"<{name}{pairs}>" + ("" if name in ("img", "meta") else f"{join(children)}</{name}>"))


def section(title: str, caption: str, *children: Any) -> Html:
    return tag("section", tag("h2", title), tag("p", caption, kind="caption"), *children)


def _cell(value: Any) -> Html:
    if isinstance(value, float | int | None):
        return tag("td", f"{value:,}" if isinstance(value, int) else number(value), kind="number")
    return tag("td", value)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Html:
    """Builds a table, with numeric columns aligned to the right."""
    rows = list(rows)
    are_numbers = [isinstance(value, float | int | None) for value in rows[0]] if rows else []
    heads = (
        tag("th", name, kind="number" if n else "") for name, n in zip(header, are_numbers, strict=False)
    )
    body = (tag("tr", *map(_cell, row)) for row in rows)
    return tag("div", tag("table", tag("thead", tag("tr", *heads)), tag("tbody", *body)), kind="scrolls")


def embedded(content: bytes, media_type: str, alt: str, **attributes: Any) -> Html:
    return tag(
        "img", src=f"data:{media_type};base64,{base64.b64encode(content).decode()}", alt=alt, **attributes
    )


def picture(pixels: np.ndarray, alt: str) -> Html:
    """Embeds uint8 pixels (1 or 3, H, W) as a PNG image."""
    from PIL import Image

    image, file = Image.fromarray(pixels[0] if len(pixels) == 1 else np.moveaxis(pixels, 0, -1)), io.BytesIO()
    image.thumbnail((224, 224))
    image.save(file, "PNG")
    return embedded(file.getvalue(), "image/png", alt, kind="pixels" if max(image.size) <= 48 else "")
