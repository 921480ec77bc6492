"""Generate docs/api.md from the docstrings: python docs/make_reference.py"""

import re
from pathlib import Path

import griffe
import griffe2md

ROOT = Path(__file__).parents[1]
SECTIONS = {
    "Samplers": [
        *("TrustSampler", "AgreementSampler", "FPLSampler", "Exp3Sampler", "ActiveBiasSampler"),
        *("UniformSampler", "Sampler", "Indexed"),
        *("integrations.lightning.SamplerCallback", "integrations.transformers.SamplerTrainer"),
    ],
    "Label audit": ["find_suspects", "Audit", "load_dataset"],
    "Label correction": ["LabelCorrector"],
    "Training": ["add_label_noise", "DenseNet40", "training.Trainer", "recipe.Recipe"],
    "Experiments": [
        *("experiments.profiles.get_profile", "experiments.profiles.Profile", "experiments.runs.TrainingRun"),
        *("experiments.own.OwnData", "experiments.grid.run_grid", "experiments.store.Store", "load_runs"),
        *("experiments.stored.stored_runs", "experiments.tables.epoch_table"),
    ],
    "Errors": ["InputError"],
}
OPTIONS = {
    "heading_level": 3,
    "line_length": 110,
    "members_order": "source",
    "show_bases": False,
    "show_if_no_docstring": False,
    "summary": False,
}


def render_reference() -> str:
    package = griffe.load("banditlib", docstring_parser="numpy", resolve_aliases=True, search_paths=[ROOT])
    parts = ["# API reference", "Generated from the docstrings by `python docs/make_reference.py`."]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names:
            options = OPTIONS | {"inherited_members": name == "Sampler"}
            parts.append(griffe2md.render_object_docs(package[name], options).strip())
    text = re.sub(r"\[([^][]+)\]\(#[^)]*\)", r"\1", "\n\n".join(parts))  # links to types outside this page
    return re.sub(r"\n{3,}", "\n\n", text.replace("```python", "```pycon")) + "\n"


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(render_reference(), "utf-8")
