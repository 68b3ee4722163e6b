apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: disruption-budget}
spec:
  target: {apiVersion: policy/*, kind: PodDisruptionBudget}
  status:
    fields:
      {currentHealthy: sum, desiredHealthy: sum, expectedPods: sum, disruptionsAllowed: sum, disruptedPods: byCluster}
