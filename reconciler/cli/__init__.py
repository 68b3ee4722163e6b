"""The command line, which parses arguments and prints results. Other packages do the work."""
