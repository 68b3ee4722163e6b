"""The part that a process plays in a fleet."""

from reconciler.api.config import Cluster
from reconciler.kube.fence import Fence


class Role:
    """That of a process on its own. Replicas, shards and pull mode each narrow it."""

    fence: Fence | None = None  # Checked before each write to a cluster.
    serves_all = True  # Of the clusters that its decisions concern.

    def leads(self) -> bool:
        """Whether it decides rollouts and placement, and sends notifications."""
        return True

    def reaches(self, cluster: Cluster) -> bool:
        """Whether it should have the cluster's credentials."""
        return not cluster.spec.pull

    def serves(self, cluster: Cluster) -> bool:
        """Of those that it reaches."""
        return True

    def hears_of(self, cluster: Cluster) -> bool:
        return not cluster.spec.pull
