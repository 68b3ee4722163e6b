# A Helm chart in this folder. A cluster's values are laid over values.yaml.
defaultNamespace: samples
helm:
  releaseName: shop
targetCustomizations:
  - name: test
    clusterSelector: {matchLabels: {env: test}}
    helm:
      values: {title: Test shop}
  - name: prod
    clusterSelector: {matchLabels: {env: prod}}
    helm:
      values: {title: The shop, replicas: 2}
