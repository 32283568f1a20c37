# One run, on a cluster that is deleted after it. Set the bucket and the workload: this one
# first writes 1.9 TiB of data, which stays in the bucket.
# Set the image, which cluster/Dockerfile builds. Then:
#
#   kubectl create secret generic raydlio-storage --from-env-file=.env  # No quotes in it.
#   kubectl apply -f cluster/kuberay/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raydlio-run
spec:
  # This is part of the job's record: put no secret here.
  entrypoint: >-
    raydlio run --model unet3d --accelerator-type h100
    --params dataset.num_files_train=14000 workflow.generate_data=true
    --num-accelerators 8 --accelerators-per-host 2 --node-selector pool=clients
    --startup-timeout 900 --retries 1
    --data-dir s3://BUCKET/unet3d --results-dir s3://BUCKET/results
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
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
