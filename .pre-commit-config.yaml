# The tools come from requirements.lock through make, so a commit is checked just as CI checks it.
default_install_hook_types: [pre-commit, pre-push]
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        pass_filenames: false
        files: '\.pyi?$|^(pyproject\.toml|requirements\.lock|Makefile)$'
        stages: [pre-commit]
      - id: check
        name: make check
        entry: make check
        language: system
        pass_filenames: false
        always_run: true
        stages: [pre-push]
