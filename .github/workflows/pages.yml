# Publishes the site. In the repository's settings, set the source of Pages to "GitHub Actions".
name: Pages

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: pages

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: read
      pages: read
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: quarto-dev/quarto-actions/setup@v2
        with:
          version: 1.9.38
      - id: pages
        uses: actions/configure-pages@v5
      - run: make docs # also reads GITHUB_REPOSITORY
        env:
          SITE_URL: ${{ steps.pages.outputs.base_url }}
      - uses: actions/upload-pages-artifact@v3
        with:
          path: _docs
      - uses: actions/upload-artifact@v4
        with:
          name: notebooks
          path: _docs/notebooks

  deploy:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v4

  # Colab opens notebooks only from GitHub. This branch holds the site's copies, and each build replaces it.
  colab:
    needs: deploy
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: notebooks
          path: ${{ runner.temp }}/notebooks
      - name: Push the notebooks
        run: |
          git switch --orphan colab
          cp "$RUNNER_TEMP"/notebooks/*.ipynb .
          git add ./*.ipynb
          git -c user.name=github-actions -c user.email=github-actions@users.noreply.github.com commit -m "Lessons for Colab, from $GITHUB_SHA"
          git push --force origin colab
