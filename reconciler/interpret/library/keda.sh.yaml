apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: scaler}
spec:
  target: {apiVersion: keda.sh/*, kind: [ScaledObject, ScaledJob]}
  health:
    - {status: Degraded, condition: Ready=False}
    - {status: Degraded, condition: Fallback}
    - {status: Suspended, condition: Paused}
    - {status: Healthy, condition: Ready}
