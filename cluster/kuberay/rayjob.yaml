# One run, on a cluster that is deleted after it. Set the wheel's URL, the bucket and the workload:
# this one first writes 1.9 TiB of data, which stays in the bucket.
#
#   pip wheel --no-deps --wheel-dir dist .  # Then put the wheel where the pods can download it.
#   kubectl create secret generic raydlio-storage --from-env-file=.env  # If you use keys.
#   kubectl apply -f cluster/kuberay/rayjob.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: raydlio-run
  # To reach a bucket without keys, bind this account to a role of your cloud. On EKS:
  # annotations: {eks.amazonaws.com/role-arn: ROLE_ARN}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raydlio-run
spec:
  # These two are part of the job's record: put no secret in them.
  entrypoint: >-
    raydlio run --model unet3d --accelerator-type h100
    --params dataset.num_files_train=14000 workflow.generate_data=true
    --num-accelerators 8 --accelerators-per-host 2 --node-selector pool=clients
    --startup-timeout 900 --retries 1
    --data-dir s3://BUCKET/unet3d --results-dir s3://BUCKET/results
  # Each pod installs your wheel, with its libraries from the package index. Never write just the
  # name raydlio here: that would be someone else's package. With cluster/Dockerfile, delete this.
  runtimeEnvYAML: |
    pip:
      - https://HOST/raydlio-VERSION-py3-none-any.whl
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
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # No rank runs here.
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: raydlio-run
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
            serviceAccountName: raydlio-run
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
  # KubeRay's own pod for `ray job submit` would be refused under Pod Security `restricted`.
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: *as-ray
      containers:
        - name: ray-job-submitter
          image: *image
          securityContext: *unprivileged
          resources:
            requests: {cpu: 500m, memory: 200Mi}
            limits: {memory: 1Gi}
