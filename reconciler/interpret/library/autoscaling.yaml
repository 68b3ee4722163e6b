apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: autoscaler}
spec:
  target: {apiVersion: autoscaling/*, kind: HorizontalPodAutoscaler}
  status:
    fields: {currentReplicas: sum, desiredReplicas: sum}
