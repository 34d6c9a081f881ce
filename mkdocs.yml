site_name: popxl
site_description: Build IPU programs in Python, and run them on a CPU
use_directory_urls: false  # so that site/index.html works from disk

theme:
  name: readthedocs
  navigation_depth: 3
extra_css: [style.css]

# A strict build fails for a page that is not in the nav, and for a link that leads nowhere or out of docs/.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            preload_modules: [popxl]  # popart re-exports some of its names
            show_root_full_path: false
            show_root_toc_entry: false
            show_source: false

nav:
  - index.md
  - tutorial.md
  - Guide:
      - guide/graphs.md
      - guide/interruptions.md
      - guide/contexts.md
      - guide/ordering.md
      - guide/autodiff.md
      - guide/custom-ops.md
      - guide/tiles.md
      - guide/editing.md
      - guide/float16.md
  - Scaling:
      - guide/pipelining.md
      - guide/auto-shard.md
      - guide/tuning.md
      - guide/replication.md
      - guide/several-hosts.md
      - guide/remote-memory.md
      - guide/host-memory.md
  - Diagnosis:
      - errors.md
      - guide/testing-programs.md
      - guide/debugging.md
      - guide/watching.md
      - guide/profiling.md
      - ipu-model.md
  - popxl_addons:
      - addons/modules.md
      - addons/layers.md
      - addons/optimisers.md
      - addons/trainer.md
      - addons/transforms.md
      - addons/remote.md
      - addons/checkpoints.md
  - Other systems:
      - poptorch.md
      - pytorch.md
      - onnx.md
      - popart.md
      - poplar.md
      - differences.md
  - Reference:
      - glossary.md
      - ops.md
      - options.md
      - limits.md
      - performance.md
      - api/popxl.md
      - api/popxl_addons.md
      - api/poptorch.md
      - api/popart.md
      - api/popdist.md
  - Internals:
      - architecture.md
      - engine.md
      - adding-an-op.md
      - back-ends.md
      - loop-ir.md
      - testing.md
