data:
  logLevel: warning
