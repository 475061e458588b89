# bprobe on every node, serving the tables of one script to Prometheus. docs/kubernetes.md explains it.
apiVersion: v1
kind: Namespace
metadata:
  name: bprobe
  labels:
    # The two stricter levels forbid hostPID and these capabilities.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: probes
  namespace: bprobe
data:
  probes.bt: |
    tracepoint:sched:sched_process_exec
    {
      @execs[namespace, pod, container] = count();
    }
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bprobe
  namespace: bprobe
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: bprobe
  template:
    metadata:
      labels:
        app.kubernetes.io/name: bprobe
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # The node's processes, and through /proc/1/root its cgroups and its runtimes' state.
      hostPID: true
      # bprobe never calls the API server.
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
        # An image holds one architecture. With the arm64 one, write arm64 here.
        kubernetes.io/arch: amd64
      containers:
        - name: bprobe
          image: localhost/bprobe:0.1.0
          args: [run, /etc/bprobe/probes.bt, --pod, "*", --listen, "0.0.0.0:9464"]
          env:
            - name: BPROBE_CACHE
              value: /tmp/cache
          ports:
            - name: metrics
              containerPort: 9464
          readinessProbe:
            httpGet:
              path: /healthz
              port: metrics
          resources:
            requests:
              cpu: 20m
              memory: 64Mi
            limits:
              memory: 1Gi
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [SYS_ADMIN, SYS_PTRACE, DAC_READ_SEARCH]
            seccompProfile:
              type: RuntimeDefault
            # The default profiles forbid reading the files of other processes.
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
          volumeMounts:
            - name: probes
              mountPath: /etc/bprobe
              readOnly: true
            - name: tracefs
              mountPath: /sys/kernel/tracing
            - name: scratch
              mountPath: /tmp
      volumes:
        - name: probes
          configMap:
            name: probes
        - name: tracefs
          hostPath:
            path: /sys/kernel/tracing
            type: Directory
        - name: scratch
          emptyDir: {}
