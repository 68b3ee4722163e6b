apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: notebook}
spec:
  target: {apiVersion: kubeflow.org/*, kind: Notebook}
  health:
    - {status: Suspended, when: "'kubeflow-resource-stopped' in self.metadata.annotations", message: it is stopped}
    - {status: Healthy, when: has(self.status.containerState.running)}
    - status: Healthy
      when: >
        cel.bind(end, self.status.containerState.terminated,
          end.?exitCode.orValue(0) == 0 && !(end.?reason.orValue('') in ['Error', 'OOMKilled', 'ContainerCannotRun']))
    - {status: Progressing, when: "self.status.containerState.waiting.reason in ['ContainerCreating', 'PodInitializing']"}
    - {status: Degraded, when: size(self.status.containerState) > 0, message: "{status.containerState[*].reason}"}
  replicas: {count: 1, template: spec.template}
  status:
    copySingle: true
    fields: {readyReplicas: sum, containerState: last, conditions: newestConditions}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: training}
spec:
  target: {apiVersion: kubeflow.org/*, kind: [PyTorchJob, TFJob, MPIJob]}
  health:
    - {status: Degraded, condition: Failed}
    - {status: Healthy, condition: Succeeded}
    - {status: Healthy, condition: Running}
    - {status: Suspended, condition: Suspended}
  dependencies:
    pods:
      - spec.pytorchReplicaSpecs[*].template
      - spec.tfReplicaSpecs[*].template
      - spec.mpiReplicaSpecs[*].template
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: framework-job}
spec:
  target: {apiVersion: kubeflow.org/*, kind: [PyTorchJob, TFJob]}
  components: >
    cel.bind(roles, self.kind == 'TFJob' ? self.spec.tfReplicaSpecs : self.spec.pytorchReplicaSpecs,
      roles.map(role, role).sort().map(role, {
        'name': role.lowerAscii(),
        'replicas': roles[role].?replicas.orValue('') == '' ? dyn(1) : roles[role].replicas,
        ?'template': roles[role].?template}))
  status:
    reflectAll: true
    fields: {replicaStatuses: merge, conditions: outcome, startTime: min, completionTime: finish, lastReconcileTime: max}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: mpi-job}
spec:
  target: {apiVersion: kubeflow.org/*, kind: MPIJob}
  components: >
    cel.bind(roles, self.spec.mpiReplicaSpecs,
      roles.filter(role, has(roles[role].template)).sort().map(role, {
        'name': role,
        'replicas': roles[role].?replicas.orValue('') == '' ? dyn(role == 'Worker' ? 0 : 1) : roles[role].replicas,
        'template': roles[role].template}))
  status:
    copySingle: true
    fields:
      replicaStatuses.Launcher.active: sum
      replicaStatuses.Launcher.succeeded: sum
      replicaStatuses.Launcher.failed: sum
      replicaStatuses.Worker.active: sum
      replicaStatuses.Worker.succeeded: sum
      replicaStatuses.Worker.failed: sum
      conditions: newestConditions
      startTime: min
      completionTime: finish
      lastReconcileTime: max
