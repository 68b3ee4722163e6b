apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: policy}
spec:
  target: {apiVersion: kyverno.io/*, kind: [ClusterPolicy, Policy]}
  health:
    - {status: Healthy, when: self.status.ready}
    - {status: Healthy, condition: Ready, reason: Succeeded}
    - {status: Progressing, condition: Ready=False}
  status:
    fields: {ready: all, autogen: last, rulecount: merge, conditions: conditions}
