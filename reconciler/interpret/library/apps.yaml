apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: scalable}
spec:
  target: {apiVersion: apps/*, kind: [Deployment, StatefulSet, ReplicaSet]}
  replicas: {count: spec.replicas, template: spec.template}
  revise: spec.replicas
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: workload}
spec:
  target: {apiVersion: apps/*, kind: [Deployment, StatefulSet, ReplicaSet, DaemonSet]}
  dependencies:
    pods: spec.template
    except:
      - kind: PersistentVolumeClaim
        name: spec.volumeClaimTemplates[*].metadata.name
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: deployment}
spec:
  target: {apiVersion: apps/*, kind: Deployment}
  retain:
    - path: spec.replicas
      overridesGit: true
      onlyIf:
        metadata.labels['resourcetemplate.karmada.io/retain-replicas']: "true"
  status:
    generations: true
    fields:
      {replicas: sum, updatedReplicas: sum, readyReplicas: sum, availableReplicas: sum, unavailableReplicas: sum}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: stateful-set}
spec:
  target: {apiVersion: apps/*, kind: StatefulSet}
  status:
    generations: true
    fields: {replicas: sum, updatedReplicas: sum, readyReplicas: sum, availableReplicas: sum, currentReplicas: sum}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: replica-set}
spec:
  target: {apiVersion: apps/*, kind: ReplicaSet}
  status:
    generations: true
    fields: {replicas: sum, readyReplicas: sum, availableReplicas: sum}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: daemon-set}
spec:
  target: {apiVersion: apps/*, kind: DaemonSet}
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
