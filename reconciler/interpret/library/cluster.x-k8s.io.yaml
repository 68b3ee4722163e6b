apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: cluster}
spec:
  target: {apiVersion: cluster.x-k8s.io/*, kind: [Cluster, Machine]}
  health:
    - {status: Suspended, when: self.spec.paused, message: it is paused}
    - {status: Degraded, when: self.status.phase == 'Failed', message: "{status.failureMessage}"}
    - {status: Progressing, condition: RollingOut}
    - {status: Progressing, when: "!(self.status.phase in ['Provisioned', 'Running'])", message: "it is {status.phase}"}
    - {status: Progressing, when: self.kind == 'Machine' && self.status.phase != 'Running', message: it has no Node yet}
    - {status: Healthy, condition: Available}  # v1beta2
    - {status: Progressing, condition: Available=False}
    - {status: Healthy, condition: Ready}  # v1beta1
    - {status: Progressing, condition: Ready=False}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: machines}
spec:
  target:
    apiVersion: "*cluster.x-k8s.io/*"
    kind: [MachineDeployment, MachineSet, MachinePool, KubeadmControlPlane]
  health:
    - {status: Suspended, when: self.spec.paused, message: it is paused}
    - {status: Degraded, when: self.status.phase == 'Failed', message: "{status.failureMessage}"}
    # In a rollout, an old machine that is ready can stand in for a new one that is not.
    - {status: Progressing, condition: RollingOut}
    - {status: Progressing, when: self.status.unavailableReplicas > 0, message: not all machines are available}
    - status: Healthy
      when: >
        cel.bind(wanted, self.spec.?replicas.orValue(1),
          has(self.status.observedGeneration)
          && self.status.?replicas.orValue(0) == wanted
          && self.status.?readyReplicas.orValue(0) >= wanted
          && self.status.?upToDateReplicas.or(self.status.?updatedReplicas).orValue(wanted) >= wanted)
    - {status: Progressing, message: not all machines are updated and ready}
