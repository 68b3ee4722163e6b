# A Helm chart in this folder. A cluster's values are laid over values.yaml.
defaultNamespace: samples
helm:
  releaseName: shop
rolloutStrategy:
  # A change goes to dev first. The other clusters form a last partition, which waits until dev is healthy.
  partitions:
    - name: canary
      clusterSelector: {matchLabels: {env: dev}}
  progressDeadline: 15s  # Short for the demo's sake. Real Pods need minutes.
  autoRollback: true
targetCustomizations:
  - name: test
    clusterSelector: {matchLabels: {env: test}}
    helm:
      values: {title: Test shop}
  - name: prod
    clusterSelector: {matchLabels: {env: prod}}
    helm:
      values: {title: The shop, replicas: 2}
