"""Taking one bundle through its hooks, groups and waves."""
