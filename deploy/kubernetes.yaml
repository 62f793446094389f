# Three agents. First build and push the image of deploy/Dockerfile, and create the secret:
#   kubectl create secret generic tidemark --from-env-file=tidemark.env
# with TIDEMARK_URI, TIDEMARK_REPO, TIDEMARK_PASSWORD and the store's keys in that file.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tidemark
spec:
  replicas: 3
  selector:
    matchLabels: { app: tidemark }
  template:
    metadata:
      labels: { app: tidemark }
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: tidemark }
      containers:
        - name: agent
          image: tidemark:latest # Replace with the name that you pushed.
          args: [agent, --listen, "0.0.0.0:9217", --log-format, json, --require-encryption]
          envFrom:
            - secretRef: { name: tidemark }
          ports:
            - { name: metrics, containerPort: 9217 }
          # /live fails only for a stuck agent. One that has lost MongoDB goes on by itself once it is back.
          livenessProbe:
            httpGet: { path: /live, port: metrics }
            initialDelaySeconds: 120
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: { path: /health, port: metrics }
          resources:
            requests: { cpu: 500m, memory: 512Mi }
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
