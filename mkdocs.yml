site_name: tf_hooks
docs_dir: build/pages
site_dir: build/site
exclude_docs: __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

# With these, the site and its search work from a disk, with no server and no network.
extra:
  polyfills: [site/iframe-worker.js]

plugins:
  - search
  - offline
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            members_order: source
            filters: ["!^_"]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - README.md
  - docs/tutorial.md
  - docs/recipes.md
  - Tasks:
      - docs/checkpoints.md
      - docs/failures.md
      - docs/reruns.md
      - docs/choosing_checkpoints.md
      - docs/data_position.md
      - docs/object_stores.md
      - docs/running.md
      - docs/numerics.md
      - docs/evaluation.md
      - docs/warm_start.md
      - docs/clusters.md
      - docs/parameter_servers.md
      - docs/loops.md
      - docs/tf_keras.md
      - docs/migrating.md
      - docs/dumps.md
      - docs/hooks.md
      - docs/testing.md
  - Reference:
      - docs/symptoms.md
      - docs/support.md
      - docs/keras.md
      - docs/cli.md
      - docs/api.md
      - docs/formats.md
      - docs/performance.md
      - CHANGELOG.md
  - For contributors:
      - docs/architecture.md
      - CONTRIBUTING.md
