# A cluster that has no worker until a run asks for some. Send it runs with `ray job submit`.
# Set the image, which cluster/Dockerfile builds. Then:
#
#   kubectl create secret generic raydlio-storage --from-env-file=.env  # No quotes in it.
#   kubectl apply -f cluster/kuberay/raycluster.yaml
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
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # No rank runs here.
    template:
      spec:
        restartPolicy: Never
        containers:
          - name: ray-head
            image: REGISTRY/raydlio:TAG
            # Only the head needs the keys: the driver runs here, and sends them to the ranks.
            envFrom:
              - secretRef:
                  name: raydlio-storage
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
              image: REGISTRY/raydlio:TAG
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
