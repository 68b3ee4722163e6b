"""How everything stands, as plain data for the API, the page and the command line."""
