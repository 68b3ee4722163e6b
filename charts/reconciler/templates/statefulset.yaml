{{- $name := include "reconciler.name" . }}
{{- $secrets := dict
  "git" .Values.git.existingSecret "sops" .Values.sops.existingSecret "webhook" .Values.webhook.existingSecret
  "home" .Values.pull.homeSecret "token" .Values.apiToken.existingSecret }}
{{- define "reconciler.container" -}}
{{- with .Values.image -}}
image: "{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}{{ with .digest }}@{{ . }}{{ end }}"
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
resources: {{- toYaml .Values.resources | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
{{ include "reconciler.metadata" (list . "") }}
  annotations: {{- include "reconciler.held" . | nindent 4 }}
spec:
  {{- if .Values.pull.cluster }}{{/* It must work without the home cluster, so it holds no election. */}}
  replicas: {{ min 1 .Values.replicas }}
  {{- else }}
  replicas: {{ mul .Values.shards .Values.replicas }}
  {{- end }}
  serviceName: {{ $name }}-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "reconciler.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "reconciler.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false  # A Service's RECONCILER_* variables could be taken for options.
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $field := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "reconciler.selector" . | nindent 14 }}
      {{- if not .Values.apiToken.existingSecret }}
      initContainers:
        - name: token
          {{- include "reconciler.container" . | nindent 10 }}
          command: [python, -m, reconciler.server.shared_tokens]
          args: [{{ quote .Release.Namespace }}, {{ include "reconciler.tokenSecret" . }}, /etc/reconciler/token]
          volumeMounts:
            - {name: token, mountPath: /etc/reconciler/token}
      {{- end }}
      containers:
        - name: reconciler
          {{- include "reconciler.container" . | nindent 10 }}
          args: {{- include "reconciler.arguments" . | nindent 12 }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            # As variables, these two also serve `kubectl exec ... -- reconciler status`.
            - {name: RECONCILER_STATE_DIR, value: /var/lib/reconciler/state}
            - {name: RECONCILER_TOKEN_FILE, value: /etc/reconciler/token/token}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            timeoutSeconds: 2
            failureThreshold: 360  # The first fetch of a configuration in Git may take five minutes.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: state, mountPath: /var/lib/reconciler}
            - {name: tmp, mountPath: /tmp}
            {{- range $volume, $used := merge (dict "token" true "ca" .Values.git.caBundle "config" (include "reconciler.mountsConfig" .)) $secrets }}
            {{- if $used }}
            - {name: {{ $volume }}, mountPath: /etc/reconciler/{{ $volume }}, readOnly: true}
            {{- end }}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: state
          emptyDir: {sizeLimit: {{ .Values.stateSizeLimit }}}
        - name: tmp
          emptyDir: {medium: Memory}  # Keys pass through it.
        {{- if not .Values.apiToken.existingSecret }}
        - name: token
          emptyDir: {medium: Memory}
        {{- end }}
        {{- range $volume, $secret := $secrets }}
        {{- with $secret }}
        - name: {{ $volume }}
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- end }}
        {{- if .Values.git.caBundle }}
        - name: ca
          configMap: {name: {{ $name }}-ca}
        {{- end }}
        {{- if include "reconciler.mountsConfig" . }}
        - name: config
          projected:
            defaultMode: 0440
            sources:
              {{- if .Values.config.documents }}
              - configMap: {name: {{ $name }}-config}
              {{- end }}
              {{- with .Values.config.existingConfigMap }}
              - configMap: {name: {{ quote . }}}
              {{- end }}
              {{- with .Values.config.existingSecret }}
              - secret: {name: {{ quote . }}}
              {{- end }}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
