"""One cluster: ledger, diff, order, apply, prune and drift."""
