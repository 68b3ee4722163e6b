{{/* A StatefulSet's name may have 52 characters, and the daemon adds suffixes of its own. */}}
{{- define "reconciler.name" -}}
{{- $name := contains "reconciler" .Release.Name | ternary .Release.Name (print .Release.Name "-reconciler") | replace "." "-" -}}
{{- if gt (len $name) 40 -}}
{{- $name = print (trunc 33 $name) "-" (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- regexMatch "^[0-9]" $name | ternary (print "r" $name) $name -}}
{{- end }}

{{- define "reconciler.selector" -}}
app.kubernetes.io/name: reconciler
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "reconciler.labels" -}}
{{ include "reconciler.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the root and a suffix for the name. Ends in the labels, so that more can follow. */}}
{{- define "reconciler.metadata" -}}
{{- $root := first . -}}
metadata:
  name: {{ include "reconciler.name" $root }}{{ last . }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels: {{- include "reconciler.labels" $root | nindent 4 }}
{{- end }}

{{/* A daemon that deploys its own chart cannot undo the loss of these objects, so it deletes them only on approval. */}}
{{- define "reconciler.held" -}}
reconciler.gitops/allow-deletion: "false"
{{- end }}

{{- define "reconciler.tokenSecret" -}}
{{ .Values.apiToken.existingSecret | default (print (include "reconciler.name" .) "-token") }}
{{- end }}

{{- define "reconciler.confinedTo" -}}
{{ .Values.rbac.namespace | default .Release.Namespace }}
{{- end }}

{{- define "reconciler.mountsConfig" -}}
{{ with .Values.config }}{{ if or .documents .existingConfigMap .existingSecret }}true{{ end }}{{ end }}
{{- end }}
