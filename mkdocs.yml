site_name: tritonops
site_dir: out/site
use_directory_urls: false # so the pages also open from disk
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            filters: ["!^_", "!^(extra_repr|named_buffers)$"]
            inherited_members: true
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Guides:
      - operators.md
      - embeddings.md
      - images.md
      - text.md
      - tables.md
      - reinforcement-learning.md
      - training-loops.md
      - saving.md
  - API reference:
      - api/operators.md
      - api/embeddings.md
      - api/images.md
      - api/text.md
      - api/loader.md
      - api/replay.md
      - api/saving.md
      - api/tensors.md
  - About:
      - limits.md
      - performance.md
      - coming-from.md
      - file-format.md
      - CHANGELOG.md
  - Development:
      - CONTRIBUTING.md
      - architecture.md
      - testing.md
