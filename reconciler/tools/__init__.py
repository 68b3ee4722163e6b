"""Outside programs such as helm: finding, installing and running them."""
