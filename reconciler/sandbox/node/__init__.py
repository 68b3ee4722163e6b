"""A real Kubernetes node, with kubelet and containerd, that needs no Docker and leaves the machine as it is."""
