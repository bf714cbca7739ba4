site_name: rlguard
site_dir: build-site
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Start:
      - index.md
      - One line for any loop: guard.md
      - My loss is NaN: nan.md
      - Python: python.md
      - C++: cpp.md
  - Your trainer:
      - TRL and verl: adapters.md
      - Their functions as our calls: trainers.md
      - Classic RL: classic.md
      - Episodes: episodes.md
      - Many ranks: distributed.md
      - A loss of your own: extending.md
  - Reference:
      - laws.md
      - operations.md
      - step.md
      - vocabulary.md
      - sentinel.md
      - Python API: reference/python.md
      - C++ API: reference/cpp.md
  - Measurements: [speed.md, accuracy.md, backends.md]
  - Development: [CONTRIBUTING.md, building.md, architecture.md, CHANGELOG.md]
not_in_nav: /cpp_api/

hooks: [packaging/site_pages.py]
markdown_extensions: [tables, pymdownx.superfences, pymdownx.highlight]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            docstring_style: null
            extensions: [packaging/site_docstrings.py]
            filters: ["!^_"]
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            line_length: 100
  - mkdoxy:
      projects:
        cpp_api:
          src-dirs: include/rlguard
          doxy-cfg:
            RECURSIVE: false
            JAVADOC_AUTOBRIEF: true
            EXCLUDE_SYMBOLS: rlguard::detail
            MACRO_EXPANSION: true
            PREDEFINED: RLGUARD_API=
