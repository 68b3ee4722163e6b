apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: secret}
spec:
  target:
    apiVersion: external-secrets.io/*
    kind: [ExternalSecret, ClusterExternalSecret, PushSecret, SecretStore, ClusterSecretStore]
  health:
    - {status: Healthy, condition: Ready}
    - {status: Degraded, condition: Ready=False}
