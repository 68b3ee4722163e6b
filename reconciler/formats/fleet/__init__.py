"""Fleet's format: each folder with a `fleet.yaml` is a bundle, and so is each listed path with manifests."""
