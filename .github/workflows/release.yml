# For the tag v1.2.3, publishes the Swift package as the branch swiftpm-1.2.3, and MLX's frameworks with the release.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  swift-package:
    runs-on: xcode-27
    timeout-minutes: 60
    env:
      GH_TOKEN: ${{ github.token }}
      CMAKE_BUILD_PARALLEL_LEVEL: 2
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Write the package
        run: make swift-package FRAMEWORKS_URL="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME"
      - name: Upload the frameworks
        run: |
          gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --verify-tag --notes "See CHANGELOG.md."
          gh release upload "$GITHUB_REF_NAME" build/*.xcframework.zip
      - name: Build the package with them
        run: swift build --package-path build/swift-package --scratch-path "$RUNNER_TEMP/swift"
      - name: Push the branch
        working-directory: build/swift-package
        run: |
          rm -rf Package.resolved .swiftpm
          git init --quiet --initial-branch "swiftpm-${GITHUB_REF_NAME#v}"
          git add --all
          git -c user.name="github-actions[bot]" -c user.email="github-actions[bot]@users.noreply.github.com" \
            commit --quiet --message "Publish the Swift package of $GITHUB_REF_NAME" --message "Written from $GITHUB_SHA."
          gh auth setup-git
          git push "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" HEAD
