apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
data:
  greeting: hello
  logLevel: debug
