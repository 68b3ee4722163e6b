"""From a revision's bundles to the releases that one cluster should have."""
