# Publishes a release when a tag such as v0.1.0 is pushed. Set these in the repository:
#
#   variables   IMAGE_REPOSITORY (as HOST/PATH), REGISTRY_USER
#   secret      REGISTRY_PASSWORD; without it, the workflow's own token is used
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  IMAGE_REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}

jobs:
  build:
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check the settings
        run: |
          : "${IMAGE_REPOSITORY:?Set this variable in the repository}"
          grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - name: Install the tools
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq buildah
          rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install --profile minimal "$rust"
          rustup default "$rust"
      - name: Build the binary and the image
        run: |
          binary=$(deploy/build-image csi-unstick)
          buildah run --isolation chroot "$(buildah from --pull-never csi-unstick)" /csi-unstick --version
          mkdir -p out files
          buildah push csi-unstick "oci-archive:out/$ARCH.oci"
          cp "$binary" LICENSE files/
          ln -s csi-unstick files/kubectl-unstick
          tar -czf "out/csi-unstick-linux-$ARCH.tar.gz" --owner=0 --group=0 -C files \
            csi-unstick kubectl-unstick LICENSE
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: out

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: out
          merge-multiple: true
      - name: Push one image for both architectures
        env:
          REGISTRY_USER: ${{ vars.REGISTRY_USER || github.actor }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          buildah login --username "$REGISTRY_USER" --password-stdin "${IMAGE_REPOSITORY%%/*}" <<<"$REGISTRY_PASSWORD"
          buildah manifest create release
          for image in out/*.oci; do
            buildah manifest add release "oci-archive:$image"
          done
          buildah manifest push --all release "docker://$IMAGE_REPOSITORY:${GITHUB_REF_NAME#v}"
      - name: Publish the binaries, the chart and their checksums
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          helm package deploy/chart --destination out
          cd out
          sha256sum -- *.tar.gz *.tgz >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes -- *.tar.gz *.tgz SHA256SUMS
