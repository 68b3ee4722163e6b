"""What every layer needs: the work queue, the clock, tasks, HTTP, outside programs, logs and metrics."""
