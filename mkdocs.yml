site_name: jaxref
site_description: The float64 reference for language models, in functional JAX
site_dir: build/site
use_directory_urls: false
strict: true
hooks: [docs/building.py]
exclude_docs: |
  building.py
  __pycache__/
not_in_nav: source/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # or every page would fetch fonts from another host
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 4
      # The anchors that GitHub makes, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search:
      separator: '[\s\-.,:()]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [., training]
          options:
            allow_inspection: false  # the build reads the source, and imports nothing
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Overview: overview.md
  - Compared with other tools: compared.md
  - Glossary: glossary.md
  - Checking:
      - guides/check-an-engine.md
      - guides/make-a-dump.md
      - guides/bring-up-a-model.md
      - guides/check-a-server.md
      - guides/check-rollouts.md
      - guides/check-a-drafter.md
      - guides/check-a-kernel.md
      - guides/check-gradients.md
      - guides/round-like-an-engine.md
  - Using a model:
      - guides/run-a-model.md
      - guides/read-images.md
      - guides/look-inside.md
      - guides/take-gradients.md
      - guides/evaluate.md
      - guides/bake.md
      - guides/train.md
      - guides/train-a-lora.md
      - guides/many-devices.md
  - Notebooks:
      - notebooks/1-look-inside.md
      - notebooks/2-a-hybrids-memory.md
      - notebooks/3-find-a-bug.md
      - notebooks/4-check-a-kernel.md
      - notebooks/5-what-quantisation-costs.md
      - notebooks/6-bake-a-skill.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/equations.md
      - reference/sites.md
      - reference/models.md
      - reference/quantised.md
      - reference/data.md
      - reference/baking.md
      - reference/verdicts.md
      - reference/causes.md
      - reference/servers.md
      - reference/kernel-verdicts.md
      - reference/ops.md
      - reference/arithmetic.md
  - The project:
      - performance.md
      - architecture.md
      - contributing.md
      - changelog.md
