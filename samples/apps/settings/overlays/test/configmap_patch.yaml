data:
  logLevel: info
