apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: job}
spec:
  target: {apiVersion: batch/*, kind: Job}
  replicas:
    count: math.least([self.spec.?parallelism.orValue(1), ?self.spec.?completions])
    template: spec.template
  revise: spec.parallelism
  retain:
    - path: spec.selector.matchLabels
    - path: spec.template.metadata.labels
  dependencies: {pods: spec.template}
  status:
    fields: {active: sum, succeeded: sum, failed: sum, conditions: outcome, startTime: min, completionTime: finish}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: cron-job}
spec:
  target: {apiVersion: batch/*, kind: CronJob}
  dependencies: {pods: spec.jobTemplate.spec.template}
  status:
    reflectAll: true
    fields: {active: concat, lastScheduleTime: max, lastSuccessfulTime: max}
