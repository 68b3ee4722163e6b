apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: job}
spec:
  target: {apiVersion: batch.volcano.sh/*, kind: Job}
  health:
    - {status: Healthy, when: "self.status.state.phase in ['Running', 'Completing', 'Completed']"}
    - {status: Suspended, when: "self.status.state.phase in ['Aborting', 'Aborted']", message: it was aborted}
    - status: Degraded
      when: self.status.state.phase in ['Failed', 'Terminating', 'Terminated']
      message: it is {status.state.phase}
  components: >
    lists.range(size(self.spec.tasks)).map(i, cel.bind(task, self.spec.tasks[i], {
      'name': task.?name.orValue('') != '' ? task.name : 'task-' + string(i),
      'replicas': task.?minAvailable.or(task.?replicas).orValue(1),
      ?'template': task.?template}))
  status:
    copySingle: true
    fields:
      minAvailable: count
      pending: count
      running: count
      succeeded: count
      failed: count
      terminating: count
      unknown: count
      retryCount: count
      taskStatusCount: merge
      controlledResources: merge
      version: max
      runningDuration: longest
      state.phase: [Failed, Terminated, Aborted, Running]
      conditions: concat
    accompany: {state: state.phase}
