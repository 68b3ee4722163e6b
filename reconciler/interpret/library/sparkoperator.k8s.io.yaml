apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: application}
spec:
  target: {apiVersion: sparkoperator.k8s.io/*, kind: SparkApplication}
  health:
    - {status: Healthy, when: "self.status.applicationState.state in ['RUNNING', 'SUCCEEDING', 'COMPLETED']"}
    - {status: Suspended, when: self.status.applicationState.state == 'SUSPENDED'}
    - status: Degraded
      when: self.status.applicationState.state in ['FAILING', 'FAILED', 'SUBMISSION_FAILED']
      message: "{status.applicationState.errorMessage}"
  status:
    copySingle: true
    fields:
      applicationState.state:
        [FAILED, SUBMISSION_FAILED, FAILING, INVALIDATING, RUNNING, RESUMING, SUCCEEDING, SUSPENDING, SUSPENDED,
         PENDING_RERUN, SUBMITTED, UNKNOWN]
      executorState: merge
      executionAttempts: sum
      submissionAttempts: sum
      lastSubmissionAttemptTime: latest
      terminationTime: latest
      driverInfo: none
      sparkApplicationId: none
      submissionID: none
    accompany: {applicationState: applicationState.state}
