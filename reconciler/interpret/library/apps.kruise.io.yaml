apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: scalable}
spec:
  target: {apiVersion: apps.kruise.io/*, kind: [CloneSet, StatefulSet, UnitedDeployment]}
  health:
    - {status: Degraded, condition: FailedScale}
    - {status: Degraded, condition: FailedUpdate}
    - status: Healthy
      # A partition or OnDelete leaves Pods on the old revision on purpose.
      when: >
        cel.bind(wanted, self.spec.?replicas.orValue(1), cel.bind(strategy, self.spec.?updateStrategy,
          has(self.status.observedGeneration)
          && self.status.?availableReplicas.or(self.status.?readyReplicas).orValue(0) >= wanted
          && (strategy.?type.orValue('') == 'OnDelete'
              || self.status.?updatedReplicas.orValue(0) >= self.status.?expectedUpdatedReplicas.orValue(
                   wanted - strategy.?rollingUpdate.?partition.orValue(0)))))
    - {status: Progressing, message: not all replicas are updated and available}
  replicas:
    count: spec.replicas
    template: &templates ["spec.template[*].spec.template", spec.template]  # A UnitedDeployment wraps a workload.
  revise: spec.replicas
  dependencies:
    pods: *templates
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: clone-set}
spec:
  target: {apiVersion: apps.kruise.io/*, kind: CloneSet}
  status:
    generations: true
    fields:
      replicas: sum
      readyReplicas: sum
      availableReplicas: sum
      updatedReplicas: sum
      updatedReadyReplicas: sum
      expectedUpdatedReplicas: sum
      currentRevision: text
      updateRevision: text
      labelSelector: text
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: stateful-set}
spec:
  target: {apiVersion: apps.kruise.io/*, kind: StatefulSet}
  status:
    generations: true
    fields:
      replicas: sum
      readyReplicas: sum
      availableReplicas: sum
      currentReplicas: sum
      updatedReplicas: sum
      updatedReadyReplicas: sum
      currentRevision: text
      updateRevision: text
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: united-deployment}
spec:
  target: {apiVersion: apps.kruise.io/*, kind: UnitedDeployment}
  status:
    generations: true
    fields:
      replicas: sum
      readyReplicas: sum
      availableReplicas: sum
      unavailableReplicas: sum
      updatedReplicas: sum
      conditions: newestConditions
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: daemon-set}
spec:
  target: {apiVersion: apps.kruise.io/*, kind: DaemonSet}
  health:
    - status: Healthy
      when: >
        cel.bind(wanted, self.status.?desiredNumberScheduled.orValue(0), cel.bind(strategy, self.spec.?updateStrategy,
          has(self.status.observedGeneration)
          && self.status.?numberAvailable.orValue(0) >= wanted
          && (strategy.?type.orValue('') == 'OnDelete'
              || self.status.?updatedNumberScheduled.orValue(0) >= cel.bind(
                   held, dyn(strategy.?rollingUpdate.?partition.orValue(0)),
                   wanted - (type(held) == int ? held : (wanted * int(held.replace('%', '')) + 99) / 100)))))
    - {status: Progressing, message: not all Pods are updated and available}
  dependencies: {pods: spec.template}
  status:
    generations: true
    fields:
      desiredNumberScheduled: sum
      currentNumberScheduled: sum
      updatedNumberScheduled: sum
      numberMisscheduled: sum
      numberReady: sum
      numberAvailable: sum
      numberUnavailable: sum
      daemonSetHash: text
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: sidecar-set}
spec:
  target: {apiVersion: apps.kruise.io/*, kind: SidecarSet}
  health:
    - {status: Healthy, when: "self.status.?updatedPods.orValue(0) >= self.status.?matchedPods.orValue(0)"}
    - {status: Healthy, when: "has(self.status) && self.spec.updateStrategy.type == 'NotUpdate'"}
    - {status: Progressing, message: not all matched Pods are updated}
  replicas: {count: 0}
  retain: []
  dependencies: {pods: spec}
  status:
    fields: {matchedPods: sum, updatedPods: sum, readyPods: sum}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: broadcast-job}
spec:
  target: {apiVersion: apps.kruise.io/*, kind: BroadcastJob}
  health:
    - {status: Degraded, condition: Failed}
    - {status: Degraded, when: self.status.failed > 0, message: "{status.failed} of its Pods failed"}
    - status: Healthy
      when: self.status.desired > 0 && self.status.?active.orValue(0) + self.status.?succeeded.orValue(0) > 0
    - {status: Suspended, when: self.spec.paused}
  replicas: {count: spec.parallelism, template: spec.template}
  revise: spec.parallelism
  retain:
    - path: spec.template.metadata.labels
  dependencies: {pods: spec.template}
  status:
    fields:
      active: sum
      succeeded: sum
      failed: sum
      desired: sum
      phase: text
      conditions: outcome
      startTime: none
      completionTime: none
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: advanced-cron-job}
spec:
  target: {apiVersion: apps.kruise.io/*, kind: AdvancedCronJob}
  dependencies:
    pods: spec.template[*].spec.template
  status:
    reflectAll: true
    fields: {active: concat, type: text, lastScheduleTime: max}
