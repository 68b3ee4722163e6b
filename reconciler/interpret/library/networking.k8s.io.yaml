apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: ingress}
spec:
  target: {apiVersion: networking.k8s.io/*, kind: Ingress}
  dependencies:
    references:
      - kind: Secret
        name: spec.tls[*].secretName
  status:
    reflectAll: true
    fields: {loadBalancer.ingress: addresses}
