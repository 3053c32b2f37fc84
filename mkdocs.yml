site_name: normscope
site_dir: out/manual
use_directory_urls: false  # So that the site opens from a folder, with no server.
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
hooks: [docs/site/pages.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions: [pymdownx.highlight, pymdownx.superfences, {toc: {permalink: true}}]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/site/docstrings.py]
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_", "!^(forward|extra_repr)$"]
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Start:
      - README.md
      - docs/guide.md
      - docs/glossary.md
  - Models and inputs:
      - docs/checkpoints.md
      - docs/families.md
      - docs/input.md
      - docs/twins.md
  - Look inside a model:
      - docs/explore.md
      - docs/heads.md
      - docs/analyses.md
      - docs/ff-maps.md
  - Intervene:
      - docs/patching.md
      - docs/steering.md
      - docs/circuits.md
      - docs/layers.md
      - docs/norms.md
  - Train small models:
      - docs/norm-lab.md
  - Use the results:
      - docs/results.md
      - docs/figures.md
      - docs/speed.md
      - docs/scale.md
      - docs/limits.md
  - Findings:
      - docs/findings.md
      - docs/findings/ln-free.md
      - docs/findings/attention.md
      - docs/findings/sinks.md
      - docs/findings/circuits.md
      - docs/findings/steering.md
      - docs/findings/ff-maps.md
      - docs/findings/layer-order.md
      - docs/findings/norm-placement.md
      - docs/findings/dyt.md
      - docs/reproduce.md
  - Reference:
      - reference/analyses.md
      - reference/interp.md
      - CHANGELOG.md
  - For contributors:
      - docs/contributors/architecture.md
      - docs/contributors/formats.md
      - docs/contributors/removal.md
