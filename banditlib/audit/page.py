"""The findings as HTML, for the notebook, the panel and report.html. Every value is escaped."""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from banditlib.audit import reasons
from banditlib.audit.answers import State
from banditlib.audit.identity import format_cells
from banditlib.audit.loading import Dataset, images, names

if TYPE_CHECKING:
    from banditlib.audit.findings import Findings

MAX_CARDS = 100
_LARGE_SIDE, _SMALL_SIDE, _MIN_JPEG_SIDE = 1000, 160, 96  # pixels
_TEMPLATES = Environment(
    loader=PackageLoader("banditlib.audit"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True, repr=False)
class Html:
    """Displayed by Jupyter, and inserted without escaping by the templates."""

    markup: str

    def __html__(self) -> str:
        return self.markup

    _repr_html_ = __html__

    def __repr__(self) -> str:
        return "<HTML>"


def _render(template: str, **values: Any) -> Html:
    return Html(_TEMPLATES.get_template(f"{template}.html").render(values))


def render_confusion(findings: Findings) -> Html:
    counts = np.bincount(findings.labels + 1, minlength=len(findings.data.classes) + 1)[1:]
    pairs = findings.pairs()[["label", "suggested", "examples"]].to_numpy().tolist()
    return _render("confusion", names=findings.data.classes, pairs=pairs, counts=counts)


def render_cards(findings: Findings, indices: list[int], remarks: Mapping[int, str]) -> Html:
    return _render("cards", cards=[_make_card(findings, i) | {"remark": remarks.get(i)} for i in indices])


def render_report(
    findings: Findings, questions: list[int], state: State, notes: list[str], command: str
) -> Html:
    """`questions` are the rows of suspects.csv that have no answer, in order."""
    data = findings.data
    labelled = [i for i in questions if i not in state.conflicts and findings.labels[i] >= 0]
    sections = {
        "Answer these again": (list(state.conflicts), MAX_CARDS),
        "Labels to review": (labelled, MAX_CARDS),
        "Examples without a label": (np.flatnonzero(findings.labels < 0).tolist(), MAX_CARDS // 5),
    }
    return _render(
        "report",
        findings=findings,
        name=data.path.name if data.path else "your data",
        notes=list(dict.fromkeys([data.summary, *notes, *findings.notes, findings.method])),
        sections=[
            (title, len(rows), limit, render_cards(findings, rows[:limit], state.conflicts))
            for title, (rows, limit) in sections.items()
            if rows
        ],
        unmatched=state.unmatched,
        format_location=partial(format_location, data),
        command=command,
        words=[
            f"({word})" if word in map(names.normalize_name, data.classes) else word
            for word in ("keep", "skip")
        ],
    )


def get_kind(findings: Findings, index: int) -> str:
    """Why a row is listed."""
    kinds = {
        "answered": findings.checked[index],
        "no label": findings.labels[index] < 0,
        "spot check": findings.spot_check[index],
        "suspect": findings.flagged[index],
    }
    return next((name for name, applies in kinds.items() if applies), "not flagged")


def format_remarks(data: Dataset, state: State) -> dict[int, str]:
    """What the user has answered for each row, oldest first, then the uncertain answers."""
    texts = {None: "You skipped it."} | {k: f"You answered {name!r}." for k, name in enumerate(data.classes)}
    return {index: texts[label] for index, label in state.answers.items()} | state.conflicts


def format_location(data: Dataset, index: int) -> str:
    location = str(data.ids[index]) if data.id_name == "file" else f"{data.id_name} {data.ids[index]}"
    return location if data.id_values is None else f"{location} ({data.id_values[index]})"


def _make_card(findings: Findings, index: int) -> dict[str, Any]:
    data, suggested = findings.data, int(findings.suggested[index])
    label = int(data.labels[index] if findings.checked[index] else findings.labels[index])
    is_proposed = suggested not in (-1, label) and findings.can_judge and not findings.checked[index]
    classes = [k for k in (label, suggested) if k >= 0 and is_proposed]
    values = reasons.find_discriminative_values(findings, index, classes) if len(classes) == 2 else []
    has_neighbours = data.pictures is not None or data.texts or not values
    cells = format_cells(data, index, [name for name, *_ in values])
    if not data.source_table.num_columns and data.vectors is not None and data.preview_images is None:
        cells = {f"[{column}]": f"{value:.4g}" for column, value in enumerate(data.vectors[index, :100])}
    return _make_example(data, index, _LARGE_SIDE) | {
        "kind": get_kind(findings, index),
        "label": data.classes[label] if label >= 0 else None,
        "suggested": data.classes[suggested] if is_proposed else None,
        "score": findings.score[index],
        "reasons": values,
        "similar": {
            data.classes[k]: [
                _make_example(data, i, _SMALL_SIDE) for i in reasons.find_nearest_members(findings, index, k)
            ]
            for k in classes
            if has_neighbours
        },
        "cells": cells,
    }


def _make_example(data: Dataset, index: int, side: int) -> dict[str, Any]:
    """`image` is a data URL, "" if the file is unreadable, or None if the data has no images."""
    image = (
        None
        if data.preview_images is None
        else _encode_image(Image.fromarray(data.preview_images[index]), side)
    )
    try:
        image = _load_image(data.pictures, index, side) if data.pictures else image
    except OSError:
        image = ""
    return {
        "location": format_location(data, index),
        "image": image,
        "texts": [data.table[n][index] for n in data.texts],
    }


@lru_cache(1024)
def _load_image(pictures: images.Pictures, index: int, side: int) -> str:
    return _encode_image(pictures.open(index, side * 2 // 3), side)


def _encode_image(image: Image.Image, side: int) -> str:
    image.thumbnail((side, side))
    image.save(buffer := io.BytesIO(), image_format := "png" if max(image.size) < _MIN_JPEG_SIDE else "jpeg")
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
