apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: gateway}
spec:
  target: {apiVersion: gateway.networking.k8s.io/*, kind: [Gateway, GatewayClass]}
  health:
    - {status: Progressing, condition: Accepted=False, reason: Pending}
    - {status: Degraded, condition: Accepted=False}
    - status: Degraded
      when: >
        self.status.listeners.exists(l, l.conditions.exists(c,
          c.type in ['Accepted', 'ResolvedRefs'] && c.status == 'False' && c.reason != 'Pending'
          && c.?observedGeneration.orValue(self.metadata.generation) >= self.metadata.generation))
      message: "a listener is refused: {status.listeners[*].conditions[status=False].message}"
    - {status: Healthy, condition: Accepted, when: self.kind == 'GatewayClass'}
    - {status: Healthy, condition: Programmed}
    - {status: Progressing, condition: Programmed=False}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: route}
spec:
  target: {apiVersion: gateway.networking.k8s.io/*, kind: "*Route"}
  health:
    # Entries for parents that the route has left can linger, so only those of this generation count.
    - status: Degraded
      when: >
        cel.bind(now, self.metadata.?generation.orValue(0), self.status.parents.exists(p, p.conditions.exists(c,
          c.?observedGeneration.orValue(now) >= now
          && c.type in ['Accepted', 'ResolvedRefs'] && c.status == 'False' && c.?reason.orValue('') != 'Pending')))
      message: "{status.parents[*].conditions[status=False].message}"
    - status: Healthy
      when: >
        cel.bind(now, self.metadata.?generation.orValue(0),
          size(self.spec.?parentRefs.orValue([])) <= size(self.?status.?parents.orValue([]).filter(p,
            p.conditions.exists(c, c.type == 'Accepted' && c.status == 'True' && c.?observedGeneration.orValue(now) >= now)
            && !p.conditions.exists(c, c.type == 'Programmed' && c.status != 'True'))))
    - {status: Progressing, message: not every parent has accepted it yet}
