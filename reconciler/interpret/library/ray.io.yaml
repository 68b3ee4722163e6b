apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: pods}
spec:
  target: {apiVersion: ray.io/*, kind: [RayCluster, RayJob, RayService]}
  dependencies:
    pods:
      - spec.headGroupSpec.template
      - spec.workerGroupSpecs[*].template
      - spec[*].headGroupSpec.template
      - spec[*].workerGroupSpecs[*].template
      - spec.submitterPodTemplate
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: cluster}
spec:
  target: {apiVersion: ray.io/*, kind: RayCluster}
  health:
    - {status: Suspended, condition: RayClusterSuspended}
    - {status: Degraded, condition: ReplicaFailure}
    - {status: Degraded, condition: RayClusterReplicaFailure}
    - status: Healthy
      condition: RayClusterProvisioned
      when: self.status.conditions.exists(c, c.type == 'HeadPodReady' && c.status == 'True')
    - {status: Progressing, condition: HeadPodReady=False}
  status:
    reflectAll: true
    copySingle: true
    fields:
      conditions: concat
      readyWorkerReplicas: sum
      availableWorkerReplicas: sum
      desiredWorkerReplicas: sum
      minWorkerReplicas: sum
      maxWorkerReplicas: sum
      desiredCPU: quantity
      desiredGPU: quantity
      desiredTPU: quantity
      desiredMemory: quantity
      lastUpdateTime: max
      endpoints: first
      head: first
      state: first
      stateTransitionTimes: first
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: job}
spec:
  target: {apiVersion: ray.io/*, kind: RayJob}
  health:
    - status: Degraded
      when: >
        self.status.jobDeploymentStatus in ['Failed', 'ValidationFailed']
        || self.status.jobDeploymentStatus == 'Complete' && self.status.jobStatus in ['FAILED', 'STOPPED']
      message: "{status.message}"
    - {status: Healthy, when: self.status.jobDeploymentStatus == 'Running'}
    - {status: Healthy, when: self.status.jobDeploymentStatus == 'Complete' && self.status.jobStatus == 'SUCCEEDED'}
    - {status: Suspended, when: self.status.jobDeploymentStatus == 'Suspended'}
  status:
    reflectAll: true
    copySingle: true
    fields:
      jobDeploymentStatus:
        [Failed, ValidationFailed, Retrying, Suspending, Suspended, Waiting, Initializing, Running, Complete]
      jobStatus: [FAILED, STOPPED, PENDING, RUNNING, SUCCEEDED]
    accompany: {reason: jobDeploymentStatus, message: jobDeploymentStatus}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: service}
spec:
  target: {apiVersion: ray.io/*, kind: RayService}
  health:
    - {status: Healthy, condition: Ready}
    - {status: Progressing, condition: Ready=False}
  status:
    reflectAll: true
    copySingle: true
    fields:
      conditions: concat
      numServeEndpoints: sum
      lastUpdateTime: max
      observedGeneration: max
      serviceStatus: last
      activeServiceStatus: first
      pendingServiceStatus: first
