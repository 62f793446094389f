# One restore, shared among eight pods. First build and push the image of deploy/Dockerfile, and create the secret:
#   kubectl create secret generic tidemark-restore --from-env-file=restore.env
# with TIDEMARK_TARGET_URI, TIDEMARK_REPO, TIDEMARK_PASSWORD and the store's keys in that file.
# The restore is finished when the Job is complete. It needs Kubernetes 1.29 or later.
apiVersion: batch/v1
kind: Job
metadata:
  name: tidemark-restore
spec:
  completionMode: Indexed
  # For another number of parts, change these two and PARTS below.
  completions: 8
  parallelism: 8
  # A part that is started again goes on where it stopped.
  backoffLimitPerIndex: 6
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # Wrong usage and refusals would only come again.
      - action: FailJob
        onExitCodes: { containerName: part, operator: In, values: [2, 4] }
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
  template:
    metadata:
      labels: { app: tidemark-restore }
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      # Each part should have a network link of its own.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: tidemark-restore }
      containers:
        - name: part
          image: tidemark:latest # Replace with the name that you pushed.
          # Kubernetes counts from 0, and parts from 1.
          command: [sh, -c, 'exec tidemark restore --part "$((JOB_COMPLETION_INDEX + 1))/$PARTS" --run "$RUN" "$@"', tidemark]
          # More flags of `restore` go here, such as --users, or --drop and --yes.
          args: [--log-format, json]
          env:
            - { name: PARTS, value: "8" }
            - name: RUN
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']" }
          envFrom:
            - secretRef: { name: tidemark-restore }
          resources:
            requests: { cpu: "2", memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: spill, mountPath: /tmp }
      volumes:
        - { name: spill, emptyDir: {} }
