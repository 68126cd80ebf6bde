site_name: memtape
site_description: Reinforcement learning with memory
site_dir: build/site
strict: true
use_directory_urls: false # The site then opens from its files; only search needs a server.
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_symbol_type_heading: true

markdown_extensions:
  - pymdownx.superfences
  - tables
  - toc: { permalink: true, toc_depth: 3 }

nav:
  - Home: index.md
  - Start:
      - tutorial.md
      - recipes.md
      - stable-baselines3.md
      - examples.md
  - Training:
      - runs.md
      - diagnosis.md
      - tuning.md
      - replay.md
      - demonstrations.md
      - scaling.md
      - rllib.md
  - Tasks:
      - environments.md
      - simulators.md
      - items.md
      - many-agents.md
  - Models:
      - memories.md
      - writing-a-memory.md
      - inference.md
  - Reference:
      - commands.md
      - settings.md
      - api.md
      - storage.md
      - limits.md
  - Background:
      - concepts.md
      - auto.md
      - results.md
      - performance.md
      - architecture.md
