apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: workflow}
spec:
  target: {apiVersion: argoproj.io/*, kind: Workflow}
  health:
    - {status: Degraded, when: "self.status.phase in ['Failed', 'Error']", message: "{status.message}"}
    - {status: Healthy, when: "self.status.phase in ['Running', 'Succeeded']"}
    - {status: Suspended, when: self.spec.suspend}
  replicas: {count: spec.parallelism, template: spec}
  revise: spec.parallelism
  retain:
    - path: spec.suspend
    - path: status
  dependencies:
    pods: spec
    references:
      - {kind: ServiceAccount, name: spec.executor.serviceAccountName}
      - kind: PersistentVolumeClaim
        name: spec.volumeClaimTemplates[*].metadata.name
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: rollout}
spec:
  target: {apiVersion: argoproj.io/*, kind: Rollout}
  health:
    - status: Progressing
      when: self.status.workloadObservedGeneration != self.metadata.annotations['rollout.argoproj.io/workload-generation']
      message: its controller has not seen this version of the workload yet
    - {status: Healthy, when: self.status.phase == 'Healthy'}
    - {status: Degraded, when: self.status.phase == 'Degraded', message: "{status.message}"}
    - {status: Suspended, when: self.status.phase == 'Paused', message: "{status.message}"}
    - {status: Progressing, when: has(self.status.message), message: "{status.message}"}
  replicas: {count: spec.replicas, template: spec.template}
  revise: spec.replicas
  dependencies: {pods: spec.template}
  status:
    fields: {replicas: sum, updatedReplicas: sum, readyReplicas: sum, availableReplicas: sum}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: analysis}
spec:
  target: {apiVersion: argoproj.io/*, kind: [AnalysisRun, Experiment]}
  health:
    - {status: Healthy, when: self.status.phase == 'Successful'}
    - {status: Degraded, when: "self.status.phase in ['Failed', 'Error']", message: "{status.message}"}
    - {status: Unknown, when: self.status.phase == 'Inconclusive', message: it was inconclusive}
