apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: cluster}
spec:
  target: {apiVersion: postgresql.cnpg.io/*, kind: Cluster}
  health:
    - {status: Suspended, condition: cnpg.io/hibernation}
    - status: Suspended
      when: self.metadata.annotations['cnpg.io/reconciliationLoop'] == 'disabled'
      message: its reconciliation is turned off
    - {status: Healthy, when: self.status.phase == 'Cluster in healthy state'}
    - status: Degraded
      when: self.status.phase.matches('(?i)unrecoverable|cannot|invalid|unable to|failed|user action')
      message: "{status.phase}"
    - {status: Progressing, when: has(self.status.phase), message: "{status.phase}"}
  status:
    fields: {instances: sum, readyInstances: sum}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: backup}
spec:
  target: {apiVersion: postgresql.cnpg.io/*, kind: Backup}
  health:
    - {status: Healthy, when: self.status.phase == 'completed'}
    - {status: Degraded, when: "self.status.phase in ['failed', 'walArchivingFailing']", message: "{status.error}"}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: database}
spec:
  target: {apiVersion: postgresql.cnpg.io/*, kind: [Database, Publication, Subscription]}
  health:
    - {status: Healthy, when: self.status.applied}
    - {status: Degraded, when: "!self.status.applied", message: "{status.message}"}
