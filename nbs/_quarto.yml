project:
  type: website

filters: [links.lua]

format:
  html:
    # The site loads nothing from another host: no web font, no MathJax and no script loader.
    theme: [cosmo, theme.scss]
    html-math-method: mathml
    filters: [no_cdn.lua]
    css: styles.css
    toc: true
    code-overflow: wrap
    tbl-colwidths: false
    grid:
      body-width: 950px

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.qmd
      - guide/installing.qmd
      - tutorials/quickstart.ipynb
      - section: Tutorials
        contents:
          - tutorials/own_code.ipynb
          - tutorials/own_loop.ipynb
          - tutorials/transfer.ipynb
          - tutorials/imbalance.ipynb
          - tutorials/study.ipynb
          - tutorials/segmentation.ipynb
          - tutorials/exit_heads.ipynb
          - tutorials/diffusion.ipynb
          - tutorials/synthetic.ipynb
          - tutorials/spiking.ipynb
      - section: Data
        contents:
          - guide/data.qmd
          - guide/downloads.qmd
          - guide/tables.qmd
      - section: Training
        contents:
          - guide/options.ipynb
          - guide/training.qmd
          - guide/fine_tuning.qmd
          - guide/imbalance.qmd
          - guide/own_code.qmd
          - guide/tasks.qmd
          - guide/own_loop.qmd
      - section: Running jobs
        contents:
          - guide/runs.qmd
          - guide/panels.qmd
          - guide/sweeps.qmd
          - guide/resume.qmd
          - guide/machines.qmd
          - guide/cli.qmd
      - section: Results
        contents:
          - guide/scores.qmd
          - guide/studies.qmd
          - guide/predicting.qmd
          - guide/export.qmd
      - section: Other recipes
        contents:
          - guide/regression.qmd
          - guide/segmentation.qmd
          - guide/exit_heads.qmd
          - guide/diffusion.qmd
          - guide/latent.qmd
          - guide/spiking.qmd
          - guide/fid.qmd
      - section: The project
        contents:
          - guide/figures.qmd
          - guide/papers.qmd
          - guide/architecture.qmd
          - guide/contributing.qmd
      - section: Modules
        contents:
          - api/00_index.ipynb
          - api/01_errors.ipynb
          - api/02_moved.ipynb
          - { section: utils, contents: api/utils/*.ipynb }
          - { section: metrics, contents: api/metrics/*.ipynb }
          - { section: options, contents: api/options/*.ipynb }
          - { section: runs, contents: api/runs/*.ipynb }
          - { section: usercode, contents: api/usercode/*.ipynb }
          - { section: data, contents: [api/data/*.ipynb, api/data/layouts/*.ipynb, api/data/tables/*.ipynb] }
          - { section: models, contents: api/models/*.ipynb }
          - { section: diffusion, contents: api/diffusion/*.ipynb }
          - { section: training, contents: api/training/*.ipynb }
          - { section: reports, contents: api/reports/*.ipynb }
          - { section: recipes, contents: api/recipes/*.ipynb }
          - { section: loops, contents: api/loops/*.ipynb }
          - { section: classification, contents: [api/classification/*.ipynb, api/classification/exit_heads/*.ipynb] }
          - { section: generative, contents: [api/generative/*.ipynb, api/generative/diffusion/*.ipynb] }
          - { section: segmentation, contents: api/segmentation/*.ipynb }
          - { section: studies, contents: api/studies/*.ipynb }
          - { section: api, contents: api/api/*.ipynb }
          - { section: worker, contents: api/worker/*.ipynb }
          - { section: panels, contents: api/panels/*.ipynb }
          - { section: cli, contents: api/cli/*.ipynb }
          - api/03_dunder_main.ipynb

metadata-files: [nbdev.yml]
