"""A GitOps daemon that keeps Kubernetes clusters equal to a Git repository."""
