# A tag such as v0.2.0 publishes that version. The index has to list this workflow, with the
# environment "pypi", as a trusted publisher of the project; no token is stored.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    name: Test and build
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pipx run build
      - name: The tag, the package and the changelog name one version
        run: |
          version=${GITHUB_REF_NAME#v}
          ls "dist/mlxpool-$version.tar.gz"
          grep -Fx "__version__ = \"$version\"" mlxpool/__init__.py
          grep -E "^## $version( |$)" CHANGELOG.md
      - run: bash .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
          if-no-files-found: error

  # Only this job may ask for a token, and it runs none of the project's code.
  publish:
    name: Publish
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
