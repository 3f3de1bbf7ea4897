title: dspark-mini
author: The dspark-mini developers
copyright: "2027"
only_build_toc_files: true
exclude_patterns: [".*", "**/.*", _build, build, dist, venv, data, tests]
execute: {execute_notebooks: "off"}
sphinx:
  recursive_update: true
  extra_extensions: [sphinx-mathjax-offline, sphinx.ext.autodoc, sphinx.ext.napoleon, sphinx.ext.viewcode]
  config:
    html_static_path: [book/_static]
    html_css_files: [book.css]
    html_search_scorer: book/_static/search_scorer.js
    html_theme_options: {navbar_persistent: []}
    autodoc_member_order: bysource
    autodoc_preserve_defaults: true
    python_use_unqualified_type_names: true
    napoleon_use_ivar: true
    myst_heading_anchors: 3
    nb_merge_streams: true
