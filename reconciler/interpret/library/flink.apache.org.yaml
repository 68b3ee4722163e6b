apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: deployment}
spec:
  target: {apiVersion: flink.apache.org/*, kind: FlinkDeployment}
  health:
    - {status: Healthy, when: "self.status.jobStatus.state in ['RUNNING', 'FINISHED']"}
    # The operator cancels a job to upgrade it too. Only a stop that the spec asks for is an end.
    - status: Healthy
      when: >
        self.status.jobStatus.state in ['CANCELLING', 'CANCELED', 'SUSPENDED']
        && self.status.?reconciliationStatus.?state.orValue('') != 'UPGRADING'
    - {status: Degraded, when: "self.status.error != ''", message: "{status.error}"}
    - status: Degraded
      when: self.status.jobManagerDeploymentStatus == 'ERROR' || self.status.jobStatus.state in ['FAILING', 'FAILED']
      message: the job or its manager failed
    # A session cluster has no job of its own.
    - {status: Healthy, when: "!has(self.spec.job) && self.status.lifecycleState == 'STABLE'"}
  status:
    fields:
      clusterInfo: last
      error: last
      jobManagerDeploymentStatus: last
      jobStatus: last
      lifecycleState: last
      observedGeneration: last
      reconciliationStatus: last
      taskManager: last
