site_name: offline-rl
site_description: Offline and imitation reinforcement learning, from recorded data to a deployed policy.
site_dir: build/site
use_directory_urls: false  # so that the site also opens from disk
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the reader's own fonts, so that no page contacts another host
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
      toggle: {icon: material/weather-sunny, name: Switch to light mode}
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, navigation.top, search.highlight]
extra_css: [site.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The anchors of GitHub and of editors, so that one link serves the site and the checkout.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

hooks: [tools/site_hooks.py]
watch: [offline_rl, examples]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false, warn_missing_types: false}
            filters: ["!^_"]
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_labels: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home:
      - Overview: index.md
      - installation.md
  - Tutorials:
      - tutorials/logs.md
      - tutorials/demonstrations.md
      - tutorials/robot.md
  - How-to guides:
      - Data:
          - recording.md
          - datasets.md
          - tables.md
          - layouts.md
          - lerobot.md
          - ros.md
          - curation.md
      - Training:
          - training.md
          - runs.md
          - sweeps.md
          - vector-environments.md
          - scaling.md
          - deployment.md
      - Learning from logs:
          - improve.md
          - offline.md
          - bandits.md
      - Learning in a simulator:
          - demonstrations.md
          - goals.md
      - Robots:
          - teleoperation.md
          - cameras.md
          - tasks.md
          - judging.md
          - corrections.md
      - Your own code:
          - models.md
          - custom-losses.md
          - policies.md
          - extending.md
      - Other libraries:
          - stable-baselines3.md
          - rllib.md
  - Reference:
      - Python API:
          - reference/data.md
          - reference/training.md
          - reference/policies.md
          - reference/models.md
          - reference/extending.md
      - Commands and files:
          - reference/commands.md
          - options.md
          - metrics.md
          - format.md
          - checks.md
      - Measurements:
          - results.md
          - speed.md
      - Releases:
          - repository/CHANGELOG.md
  - Design:
      - architecture.md
      - repository/CONTRIBUTING.md
