# Checks each pull request, and comments with what it would do to the fleet. It needs no cluster access.
# Copy it to .github/workflows/, and set the repository variable RECONCILER_PACKAGE to what pip should install.
name: reconciler
on: pull_request
permissions: {contents: read, pull-requests: write}
jobs:
  preview:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4 # The pull request as merged, so its first parent is the base.
        with: {fetch-depth: 2, persist-credentials: false}
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: pip install "$PACKAGE" py-rattler && reconciler tools install
        env: {PACKAGE: "${{ vars.RECONCILER_PACKAGE }}"}
      - run: reconciler validate --config config.yaml
      - name: Plan # Status 1 only means that something changes.
        run: |
          reconciler plan --config config.yaml --base HEAD~1 -o markdown > "$RUNNER_TEMP/plan.md" || test $? = 1
          cat "$RUNNER_TEMP/plan.md" >> "$GITHUB_STEP_SUMMARY"
      - name: Comment # A fork's token cannot, so there the step summary has to do.
        if: github.event.pull_request.head.repo.full_name == github.repository
        run: gh pr comment "$NUMBER" --body-file "$RUNNER_TEMP/plan.md" --edit-last --create-if-none
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
