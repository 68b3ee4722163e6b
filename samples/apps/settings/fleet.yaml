# Plain YAML. A file named X_patch.yaml in an overlay is merged into X.yaml.
defaultNamespace: samples
targetCustomizations:
  # The first entry that matches a cluster is used. Dev matches none, so it gets the files as they are.
  - name: test
    clusterSelector: {matchLabels: {env: test}}
    yaml: {overlays: [test]}
  - name: prod
    clusterSelector: {matchLabels: {env: prod}}
    yaml: {overlays: [prod]}
