# Installs cni-order on each node, and runs `cni-order watch` there. See docs/kubernetes.md.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cni-order
  namespace: kube-system
  labels:
    app.kubernetes.io/name: cni-order
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: cni-order
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cni-order
    spec:
      nodeSelector:
        kubernetes.io/os: linux
      # A node is NotReady until it has a network, and every node that runs pods needs the plugin.
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      hostNetwork: true
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: cni-order
          image: localhost/cni-order:0.4.0 # From scripts/image.
          imagePullPolicy: Never
          # For install.sh, and after "--" for watch, such as [--python, /opt/python/bin/python3, "--", --interval=60].
          args: []
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          # Ready once it has installed, and moved into the node's mount namespace. Until then a rollout waits.
          startupProbe:
            exec:
              command: [test, /, -ef, /proc/1/root]
            periodSeconds: 1
            failureThreshold: 600
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          volumeMounts:
            - name: host
              mountPath: /host
      volumes:
        - name: host
          hostPath:
            path: /
            type: Directory
