apiVersion: v2
name: reconciler
description: A GitOps daemon that keeps one Kubernetes cluster, or thousands, equal to a Git repository.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
