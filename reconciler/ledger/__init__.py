"""The durable record, in each cluster, of what a repository has released there."""
