{{- $cloud := include "csi-unstick.cloud" . | fromYaml -}}
{{- $values := deepCopy .Values -}}
{{- range $field := list "env" "volumes" "volumeMounts" -}}
{{- $_ := concat (get $cloud $field | default list) (get $values $field | default list) | set $values $field -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  namespace: {{ .Release.Namespace | quote }}
  {{- include "csi-unstick.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  # A surge would wait for ever where every node already has a replica.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      {{- include "csi-unstick.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "csi-unstick.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "csi-unstick.serviceAccount" . }}
      automountServiceAccountToken: true
      # A Service named csi-unstick would set variables that begin as those of our flags do.
      enableServiceLinks: false
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- range $field := list "priorityClassName" "imagePullSecrets" "nodeSelector" "tolerations" "volumes" }}
      {{- with get $values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      affinity:
        nodeAffinity:
          {{- include "csi-unstick.nodeAffinity" . | nindent 10 }}
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "csi-unstick.selector" . | nindent 18 }}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "csi-unstick.selector" . | nindent 14 }}
      securityContext:
        {{- include "csi-unstick.podSecurityContext" . | nindent 8 }}
      containers:
        - name: csi-unstick
          image: {{ include "csi-unstick.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - controller
            {{- toYaml $cloud.args | nindent 12 }}
            - --force-after={{ .Values.forceAfter }}
            - --lease-namespace={{ .Values.leaseNamespace }}
            - --node-name=$(NODE_NAME)
            {{- $host := .Values.http.host }}
            - --http-endpoint={{ contains ":" $host | ternary (printf "[%s]" $host) $host }}:{{ .Values.http.port }}
            - --log-level={{ .Values.logLevel }}
            - --log-format={{ .Values.logFormat }}
            {{- with .Values.releaseRate }}
            - --release-rate={{ . }}
            {{- end }}
            {{- with .Values.namespaces }}
            - --namespaces={{ join "," . }}
            {{- end }}
            {{- with .Values.storageClasses }}
            - --storage-classes={{ join "," . }}
            {{- end }}
            {{- if .Values.dryRun }}
            - --dry-run
            {{- end }}
            {{- if not .Values.evictPods }}
            - --evict-pods=false
            {{- end }}
            {{- if .Values.reclaimForgotten }}
            - --reclaim-forgotten
            {{- end }}
            {{- if .Values.fence.enabled }}
            - --fence
            - --fence-after={{ .Values.fence.after }}
            {{- if .Values.fence.localDisks }}
            - --fence-local-disks
            {{- end }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- with $values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- range $field := list "envFrom" "volumeMounts" "resources" }}
          {{- with get $values $field }}
          {{- dict $field . | toYaml | nindent 10 }}
          {{- end }}
          {{- end }}
          ports:
            - name: http
              containerPort: {{ .Values.http.port }}
          livenessProbe:
            httpGet:
              path: /healthz
              {{- include "csi-unstick.probeTarget" . | nindent 14 }}
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readyz
              {{- include "csi-unstick.probeTarget" . | nindent 14 }}
            periodSeconds: 5
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
