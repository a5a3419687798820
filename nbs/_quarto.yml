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
    left:
      - { text: Manual, href: index.qmd }
      - text: Modules
        menu:
          - { text: dltoolkit, href: api/00_index.ipynb }
          - { text: utils, href: api/utils/01_messages.ipynb }
          - { text: migrations, href: api/migrations/01_names.ipynb }
          - { text: metrics, href: api/metrics/00_index.ipynb }
          - { text: options, href: api/options/01_training.ipynb }
          - { text: runs, href: api/runs/01_events.ipynb }
          - { text: usercode, href: api/usercode/01_parts.ipynb }
          - { text: data, href: api/data/00_index.ipynb }
          - { text: models, href: api/models/01_convnets.ipynb }
          - { text: diffusion, href: api/diffusion/00_index.ipynb }
          - { text: targets, href: api/targets/01_target.ipynb }
          - { text: training, href: api/training/01_task.ipynb }
          - { text: reports, href: api/reports/01_text.ipynb }
          - { text: recipes, href: api/recipes/01_recipe.ipynb }
          - { text: evaluation, href: api/evaluation/01_predictions.ipynb }
          - { text: inference, href: api/inference/01_predictor.ipynb }
          - { text: supervised, href: api/supervised/01_recipe.ipynb }
          - { text: loops, href: api/loops/01_recipe.ipynb }
          - { text: classification, href: api/classification/01_recipe.ipynb }
          - { text: regression, href: api/regression/01_task.ipynb }
          - { text: generative, href: api/generative/02_recipe.ipynb }
          - { text: segmentation, href: api/segmentation/01_recipe.ipynb }
          - { text: studies, href: api/studies/01_held_out.ipynb }
          - { text: api, href: api/api/01_preparing.ipynb }
          - { text: worker, href: api/worker/01_agent.ipynb }
          - { text: panels, href: api/panels/01_theme.ipynb }
          - { text: cli, href: api/cli/01_commands.ipynb }
  # Quarto resolves each link of a sidebar again for every page that shows it, so each package has its own.
  sidebar:
    - id: manual
      style: floating
      collapse-level: 1
      contents:
        - index.qmd
        - reference/installing.qmd
        - section: Tutorials
          contents:
            - tutorials/quickstart.ipynb
            - tutorials/transfer.ipynb
            - tutorials/own_code.ipynb
            - tutorials/own_loop.ipynb
            - tutorials/imbalance.ipynb
            - tutorials/tuning.ipynb
            - tutorials/study.ipynb
            - tutorials/segmentation.ipynb
            - tutorials/own_target.ipynb
            - tutorials/exit_heads.ipynb
            - tutorials/diffusion.ipynb
            - tutorials/synthetic.ipynb
            - tutorials/few_masks.ipynb
            - tutorials/spiking.ipynb
        - section: How-to pages
          contents:
            - how-to/from_lightning.qmd
            - how-to/refused_download.qmd
            - how-to/resume.qmd
            - how-to/change_one_thing.qmd
            - how-to/own_loop.qmd
            - how-to/cluster.qmd
            - how-to/not_learning.qmd
            - how-to/nan_loss.qmd
            - how-to/faster.qmd
            - how-to/outside_test_set.qmd
            - how-to/compare_models.qmd
            - how-to/operating_point.qmd
            - how-to/deploy.qmd
        - section: Reference
          contents:
            - reference/options.ipynb
            - reference/cli.qmd
            - section: Data
              contents:
                - reference/data.qmd
                - reference/images.qmd
                - reference/downloads.qmd
                - reference/tables.qmd
                - reference/masks.qmd
            - section: Training
              contents:
                - reference/training.qmd
                - reference/fine_tuning.qmd
                - reference/imbalance.qmd
                - reference/own_code.qmd
                - reference/tasks.qmd
                - reference/targets.qmd
                - reference/own_loop.qmd
            - section: Running jobs
              contents:
                - reference/runs.qmd
                - reference/panels.qmd
                - reference/sweeps.qmd
                - reference/tuning.qmd
                - reference/resume.qmd
                - reference/machines.qmd
                - reference/run_folder.qmd
            - section: Results
              contents:
                - reference/scores.qmd
                - reference/studies.qmd
                - reference/predicting.qmd
                - reference/export.qmd
            - section: Other recipes
              contents:
                - reference/regression.qmd
                - reference/segmentation.qmd
                - reference/exit_heads.qmd
                - reference/diffusion.qmd
                - reference/latent.qmd
                - reference/spiking.qmd
                - reference/fid.qmd
        - section: Explanation
          contents:
            - explanation/trust.qmd
            - explanation/figures.qmd
            - explanation/papers.qmd
            - explanation/architecture.qmd
            - explanation/contributing.qmd
    - { title: dltoolkit, contents: [api/00_index.ipynb, api/01_errors.ipynb, api/02_dunder_main.ipynb] }
    - { title: utils, contents: api/utils/*.ipynb }
    - { title: migrations, contents: api/migrations/*.ipynb }
    - { title: metrics, contents: api/metrics/*.ipynb }
    - { title: options, contents: api/options/*.ipynb }
    - { title: runs, contents: api/runs/*.ipynb }
    - { title: usercode, contents: api/usercode/*.ipynb }
    - title: data
      contents:
        - auto: api/data/*.ipynb
        - { section: layouts, contents: api/data/layouts/*.ipynb }
        - { section: masks, contents: api/data/masks/*.ipynb }
        - { section: readers, contents: api/data/readers/*.ipynb }
        - { section: tables, contents: api/data/tables/*.ipynb }
    - { title: models, contents: api/models/*.ipynb }
    - { title: diffusion, contents: api/diffusion/*.ipynb }
    - { title: targets, contents: api/targets/*.ipynb }
    - { title: training, contents: api/training/*.ipynb }
    - { title: reports, contents: api/reports/*.ipynb }
    - { title: recipes, contents: api/recipes/*.ipynb }
    - { title: evaluation, contents: api/evaluation/*.ipynb }
    - { title: inference, contents: api/inference/*.ipynb }
    - { title: supervised, contents: api/supervised/*.ipynb }
    - { title: loops, contents: api/loops/*.ipynb }
    - title: classification
      contents:
        - auto: api/classification/*.ipynb
        - { section: exit_heads, contents: api/classification/exit_heads/*.ipynb }
    - title: generative
      contents:
        - auto: api/generative/*.ipynb
        - { section: diffusion, contents: api/generative/diffusion/*.ipynb }
    - { title: regression, contents: api/regression/*.ipynb }
    - { title: segmentation, contents: api/segmentation/*.ipynb }
    - { title: studies, contents: api/studies/*.ipynb }
    - { title: api, contents: api/api/*.ipynb }
    - { title: worker, contents: api/worker/*.ipynb }
    - { title: panels, contents: api/panels/*.ipynb }
    - { title: cli, contents: api/cli/*.ipynb }

metadata-files: [nbdev.yml]
