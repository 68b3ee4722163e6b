"""Pure decisions: which clusters get a bundle, with which options, and what may be pruned."""
