# For an application's repository, whose fleet configuration is kept in another. It comments on each pull request with
# what that would do to the fleet, and needs no cluster access.
# Copy it to .github/workflows/. Set the repository variables RECONCILER_PACKAGE, to what pip should install, and
# FLEET_REPOSITORY, to the configuration's owner/name, and the secret FLEET_TOKEN to a token that can read it.
name: reconciler
on: pull_request
permissions: {contents: read, pull-requests: write}
jobs:
  preview:
    if: github.event.pull_request.head.repo.full_name == github.repository # A fork gets no secrets.
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4 # The pull request as merged, so its first parent is the base.
        with: {path: app, fetch-depth: 2, persist-credentials: false}
      - uses: actions/checkout@v4
        with:
          path: fleet
          repository: ${{ vars.FLEET_REPOSITORY }}
          token: ${{ secrets.FLEET_TOKEN }}
          persist-credentials: false
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: pip install "$PACKAGE" py-rattler && reconciler tools install
        env: {PACKAGE: "${{ vars.RECONCILER_PACKAGE }}"}
      - name: Plan # The clone's remote says which GitRepo is meant. Status 1 only means that something changes.
        working-directory: app
        run: |
          reconciler plan --config ../fleet/config.yaml --base HEAD~1 -o markdown > "$RUNNER_TEMP/plan.md" || test $? = 1
          cat "$RUNNER_TEMP/plan.md" >> "$GITHUB_STEP_SUMMARY"
      - name: Comment
        working-directory: app
        run: gh pr comment "$NUMBER" --body-file "$RUNNER_TEMP/plan.md" --edit-last --create-if-none
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
