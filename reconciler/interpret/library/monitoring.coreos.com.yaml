apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: server}
spec:
  target:
    apiVersion: monitoring.coreos.com/*
    kind: [Prometheus, PrometheusAgent, Alertmanager, ThanosRuler]
  health:
    - {status: Suspended, when: self.spec.paused, message: it is paused}
    - {status: Degraded, condition: Reconciled=False}
    - {status: Progressing, when: self.status.updatedReplicas < self.status.replicas, message: its Pods are being updated}
    - {status: Healthy, condition: Available}
    - {status: Progressing, message: not all of its Pods are available}
