site_name: jacobiconv-fast
site_description: Fused polynomial graph filters for PyTorch
hooks: [docs/mkdocs_hooks.py]
watch: [README.md, CHANGELOG.md, jacobiconv_fast]
exclude_docs: |
  *.py
  __pycache__/
use_directory_urls: false # Links then work without a web server.

theme:
  name: material
  font: false # The default loads fonts from the network.
  features: [content.code.copy, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            extensions: [docs/docstring_extension.py]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

# Paths are relative to the repository; see docs/mkdocs_hooks.py.
nav:
  - Home: README.md
  - Start:
      - docs/installing.md
      - docs/getting-started.md
      - docs/choosing.md
      - docs/examples.md
  - Layers:
      - docs/api.md
      - docs/drop-ins.md
      - docs/pytorch.md
      - docs/spectral.md
      - docs/scaling.md
      - docs/gpu.md
      - docs/original-code.md
  - Training:
      - docs/cli.md
      - docs/data.md
      - docs/training.md
  - Results:
      - docs/benchmarks.md
      - docs/paper.md
  - Project:
      - docs/reference.md
      - docs/compatibility.md
      - CHANGELOG.md
      - docs/kernels.md
      - docs/contributing.md
