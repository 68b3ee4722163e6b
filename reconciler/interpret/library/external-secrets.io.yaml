apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: secret}
spec:
  target:
    apiVersion: external-secrets.io/*
    kind: [ExternalSecret, ClusterExternalSecret, PushSecret, SecretStore, ClusterSecretStore]
  health:
    # An older ClusterExternalSecret has these types too, and keeps the latest condition last.
    - status: Degraded
      when: >
        size(self.status.conditions) > 0 && cel.bind(last, self.status.conditions[size(self.status.conditions) - 1],
          last.type in ['NotReady', 'PartiallyReady'] && last.status == 'True')
      message: it failed in some of its namespaces
    - {status: Healthy, condition: Ready}
    - {status: Degraded, condition: Ready=False}
