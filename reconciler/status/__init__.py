"""Projections of the stores, for `status`, `explain`, metrics, notifications and the page."""
