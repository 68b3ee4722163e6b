"""A format turns a repository's files into bundles. All that follows is the same for every format."""
