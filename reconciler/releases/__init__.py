"""From a commit's bundles to the release that each cluster is to get."""
