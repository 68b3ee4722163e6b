"""When each cluster may take a release."""
