"""One step of one BundleDeployment, and the recording of a commit."""
