"""The ledger as it is stored on the cluster."""
