# For `reconciler run --config config.yaml`. Each context is one in the daemon's kubeconfig.
apiVersion: reconciler.gitops/v1
kind: Cluster
metadata: {name: dev, labels: {env: dev}}
spec: {context: dev}
---
apiVersion: reconciler.gitops/v1
kind: Cluster
metadata: {name: test, labels: {env: test}}
spec: {context: test}
---
apiVersion: reconciler.gitops/v1
kind: Cluster
metadata: {name: prod, labels: {env: prod}}
spec: {context: prod}
---
apiVersion: reconciler.gitops/v1
kind: GitRepo
metadata: {name: samples}
spec:
  repo: https://git.example.org/samples.git  # Wherever you push this folder.
  paths: [apps]
  targets:
    - clusterSelector: {}  # Every cluster.
