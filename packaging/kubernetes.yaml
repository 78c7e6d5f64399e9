# pagefit on every node. See docs/reference/kubernetes.md.
apiVersion: v1
kind: Namespace
metadata:
  name: pagefit
  labels:
    # It shares the node's pids, and holds capabilities.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: pagefit, namespace: pagefit}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: pagefit}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: pagefit}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: pagefit}
subjects:
  - {kind: ServiceAccount, name: pagefit, namespace: pagefit}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: pagefit, namespace: pagefit}
data:
  daemon.toml: |
    # Only the pods that ask.
    others = "ignore"
    # For the probe and for Prometheus. In an IPv6 cluster, use "[::]:9477".
    listen = "0.0.0.0:9477"
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: pagefit, namespace: pagefit}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: pagefit}
  template:
    metadata:
      labels: {app.kubernetes.io/name: pagefit}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9477"}
    spec:
      serviceAccountName: pagefit
      hostPID: true
      nodeSelector: {kubernetes.io/os: linux}
      # Pods on tainted nodes may ask too.
      tolerations: [{operator: Exists}]
      containers:
        - name: pagefit
          image: localhost/pagefit:0.2.0
          # The kubelet's folders are open to every user of the node, so pagefit makes its own in them.
          args: [daemon, --node=$(NODE), --state=/var/lib/pagefit/node]
          env:
            - {name: PAGEFIT_JOURNALS, value: /run/pagefit/node}
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: metrics, containerPort: 9477}
          livenessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
          resources:
            # It has no CPU limit, since it could be throttled while it holds another's lock.
            requests: {cpu: 20m, memory: 32Mi}
            limits: {memory: 256Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              # SYS_ADMIN is for Debian and Ubuntu, while kernel.perf_event_paranoid is above 2.
              add: [SYS_PTRACE, DAC_READ_SEARCH, PERFMON, SYS_NICE, IPC_LOCK, SYS_ADMIN]
            # The default profiles keep a container from looking into the others.
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: config, mountPath: /etc/pagefit, readOnly: true}
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
            - {name: plans, mountPath: /var/lib/pagefit}
            - {name: journals, mountPath: /run/pagefit}
      volumes:
        - {name: config, configMap: {name: pagefit}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup}}
        - {name: plans, hostPath: {path: /var/lib/pagefit, type: DirectoryOrCreate}}
        - {name: journals, hostPath: {path: /run/pagefit, type: DirectoryOrCreate}}
