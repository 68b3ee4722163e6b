"""Generated charts, deployed by reconciler and by the real helm, which must give the same objects."""
