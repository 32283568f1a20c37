# A cluster that has no worker until a run asks for some. It needs only Ray's own image:
#
#   kubectl create secret generic raydlio-storage --from-env-file=.env  # If you use keys.
#   kubectl apply -f cluster/kuberay/raycluster.yaml
#   kubectl port-forward service/raydlio-head-svc 8265 &
#   export RAY_AUTH_MODE=token
#   export RAY_AUTH_TOKEN=$(kubectl get secret raydlio -o jsonpath='{.data.auth_token}' | base64 -d)
#   raydlio suite --address http://127.0.0.1:8265 --data-dir s3://BUCKET/test --startup-timeout 900
apiVersion: v1
kind: ServiceAccount
metadata:
  name: raydlio
  # To reach a bucket without keys, bind this account to a role of your cloud. On EKS:
  # annotations: {eks.amazonaws.com/role-arn: ROLE_ARN}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: raydlio
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token  # KubeRay makes the token, and keeps it in a Secret named after the RayCluster.
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2  # Version 1 ignores labels.
    idleTimeoutSeconds: 120
    securityContext: &unprivileged
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # No rank runs here.
    template:
      spec:
        restartPolicy: Never
        serviceAccountName: raydlio
        securityContext: &as-ray
          runAsNonRoot: true
          runAsUser: 1000  # The image's user, and its group.
          runAsGroup: 100
          # Kubernetes may give every file of a writable volume to this group. For a volume that
          # holds data already, name the group that owns it.
          fsGroup: 100
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray-head
            image: &image rayproject/ray:2.61.0-py312
            securityContext: *unprivileged
            # Only the head needs the keys: the driver runs here, and sends them to the ranks.
            envFrom:
              - secretRef: {name: raydlio-storage, optional: true}
            env:
              - name: RAY_JOB_STOP_WAIT_TIME_S  # Time for a stopped run to save its records.
                value: "30"
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {memory: 8Gi}
  workerGroupSpecs:
    - groupName: clients
      replicas: 0
      minReplicas: 0
      maxReplicas: 64
      labels:
        pool: clients
      rayStartParams:
        num-cpus: "14"
        object-store-memory: "268435456"
      template:
        metadata:
          labels:
            app.kubernetes.io/component: raydlio-client
        spec:
          restartPolicy: Never
          serviceAccountName: raydlio
          automountServiceAccountToken: false  # Only the head's autoscaler calls Kubernetes.
          securityContext: *as-ray
          # Two pods on one machine would share its network card and its page cache.
          affinity:
            podAntiAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels:
                      app.kubernetes.io/component: raydlio-client
          containers:
            - name: ray-worker
              image: *image
              securityContext: *unprivileged
              env:
                - {name: RAY_worker_niceness, value: "0"}  # Ray's default is 15.
              # No CPU limit: throttling would look like slow storage.
              resources:
                requests: {cpu: "14", memory: 48Gi}
                limits: {memory: 48Gi}
              # For a filesystem, mount the volume under test, and give --data-dir /mnt/storage:
              # volumeMounts:
              #   - {name: storage, mountPath: /mnt/storage}
          # volumes:
          #   - name: storage
          #     persistentVolumeClaim: {claimName: storage-under-test}
