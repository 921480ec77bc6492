# The tools are those of the active environment, so the hooks and CI use the same versions.
repos:
  - repo: local
    hooks:
      - { id: ruff-check, name: ruff check, entry: ruff check --fix, language: system, types_or: [python, jupyter] }
      - { id: ruff-format, name: ruff format, entry: ruff format, language: system, types_or: [python, jupyter] }
      - { id: mypy, name: mypy, entry: mypy, language: system, files: ^banditlib/, pass_filenames: false }
      - { id: imports, name: import layers, entry: lint-imports, language: system, files: ^banditlib/, pass_filenames: false }
