"""The long-running process: schedule, HTTP and metrics."""
