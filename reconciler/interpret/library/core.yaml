apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: service}
spec:
  target: {apiVersion: v1, kind: Service}
  retain:
    - path: spec.clusterIP
    - path: spec.healthCheckNodePort
  status:
    fields: {loadBalancer.ingress: addresses}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: pod}
spec:
  target: {apiVersion: v1, kind: Pod}
  replicas: {count: 1, template: spec}
  retain:
    - path: spec.nodeName
    - path: spec.serviceAccountName
    - path: spec.volumes
    - path: spec.containers[*].volumeMounts
    - path: spec.initContainers[*].volumeMounts
  dependencies: {pods: spec}
  status:
    reflectAll: true
    fields:
      phase: [Failed, Pending, Running, Succeeded]
      containerStatuses: concat
      initContainerStatuses: concat
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: claim}
spec:
  target: {apiVersion: v1, kind: PersistentVolumeClaim}
  retain:
    - path: spec.volumeName
  status:
    reflectAll: true
    fields:
      phase: [Lost, Pending, Bound]
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: volume}
spec:
  target: {apiVersion: v1, kind: PersistentVolume}
  retain:
    - path: spec.claimRef
  status:
    reflectAll: true
    fields:
      phase: [Failed, Pending, Available, Bound, Released]
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: service-account}
spec:
  target: {apiVersion: v1, kind: ServiceAccount}
  retain:
    - {path: secrets, merge: true, overridesGit: true}
    - {path: imagePullSecrets, merge: true, overridesGit: true}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: token}
spec:
  target: {apiVersion: v1, kind: Secret}
  retain:
    - path: data
      onlyIf: {type: kubernetes.io/service-account-token}
