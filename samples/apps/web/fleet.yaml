# Kustomize. Each cluster builds the folder that its entry names, and any other builds the base.
defaultNamespace: samples
kustomize: {dir: base}
targetCustomizations:
  - name: test
    clusterSelector: {matchLabels: {env: test}}
    kustomize: {dir: overlays/test}
  - name: prod
    clusterSelector: {matchLabels: {env: prod}}
    kustomize: {dir: overlays/prod}
